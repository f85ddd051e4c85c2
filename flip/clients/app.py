"""The Flower ClientApp."""

import logging
from collections.abc import Callable

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from flip import wire
from flip.clients.client import Client
from flip.clients.ledger import Refusal

logger = logging.getLogger(__name__)

FAILURE = "it failed with an error that only its own log shows"


def create_client_app(open_client: Callable[[Context], Client]) -> ClientApp:
    app = ClientApp(mods=[_keep_errors_local])

    @app.query()
    def introduce(message: Message, context: Context) -> Message:
        return Message(wire.encode(open_client(context).introduce()), reply_to=message)

    @app.query("reserve")
    def reserve(message: Message, context: Context) -> Message:
        receipt = open_client(context).reserve(wire.decode(wire.Proposal, message.content))
        return Message(wire.encode(receipt), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        request = wire.decode(wire.RoundRequest, message.content)
        release = open_client(context).train(request, wire.decode_tensors(message.content))
        return Message(wire.encode(release.receipt, wire.encode_tensors(release.update)), reply_to=message)

    return app


def _keep_errors_local(message: Message, context: Context, handle: ClientAppCallable) -> Message:
    """Flower would send an exception's text to the server, and that text could quote an example."""
    try:
        return handle(message, context)
    except Refusal as refusal:
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, str(refusal)), reply_to=message)
    except Exception as error:
        logger.error(
            "Log of client %s: %s: %s",
            context.node_id,
            type(error).__name__,
            error,
            exc_info=logger.isEnabledFor(logging.DEBUG),
        )
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, FAILURE), reply_to=message)
