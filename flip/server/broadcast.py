"""Puts a question to several clients over any Flower grid, and says who gave no usable answer, and why."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

import flip
from flip.errors import Divergence, RunError
from flip.protocol import messages
from flip.server.aggregation import NotFinite

Faults = dict[int, RunError]  # by client

_LOST = (ErrorCode.NODE_UNAVAILABLE, ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)


@dataclass(frozen=True, kw_only=True)
class Member:
    node: int
    title: str  # "client 2", or "site b"


@dataclass(frozen=True, kw_only=True)
class Asker:
    grid: Grid
    members: Mapping[int, Member]  # by client number
    quorum: int | None  # None is all who are asked
    timeout: float | None
    grace: float = 0  # seconds for which a client that is not connected is waited for, needed or not
    on_wait: Callable[[list[str]], None] = lambda absent: None  # with those that are not connected; it may raise

    def ask(
        self,
        clients: list[int],
        message_type: str,
        question: Callable[[int], RecordDict],
        accept: Callable[[int, RecordDict], None],
        *,
        give_up_early: bool = True,
    ) -> Faults:
        """Hands each answer to `accept` as it arrives, which drops it by raising RunError.

        A connected client is waited for until the time-out, and one that is not only while the quorum needs it.
        A client that comes back is asked again, which is safe because a repeated round gets the stored reply.
        """
        waiting = {self.members[client].node: client for client in clients}
        sent: dict[str, int] = {}  # nodes, by message id
        faults: Faults = {}
        spare = len(clients) - self.needed(clients)
        started = heard = time.monotonic()
        while True:
            connected = set(self.grid.get_node_ids())
            if due := [node for node in waiting if node in connected and node not in sent.values()]:
                messages = [Message(question(waiting[node]), node, message_type) for node in due]
                sent |= zip(self.grid.push_messages(messages), due, strict=True)
            for reply in self.grid.pull_messages(list(sent)):
                node = sent.pop(reply.metadata.reply_to_message_id)
                if reply.has_error() and reply.error.code in _LOST:
                    continue
                client = waiting.pop(node)
                try:
                    accept(client, _content(reply))
                except RunError as fault:
                    faults[client] = _without_tensors(fault)
                if give_up_early and len(faults) > spare:
                    return faults
                heard = time.monotonic()
                del reply  # before the next one is fetched
            connected = set(self.grid.get_node_ids())
            absent = {
                client: RunError("it is not connected") for node, client in waiting.items() if node not in connected
            }
            elapsed = time.monotonic() - started
            dispensable = len(absent) == len(waiting) and len(absent) + len(faults) <= spare and elapsed >= self.grace
            if dispensable or not waiting:
                return faults | absent
            if self.timeout is not None and elapsed > self.timeout:
                late = RunError(f"no reply within {self.timeout:g} seconds")
                return faults | {client: absent.get(client, late) for client in waiting.values()}
            self.on_wait([self.members[client].title for client in absent])
            time.sleep(min(1.0, 0.1 + (time.monotonic() - heard) / 10))

    def needed(self, clients: list[int]) -> int:
        return len(clients) if self.quorum is None else min(self.quorum, len(clients))

    def require_quorum(self, clients: list[int], faults: Faults, occasion: str = "") -> None:
        """Flower would end a run in which every client failed as completed."""
        if len(clients) - len(faults) >= (needed := self.needed(clients)):
            return
        named = "; ".join(f"{self.members[client].title}: {faults[client]}" for client in sorted(faults))
        if all(isinstance(fault, NotFinite) for fault in faults.values()):
            raise Divergence(f"{occasion}{self.members[min(faults)].title}: its update is")
        raise RunError(occasion + named + f". The quorum is {needed} of {len(clients)}" * (self.quorum is not None))


def _content(reply: Message) -> RecordDict:
    if not reply.has_error():
        return reply.content
    own_version = f". The server has flip {flip.__version__}: install the same on both"
    raise RunError(
        messages.printable(reply.error.reason or "") + own_version * (reply.error.code == ErrorCode.INVALID_FAB)
    )


def _without_tensors(fault: RunError) -> RunError:
    """A traceback would keep the dropped update in memory."""
    return RunError(f"its answer {fault}") if isinstance(fault, messages.Unreadable) else fault.with_traceback(None)
