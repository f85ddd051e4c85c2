"""`flip submit`: the ServerApp, run beside `flip server` against the sites that are connected to it."""

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import RecordDict

from flip.config import GLUE_MODEL, RunConfig
from flip.data.public_task import names_own_labels, public_task
from flip.data.task import Task
from flip.deployment.folders import ServerFolder
from flip.errors import InputError, RunError
from flip.federation.observer import Observer
from flip.federation.resolve import preview
from flip.federation.roster import LOOK_SECONDS, hear, members_of, note_charges
from flip.flower.link_grid import LinkGrid, open_grid
from flip.flower.local_grid import run_server_app
from flip.protocol import messages
from flip.protocol.messages import Blueprint, Proposal
from flip.runs.control import Pace, RunControl, check_quorum
from flip.runs.folder import Origin, RunFolder
from flip.runs.index import register
from flip.runs.summary import Skip, Summary
from flip.server.broadcast import Asker, Faults

if TYPE_CHECKING:
    from flip.federation.server_side import ServerSide

DEFAULT_ROUND_TIMEOUT = 3600.0
GRACE_SECONDS = 30  # a site that is not there at the start is left out of the whole run
# A site's owner decides these.
SITES_DECIDE = ("partition", "dirichlet_alpha", "max_examples", "client_column", "engine")

logger = logging.getLogger(__name__)


def submit(config: RunConfig, folder: RunFolder, observer: Observer) -> Summary:
    """Nothing is reserved anywhere until enough sites have said that they would accept the run."""
    server = ServerFolder.at(Path(str(config.deployment)))
    config, wanted = _addressed(config, server)
    task, run_id = public_task(config), secrets.token_hex(16)
    with open_grid(server) as grid:
        session = _Session(server, grid, task, run_id, observer)
        offer, left_out = session.enlist(config, wanted)
        planned = offer.side.preview.planned.changed(skipped=left_out)
        observer.planned(planned)
        if config.dry_run:
            return planned
        with folder.locked():
            folder.create(run_id, config := offer.side.config)
            if not config.no_privacy:
                note_charges(server, {name: config.budget(at) for at, name in enumerate(config.sites or (), start=1)})
            return session.finish(offer, folder, left_out)


def resume(config: RunConfig, run_id: str, folder: RunFolder, observer: Observer) -> Summary:
    """The caller holds the folder's lock."""
    server = ServerFolder(Path(str(config.deployment)))
    server.read()
    task = public_task(config)
    with open_grid(server) as grid:
        session = _Session(server, grid, task, run_id, observer)
        if summary := folder.read_summary():
            sizes = [client.examples for client in summary.clients]
        else:
            said, _ = session.survey(config, "introduce", quorum=None)
            sizes = [said[client].examples for client in sorted(said)]
        offer = session.offer(config, sizes, folder.read_origin())
        observer.planned(offer.side.preview.planned)
        return session.finish(offer, folder, ())


@dataclass(frozen=True)
class _Offer:
    side: "ServerSide"
    proposal: Callable[[int], Proposal]

    def question(self, client: int) -> RecordDict:
        return messages.encode(self.proposal(client))


@dataclass(frozen=True)
class _Session:
    server: ServerFolder
    grid: LinkGrid
    task: Task
    run_id: str
    observer: Observer

    def enlist(self, config: RunConfig, wanted: int) -> tuple[_Offer, tuple[Skip, ...]]:
        """The run's sites are those that are there and accept it. There must be a quorum of them."""
        quorum = config.quorum or (wanted if wanted < config.clients else None)
        said, faults = self.survey(config, "introduce", quorum=quorum, grace=GRACE_SECONDS if config.quorum else 0)
        while True:
            clients = [client for client in sorted(said) if client not in faults][:wanted]
            needed = config.quorum or wanted
            if len(clients) < needed:
                raise RunError("; ".join(f"{skip.who}: {skip.why}" for skip in _skips(config, faults)))
            narrowed = _only(config, clients)
            if config.quorum and config.quorum > narrowed.clients_a_round:
                raise RunError(f"only {len(clients)} sites would take part, too few for this fraction and quorum")
            offer = self.offer(narrowed, [said[client].examples for client in clients])
            _, refusals = self.survey(narrowed, "check", offer.question, quorum=0, grace=GRACE_SECONDS)
            if not refusals:
                return offer, _skips(config, faults)
            faults |= {clients[client - 1]: refusal for client, refusal in refusals.items()}

    def survey(
        self,
        config: RunConfig,
        verb: str,
        question: Callable[[int], RecordDict] = lambda _: RecordDict(),
        *,
        quorum: int | None,
        grace: float = 0,
    ) -> tuple[dict[int, messages.Introduction], Faults]:
        names = config.sites or ()
        asker = Asker(
            grid=self.grid,
            members=members_of(self.server, names),
            quorum=quorum,
            timeout=config.round_timeout,
            grace=grace,
            on_wait=self.observer.waiting,
        )
        said, faults = hear(self.server, asker, names, verb, question)
        asker.require_quorum(list(asker.members), faults)
        return said, faults

    def offer(self, config: RunConfig, sizes: list[int], origin: Origin | None = None) -> _Offer:
        # transformers takes seconds to import, which a wrong setting should not wait for.
        from flip.federation.server_side import ServerSide

        names = config.sites or ()
        if config.batch_size and config.batch_size > min(sizes):
            smallest = f"site {names[sizes.index(min(sizes))]} has only {min(sizes)} examples"
            raise InputError(f"batch_size is {config.batch_size}, but {smallest}: lower batch_size")
        planned = preview(config, self.task, sizes)
        clients = tuple(each.model_copy(update={"name": names[each.client - 1]}) for each in planned.planned.clients)
        side = ServerSide(replace(planned, planned=planned.planned.changed(clients=clients)), origin)
        model, on_hub = side.checkpoint.reference, side.checkpoint.revision is not None
        evaluation = self.task.evaluation.get("")
        blueprint = Blueprint(
            model=model if on_hub else Path(model).name,
            on_hub=on_hub,
            digest=side.digest,
            max_length=config.max_length,
            label_names=self.task.label_names,
            texts=len(evaluation.columns) if evaluation else None,
            recipe=side.model.recipe,
        )
        return _Offer(side, side.proposals(self.run_id, blueprint))

    def finish(self, offer: _Offer, folder: RunFolder, left_out: tuple[Skip, ...]) -> Summary:
        side, control = offer.side, RunControl(self.run_id)
        register(self.run_id, folder, side.config)
        control.create()
        summary = side.begin(folder, skipped=left_out)
        pace = Pace(side.progress(summary))
        self.observer.starting(summary, pace.progress())
        coordinator = side.coordinator(
            proposal=offer.proposal,
            members=members_of(self.server, side.config.sites or ()),
            summary=summary,
            folder=folder,
            control=control,
            observer=self.observer,
            pace=pace,
        )
        try:
            with control.watching():
                run_server_app(coordinator, self.grid)
        finally:
            if coordinator.summary.status == "completed" or coordinator.summary.diverged:
                control.delete()
                with suppress(RunError):  # it only lets the sites free their disks
                    self.survey(side.config.replace(round_timeout=LOOK_SECONDS), "close", offer.question, quorum=0)
        return coordinator.summary


def _addressed(config: RunConfig, server: ServerFolder) -> tuple[RunConfig, int]:
    """With all the sites that may take part, and how many of them are wanted."""
    registered = server.read().sites
    names = config.sites or tuple(registered)
    if not names:
        raise InputError(f"{server.path} has no site: add one with flip deploy add")
    if len(set(names) & registered.keys()) < len(names):
        raise InputError(f"sites is {','.join(names)!r}: choose among {', '.join(registered)}, each once")
    wanted = config.clients if "clients" in config.model_fields_set else len(names)
    if wanted > len(names):
        raise InputError(f"clients is {wanted}, but there are {len(names)} sites: leave clients out")
    if wanted < len(names) and isinstance(config.epsilon, tuple) and len(config.epsilon) > 1:
        raise InputError("epsilon has a value for each site, so the sites must be known: give --sites")
    check_quorum(config.replace(clients=wanted))
    defaults = {name: RunConfig.model_fields[name].default for name in SITES_DECIDE}
    for name in [name for name, default in defaults.items() if getattr(config, name) != default]:
        logger.warning("%s is ignored: each site's owner decides which rows it trains on, and where", name)
    return config.replace(
        **defaults,
        deployment=server.path,
        sites=names,
        clients=len(names),
        round_timeout=config.round_timeout or DEFAULT_ROUND_TIMEOUT,
        model=config.model or (GLUE_MODEL if names_own_labels(config) else None),
    ), wanted


def _only(config: RunConfig, clients: list[int]) -> RunConfig:
    """These clients, numbered again from 1."""
    names, epsilon = config.sites or (), config.epsilon
    if isinstance(epsilon, tuple):
        epsilon = tuple(config.budget(client).epsilon for client in clients)
    return config.replace(sites=tuple(names[client - 1] for client in clients), clients=len(clients), epsilon=epsilon)


def _skips(config: RunConfig, faults: Faults) -> tuple[Skip, ...]:
    names = config.sites or ()
    return tuple(Skip(round=0, who=f"site {names[client - 1]}", why=str(faults[client])) for client in sorted(faults))
