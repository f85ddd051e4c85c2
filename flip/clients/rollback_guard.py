"""A second record of a site's charges, outside its folder, which comes from the coordinator and could come again."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from flip.clients.site_ledger import Account, LedgerDamage
from flip.config.record import Record
from flip.storage import replace_private_text, state_home, user_path

logger = logging.getLogger(__name__)


class _Note(Record):
    folder: Path
    data: Path | None
    run_ids: frozenset[str]


class RollbackGuard:
    def __init__(self, identity: bytes, folder: Path, data: Path | None) -> None:
        """`identity` stands for the deployment and the site's name in it."""
        self._file = state_home() / "sites" / f"{hashlib.sha256(identity).hexdigest()[:32]}.json"
        self._folder, self._data = folder, data and user_path(data).resolve()

    def check(self, account: Account) -> None:
        for file in self._file.parent.glob("*.json"):
            note = _read(file)
            if note is None or not (lost := note.run_ids - {run.run_id for run in account.runs}):
                continue
            if file == self._file:
                raise LedgerDamage(
                    f"this site has paid for {len(lost)} runs that its ledger lacks, last from {note.folder}. Use that "
                    "folder, and give it a new key with flip deploy renew if it needs one. To begin a new budget on "
                    f"purpose, delete {file}"
                )
            if self._data and note.data == self._data:
                logger.warning(
                    "%s has also been trained on from %s, in %d runs that this ledger does not count. The two budgets "
                    "add up: flip deploy renew moves a ledger to a new deployment",
                    *(self._data, note.folder, len(lost)),
                )
        self.note(account)

    def note(self, account: Account) -> None:
        note = _Note(folder=self._folder, data=self._data, run_ids=frozenset(run.run_id for run in account.runs))
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_private_text(self._file, note.model_dump_json())
        except OSError as error:
            logger.warning("A replaced ledger would go unnoticed: cannot write %s: %s", self._file, error.strerror)


def _read(file: Path) -> _Note | None:
    with suppress(OSError, ValueError):
        return _Note.model_validate_json(file.read_bytes())
    return None
