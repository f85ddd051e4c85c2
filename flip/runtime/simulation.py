"""The entry points: start a simulated federation, or finish one that was cut short."""

import secrets
import shutil
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from flip.clients.ledger import Ledger
from flip.config import RunConfig
from flip.errors import RunError
from flip.runs import RunFolder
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
    folder = RunFolder(config.out or Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}-{config.task}-{run_id[:4]}")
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
            for ledger in _ledgers(run_id, config.clients):
                ledger.create()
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
            _delete_ledgers(run_id)
            return summary
        planned = preview(config, load_task(config))
        observer.planned(planned.planned)
        return _finish(_assemble(planned), run_id, folder, observer)


def _assemble(planned: Preview) -> "LocalFederation":
    # transformers takes seconds to import, which a dry run or a wrong setting should not wait for.
    from flip.runtime.federation import LocalFederation

    return LocalFederation(planned)


def _finish(federation: "LocalFederation", run_id: str, folder: RunFolder, observer: Observer) -> Summary:
    summary = federation.run(run_id, folder, _ledgers(run_id, federation.config.clients), observer)
    _delete_ledgers(run_id)
    return summary


def _delete_ledgers(run_id: str) -> None:
    """Each holds a whole update. Deleting them frees no budget: a client with no ledger refuses."""
    shutil.rmtree(_ledger_folder(run_id), ignore_errors=True)


def _ledger_folder(run_id: str) -> Path:
    return state_home() / "simulations" / run_id


def _ledgers(run_id: str, clients: int) -> list[Ledger]:
    return [Ledger(_ledger_folder(run_id) / f"client-{client}.safetensors") for client in range(1, clients + 1)]
