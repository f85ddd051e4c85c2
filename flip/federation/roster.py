"""Who a deployment's sites are, whether they are connected, and what they last said of their budgets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from flwr.app import MessageType, RecordDict
from flwr.supercore.constant import NodeStatus
from pydantic import TypeAdapter

from flip.deployment.folders import ServerFolder
from flip.errors import RunError
from flip.flower.link_grid import open_grid, site_nodes
from flip.mechanism import Budget
from flip.protocol import messages
from flip.protocol.messages import Introduction
from flip.protocol.training_request import Record
from flip.server.broadcast import Asker, Faults, Member
from flip.storage import replace_text

LOOK_SECONDS = 15


class Heard(Record):
    at: datetime
    said: Introduction


@dataclass(frozen=True)
class SiteStatus:
    name: str
    connected: bool | None  # None while the server is not running
    heard: Heard | None

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"name": self.name, "connected": self.connected}
        if self.heard:
            said = self.heard.said
            left = {"epsilon_left": said.epsilon_left, "delta_left": said.delta_left}
            facts |= said.model_dump(mode="json") | left | {"as_of": self.heard.at.isoformat()}
        return facts

    def row(self) -> dict[str, str]:
        """For a table."""
        row = {"Site": self.name, "Connected": {True: "yes", False: "no", None: "server is down"}[self.connected]}
        if self.heard is None:
            return row | dict.fromkeys(["Examples", "Epsilon left", "Delta left", "As of"], "")
        said = self.heard.said
        return row | {
            "Examples": f"{said.examples:,}",
            "Epsilon left": f"{said.epsilon_left:g} of {said.cap.epsilon:g}",
            "Delta left": f"{said.delta_left:g} of {said.cap.delta:g}",
            "As of": f"{self.heard.at.astimezone():%Y-%m-%d %H:%M}",
        }


_NOTES = TypeAdapter(dict[str, Heard])


def members_of(folder: ServerFolder, names: Sequence[str]) -> dict[int, Member]:
    """A site that has been revoked gets a node that never connects."""
    nodes = site_nodes(folder)
    return {
        client: Member(node=nodes[name].node_id if name in nodes else -client, title=f"site {name}")
        for client, name in enumerate(names, start=1)
    }


def hear(
    folder: ServerFolder,
    asker: Asker,
    names: Sequence[str],
    verb: str,
    question: Callable[[int], RecordDict] = lambda _: RecordDict(),
) -> tuple[dict[int, Introduction], Faults]:
    """Asks every site something that it answers with its introduction, and notes that for whoever looks later."""
    said: dict[int, Introduction] = {}

    def accept(client: int, answer: RecordDict) -> None:
        said[client] = messages.decode(Introduction, answer)

    faults = asker.ask(list(asker.members), f"{MessageType.QUERY}.{verb}", question, accept, give_up_early=False)
    now = datetime.now(UTC).replace(microsecond=0)
    _add_notes(folder, {names[client - 1]: Heard(at=now, said=each) for client, each in said.items()})
    return said, faults


def note_charges(folder: ServerFolder, budgets: Mapping[str, Budget]) -> None:
    """Sites are not asked during a run, so what it is about to reserve is added to what they last said."""
    charged = {}
    for name, heard in _notes(folder).items():
        if budget := budgets.get(name):
            epsilon, delta = heard.said.epsilon_spent + budget.epsilon, heard.said.delta_spent + budget.delta
            said = heard.said.model_copy(update={"epsilon_spent": epsilon, "delta_spent": delta})
            charged[name] = Heard(at=heard.at, said=said)
    _add_notes(folder, charged)


def site_statuses(folder: ServerFolder, *, ask: bool) -> list[SiteStatus]:
    """With `ask`, the connected sites are asked afresh, unless a run has them."""
    names = list(folder.read().sites)
    connected = None
    with suppress(RunError):
        connected = [name for name, node in site_nodes(folder).items() if node.status == NodeStatus.ONLINE]
        if ask and connected:
            with open_grid(folder, wait=0) as grid:
                asker = Asker(grid=grid, members=members_of(folder, connected), quorum=0, timeout=LOOK_SECONDS)
                hear(folder, asker, connected, "introduce")
    notes = _notes(folder)
    return [SiteStatus(name, None if connected is None else name in connected, notes.get(name)) for name in names]


def _add_notes(folder: ServerFolder, notes: dict[str, Heard]) -> None:
    replace_text(folder.introductions, _NOTES.dump_json(_notes(folder) | notes, indent=2).decode())


def _notes(folder: ServerFolder) -> dict[str, Heard]:
    """Only a convenience: the sites' own ledgers decide."""
    with suppress(OSError, ValueError):
        return _NOTES.validate_json(folder.introductions.read_bytes())
    return {}
