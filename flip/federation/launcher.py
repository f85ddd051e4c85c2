"""Starts, stops and resumes runs as processes of their own, which outlive whoever asked for them."""

import fcntl
import json
import subprocess
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from flip.config import RunConfig
from flip.errors import RunError
from flip.runs.control import RunControl
from flip.runs.folder import RunFolder
from flip.storage import is_locked, replace_text, state_home


class Launch:
    """The process behind one run folder. Its terminal output may hold clients' errors, so it is kept privately."""

    def __init__(self, run: Path) -> None:
        self.run = run.expanduser().resolve()
        self._folder = _launches() / sha256(bytes(self.run)).hexdigest()[:32]
        self.log = self._folder / "terminal.log"
        self._result = self._folder / "result.json"

    def start(self, config: RunConfig) -> None:
        """Only the first call for a folder starts anything."""
        _launches().mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self._folder.mkdir()
            settings = self._folder / "settings.toml"
            settings.write_text(config.to_toml(), encoding="utf-8")
            command = ["submit", str(config.deployment)] if config.deployment else ["simulate"]
            self._spawn(*command, str(settings), f"--out={self.run}")

    def resume(self) -> None:
        _launches().mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        self._spawn("resume", str(self.run))

    def stop(self) -> None:
        """A running run stops after its next step, and a paused one at once."""
        folder = RunFolder(self.run)
        if folder.is_busy():
            try:
                RunControl(folder.read_config()[0]).request_stop()
            except OSError:
                raise RunError("this run was started by another user or machine: stop it there") from None
            return
        with folder.locked():
            if (summary := folder.read_summary()) and summary.status == "paused":
                folder.write_summary(summary.changed(status="stopped"))

    def is_alive(self) -> bool:
        return is_locked(self.log)

    def failure(self) -> str | None:
        """Why the last process gave up, which a run folder cannot say if it was never made or never opened."""
        if self.is_alive() or not self._result.exists():
            return None
        try:
            error: str | None = json.loads(self._result.read_bytes()).get("error")
        except ValueError:
            # A run folder says for itself that it was cut short, and may have been resumed elsewhere since.
            killed = "the process ended without a word, perhaps killed for lack of memory"
            return None if RunFolder(self.run).holds_a_run() else killed
        return error

    def forget(self) -> None:
        (self._folder / "run").unlink(missing_ok=True)

    def _spawn(self, *arguments: str) -> None:
        with FileLock(self._folder / "spawning"), self.log.open("ab") as log:
            if self.is_alive():
                return
            fcntl.flock(log, fcntl.LOCK_EX)  # the child inherits it, and holds it for as long as it lives
            with self._result.open("wb") as result:
                subprocess.Popen(
                    [sys.executable, "-P", "-m", "flip", *arguments, "--json"],
                    stdin=subprocess.DEVNULL,
                    stdout=result,
                    stderr=log,
                    start_new_session=True,
                )
            replace_text(self._folder / "run", str(self.run))


def unborn_runs() -> list[Path]:
    """Launches that are still preparing, or that failed before they made a folder; newest first."""
    notes = sorted(_launches().glob("*/run"), key=lambda note: note.stat().st_mtime, reverse=True)
    launches = (Launch(Path(note.read_text(encoding="utf-8"))) for note in notes)
    return [
        each.run for each in launches if not RunFolder(each.run).holds_a_run() and (each.is_alive() or each.failure())
    ]


def _launches() -> Path:
    return state_home() / "launches"
