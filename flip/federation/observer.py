"""How a run tells its own operator what is happening. None of it enters the run folder."""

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
