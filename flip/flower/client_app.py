"""The Flower ClientApp."""

import logging
from collections.abc import Callable
from typing import Protocol

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from flip.clients.refusal import Refusal
from flip.clients.site import Site
from flip.protocol import messages
from flip.protocol.training_request import Receipt

logger = logging.getLogger(__name__)

FAILURE = "it failed with an error that only its own log shows"


class Participant(Protocol):
    def reserve(self, proposal: messages.Proposal) -> Receipt: ...

    def train(self, request: messages.RoundRequest, weights: messages.Weights) -> messages.Release: ...


def create_client_app(open_client: Callable[[Context], Participant]) -> ClientApp:
    app = ClientApp(mods=[_keep_errors_local])

    @app.query("reserve")
    def reserve(message: Message, context: Context) -> Message:
        receipt = open_client(context).reserve(messages.decode(messages.Proposal, message.content))
        return Message(messages.encode(receipt), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        request, weights = (
            messages.decode(messages.RoundRequest, message.content),
            messages.take_tensors(message.content),
        )
        release = open_client(context).train(request, weights)
        del weights
        return Message(messages.encode(release.receipt, messages.encode_tensors(release.update)), reply_to=message)

    return app


def create_site_app(site: Site) -> ClientApp:
    """The same app, with what a site is asked before and after a run."""
    app = create_client_app(lambda _: site)

    @app.query("introduce")
    def introduce(message: Message, context: Context) -> Message:
        return Message(messages.encode(site.introduce()), reply_to=message)

    @app.query("check")
    def check(message: Message, context: Context) -> Message:
        return Message(
            messages.encode(site.check(messages.decode(messages.Proposal, message.content))), reply_to=message
        )

    @app.query("close")
    def close(message: Message, context: Context) -> Message:
        return Message(
            messages.encode(site.close(messages.decode(messages.Proposal, message.content))), reply_to=message
        )

    return app


def _keep_errors_local(message: Message, context: Context, handle: ClientAppCallable) -> Message:
    """Flower would send an exception's text to the server, and that text could quote an example."""
    try:
        return handle(message, context)
    except (Refusal, messages.Unreadable) as refusal:
        reason = str(refusal) if isinstance(refusal, Refusal) else f"the request {refusal}"
        logger.info("Refused a request: %s", messages.printable(reason))
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
    except Exception as error:
        logger.error(
            "Log of client %s: %s: %s",
            context.node_id,
            type(error).__name__,
            error,
            exc_info=logger.isEnabledFor(logging.DEBUG),
        )
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, FAILURE), reply_to=message)
