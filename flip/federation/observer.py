"""How a run tells its own operator what is happening. None of it enters the run folder."""

from collections.abc import Callable
from functools import partial

from flip.runs.control import Progress
from flip.runs.summary import Summary


class Observer:
    """Ignores everything; override what you need."""

    def planned(self, summary: Summary) -> None:
        """Each client's plan for the whole run."""

    def starting(self, summary: Summary, progress: Progress) -> None:
        """The run folder exists, and training is about to begin."""

    def stepped(self, client: int, progress: Progress) -> None:
        """A client took a step."""

    def advanced(self, progress: Progress) -> None:
        """A client whose steps are out of sight finished a round."""

    def waiting(self, absent: list[str]) -> None:
        """Replies are due; these clients owe one and are not connected."""

    def changed(self, summary: Summary) -> None:
        """Epsilon rose, a round finished or the run ended."""


class Observers(Observer):
    """Tells each of several in turn."""

    def __init__(self, *members: Observer) -> None:
        for event in (name for name in vars(Observer) if not name.startswith("_")):
            setattr(self, event, partial(_tell, [getattr(member, event) for member in members]))


def _tell(listeners: list[Callable[..., None]], *news: object) -> None:
    for listener in listeners:
        listener(*news)
