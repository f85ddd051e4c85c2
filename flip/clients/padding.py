"""Hides how long a step took, which follows the size of its secret batch."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SHORTEST_SECONDS = 0.25


class Padding:
    """A step lasts until a deadline that doubles when a step outlasts it, and never falls. Only a doubling shows."""

    def __init__(self) -> None:
        self._seconds: float | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        elapsed, seconds = time.monotonic() - started, self._seconds or SHORTEST_SECONDS
        while seconds < elapsed:
            seconds *= 2
        # The first may have run the frozen layers on all rows, which says nothing of the steps to come.
        self._seconds = seconds if self._seconds else SHORTEST_SECONDS
        time.sleep(seconds - elapsed)
