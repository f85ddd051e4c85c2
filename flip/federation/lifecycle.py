"""The entry points: start a federation, or finish one that was cut short."""

import secrets
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from flip.config import RunConfig
from flip.data.loading import load_task, with_absolute_paths
from flip.errors import InputError, RunError
from flip.federation.observer import Observer
from flip.federation.resolve import Preview, preview
from flip.models import hub
from flip.runs.control import RunControl, check_quorum
from flip.runs.folder import Origin, RunFolder
from flip.runs.index import new_run_name, register
from flip.runs.summary import Summary
from flip.storage import state_home

if TYPE_CHECKING:
    from flip.federation.server_side import ServerSide


def simulate(config: RunConfig, *, observer: Observer | None = None) -> Summary:
    """Run a federation on this machine, or on the sites of `deployment`; with `dry_run`, only plan it.

    Raises InputError for a wrong setting or file, before anything is written, and RunError if the run fails.
    """
    observer = observer or Observer()
    folder = RunFolder(config.out or Path("runs") / new_run_name(config))
    if not config.dry_run:
        folder.check_vacant()
    config = with_absolute_paths(config)
    if config.deployment:
        from flip.federation import sites

        return sites.submit(config, folder, observer)

    planned = _plan(config, observer)
    if config.dry_run:
        return planned.planned
    server, control = _assemble(planned), RunControl(secrets.token_hex(16))
    with folder.locked():
        try:
            for client in range(1, planned.config.clients + 1):
                control.ledger(client).create()
        except OSError as error:
            raise RunError(f"cannot keep ledgers in {state_home()}: {error.strerror}. Set FLIP_STATE_DIR") from error
        folder.create(control.run_id, server.config)
        return _finish(server, control, folder, observer)


def resume(
    run: Path | str, *, quorum: int | None = None, round_timeout: float | None = None, observer: Observer | None = None
) -> Summary:
    """Finish a run from its last checkpoint, within the budget that it began with. A completed run is left as it is.

    `quorum` and `round_timeout` take the place of the run's own, this time.
    """
    observer = observer or Observer()
    folder = RunFolder(Path(run))
    run_id, config = folder.read_config()
    patience = {"quorum": quorum, "round_timeout": round_timeout}
    config = config.replace(**{name: value for name, value in patience.items() if value is not None})
    control = RunControl(run_id)
    with folder.locked():
        summary = folder.read_summary()
        if summary and summary.status == "completed":
            control.delete()
            return summary
        control.withdraw_stop()  # one that a killed process never saw
        if config.deployment:
            from flip.federation import sites

            return sites.resume(config, run_id, folder, observer)
        return _finish(_assemble(_plan(config, observer), folder.read_origin()), control, folder, observer)


def _plan(config: RunConfig, observer: Observer) -> Preview:
    if config.engine == "ray" and not config.dry_run and not find_spec("ray"):
        raise InputError("engine is 'ray', but Ray is not installed: pip install 'flip-dp[ray]', or use engine local")
    planned = preview(config, load_task(config))
    check_quorum(planned.config)
    observer.planned(planned.planned)
    return planned


def _assemble(planned: Preview, origin: Origin | None = None) -> "ServerSide":
    # transformers takes seconds to import, which a dry run or a wrong setting should not wait for.
    hub.model_folder(planned.planned.model, weights=True)
    from flip.federation.server_side import ServerSide

    return ServerSide(planned, origin)


def _finish(server: "ServerSide", control: RunControl, folder: RunFolder, observer: Observer) -> Summary:
    from flip.federation.simulated_clients import Simulation

    register(control.run_id, folder, server.config)
    with control.watching():
        summary = Simulation(server, control, folder, observer).run()
    if summary.status == "completed":
        control.delete()
    return summary
