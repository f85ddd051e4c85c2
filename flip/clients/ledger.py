"""A client's durable record of one run: the budget reserved, the steps taken and the last reply.

They are one file, replaced atomically before a reply is sent. So a round either has a saved reply, which every
repeat gets, or never left the client and can be redone at no charge.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from flip.engine.optimizer import State
from flip.errors import RunError
from flip.mechanism import Plan
from flip.storage import replacing
from flip.terms import Receipt, Record, Terms
from flip.wire import Release, Weights

_STATE = "state/"  # sets the trainer's secrets apart from the tensors of the reply


class Refusal(RunError):
    """A client declines a request. The text goes to the server, so it is fixed and holds nothing private."""


class Reservation(Record):
    """Frozen at the run's first request."""

    run_id: str
    terms: Terms
    plan: Plan
    data_fingerprint: str


class Entry(Record):
    format_version: Literal[1] = 1
    reservation: Reservation | None = None
    last_receipt: Receipt | None = None


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path

    def create(self) -> None:
        """Done before the run exists, so that a ledger found missing later is never taken for a fresh budget."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._write(Entry(), {})

    def locked(self) -> FileLock:
        """Copies of one run folder share their ledgers, and must not both spend from them."""
        if not self._path.exists():
            raise Refusal(
                "its ledger is missing, so the budget already spent is unknown. Resume as the user, on the machine "
                "and with the FLIP_STATE_DIR that started the run; if a copy of this run finished, its budget is gone"
            )
        return FileLock(self._path.with_suffix(".lock"), mode=0o600)

    def read(self) -> Entry:
        with self._open() as file:
            return Entry.model_validate_json(file.metadata()["entry"])

    def read_update(self) -> Weights:
        with self._open() as file:
            return {name: file.get_tensor(name) for name in file.offset_keys() if not name.startswith(_STATE)}

    def read_state(self) -> State:
        with self._open() as file:
            names = [name for name in file.offset_keys() if name.startswith(_STATE)]
            return {name.removeprefix(_STATE): file.get_tensor(name) for name in names}

    def reserve(self, reservation: Reservation) -> None:
        self._write(Entry(reservation=reservation), {})

    def record(self, reservation: Reservation, release: Release, state: State) -> None:
        tensors = release.update | {_STATE + name: tensor for name, tensor in state.items()}
        self._write(Entry(reservation=reservation, last_receipt=release.receipt), tensors)

    def _write(self, entry: Entry, update: Weights) -> None:
        with replacing(self._path) as draft:
            save_file(update, draft, metadata={"entry": entry.model_dump_json()})
            draft.chmod(0o600)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safe_open(self._path, "pt") as file:
                yield file
        except (OSError, ValueError, KeyError, TypeError, SafetensorError):
            raise Refusal(
                "its ledger is damaged or from a newer flip, so the budget already spent is unknown"
            ) from None
