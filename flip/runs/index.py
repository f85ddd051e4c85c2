"""Notes where each of this user's runs is, so that the panel and the report find it wherever it was started."""

import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from flip.config import RunConfig
from flip.protocol.training_request import Record
from flip.runs.folder import RunFolder
from flip.storage import replace_text, state_home


class Note(Record):
    path: Path
    data: str  # a deleted run has still spent, on this


def new_run_name(config: RunConfig) -> str:
    return f"{datetime.now():%Y%m%d-%H%M%S}-{'own' if config.data else config.task}-{secrets.token_hex(2)}"


def register(run_id: str, folder: RunFolder, config: RunConfig) -> None:
    _index().mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_text(_index() / f"{run_id}.json", Note(path=folder.path.resolve(), data=config.data_name).model_dump_json())


def notes() -> dict[str, Note]:
    """By run id."""
    found = {}
    for file in _index().glob("*.json"):
        with suppress(OSError, ValueError):
            found[file.stem] = Note.model_validate_json(file.read_bytes())
    return found


def known_runs(directory: Path) -> list[RunFolder]:
    """The runs in a directory and those noted elsewhere, newest first."""
    paths = {path.resolve() for path in directory.glob("*")} | {note.path for note in notes().values()}
    return sorted(filter(RunFolder.holds_a_run, map(RunFolder, paths)), key=RunFolder.started_at, reverse=True)


def _index() -> Path:
    return state_home() / "index"
