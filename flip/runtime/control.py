"""What a simulation keeps outside its shareable folder: ledgers, progress, and a request to stop."""

import shutil
import time
from contextlib import suppress

from flip.clients.ledger import Ledger
from flip.storage import state_home
from flip.terms import Record


class Progress(Record):
    """Steps over all clients and rounds."""

    steps_done: int
    steps: int
    seconds_left: float


class Pace:
    """Moves the time left from the first estimate to the pace so far, as steps accumulate."""

    def __init__(self, start: Progress) -> None:
        self._start = start
        self._started = time.monotonic()
        self._taken = 0

    def step(self) -> None:
        self._taken += 1

    def progress(self) -> Progress:
        start, taken = self._start, self._taken
        if not taken:
            return start
        done = min(start.steps, start.steps_done + taken)
        estimated = start.seconds_left / max(1, start.steps - start.steps_done)
        a_step = (time.monotonic() - self._started + 5 * estimated) / (taken + 5)
        return Progress(steps_done=done, steps=start.steps, seconds_left=a_step * (start.steps - done))


class RunControl:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self._folder = state_home() / "simulations" / run_id
        self._published = 0.0

    def ledger(self, client: int) -> Ledger:
        return Ledger(self._folder / f"client-{client}.safetensors")

    def delete(self) -> None:
        """Each ledger holds a whole update. Deleting them frees no budget: a client with no ledger refuses."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def publish(self, progress: Progress) -> None:
        """At most twice a second. It only feeds a progress bar, so it is not worth a flush, or a failure."""
        if time.monotonic() - self._published > 0.5:
            self._published = time.monotonic()
            with suppress(OSError):
                draft = self._folder / "progress.draft"
                draft.write_text(progress.model_dump_json())
                draft.replace(self._folder / "progress.json")

    def progress(self) -> Progress | None:
        with suppress(OSError, ValueError):
            return Progress.model_validate_json((self._folder / "progress.json").read_bytes())
        return None

    def request_stop(self) -> None:
        """The run stops after its next step, as on Ctrl-C."""
        (self._folder / "stop").touch()

    def stop_requested(self) -> bool:
        return (self._folder / "stop").exists()

    def withdraw_stop(self) -> None:
        (self._folder / "stop").unlink(missing_ok=True)
