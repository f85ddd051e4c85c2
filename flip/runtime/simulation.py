"""The entry points: start a simulated federation, or finish one that was cut short."""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from flip.config import RunConfig
from flip.errors import RunError
from flip.run_index import new_run_name, register
from flip.runs import RunFolder
from flip.runtime.control import RunControl
from flip.runtime.observer import Observer
from flip.runtime.preview import Preview, preview
from flip.storage import state_home
from flip.summary import Summary
from flip.tasks.loading import load_task, with_absolute_paths

if TYPE_CHECKING:
    from flip.runtime.federation import LocalFederation


def simulate(config: RunConfig, *, observer: Observer | None = None) -> Summary:
    """Run a federation in this process, or with `dry_run` only plan it.

    Raises InputError for a wrong setting or file, before anything is written, and RunError if the run fails.
    """
    observer = observer or Observer()
    run_id = secrets.token_hex(16)
    folder = RunFolder(config.out or Path("runs") / new_run_name(config))
    if not config.dry_run:
        folder.check_vacant()
    config = with_absolute_paths(config)
    planned = preview(config, load_task(config))
    observer.planned(planned.planned)
    if config.dry_run:
        return planned.planned

    federation = _assemble(planned)
    with folder.locked():
        try:
            for client in range(1, config.clients + 1):
                RunControl(run_id).ledger(client).create()
        except OSError as error:
            raise RunError(f"cannot keep ledgers in {state_home()}: {error.strerror}. Set FLIP_STATE_DIR") from error
        folder.create(run_id, federation.config)
        return _finish(federation, run_id, folder, observer)


def resume(run: Path | str, *, observer: Observer | None = None) -> Summary:
    """Finish a run from its last checkpoint, within the budget that it began with. A completed run is left as it is."""
    observer = observer or Observer()
    folder = RunFolder(Path(run))
    run_id, config = folder.read_config()
    with folder.locked():
        summary = folder.read_summary()
        if summary and summary.status == "completed":
            RunControl(run_id).delete()
            return summary
        RunControl(run_id).withdraw_stop()  # one that a killed process never saw
        planned = preview(config, load_task(config))
        observer.planned(planned.planned)
        return _finish(_assemble(planned), run_id, folder, observer)


def _assemble(planned: Preview) -> "LocalFederation":
    # transformers takes seconds to import, which a dry run or a wrong setting should not wait for.
    from flip.runtime.federation import LocalFederation

    return LocalFederation(planned)


def _finish(federation: "LocalFederation", run_id: str, folder: RunFolder, observer: Observer) -> Summary:
    register(run_id, folder, federation.config)
    control = RunControl(run_id)
    try:
        summary = federation.run(control, folder, observer)
    finally:
        control.withdraw_stop()
    if summary.status == "completed":
        control.delete()
    return summary
