"""How a simulation tells its own operator what is happening. None of it is stored or sent."""

from flip.summary import Summary


class Observer:
    """Ignores everything; override what you need."""

    def planned(self, summary: Summary) -> None:
        """Each client's plan for the whole run."""

    def starting(self, summary: Summary, *, steps: int, seconds: float) -> None:
        """The run folder exists. `steps` remain over all clients, and should take about `seconds`."""

    def stepped(self, client: int) -> None:
        """A client took a step."""

    def changed(self, summary: Summary) -> None:
        """A release arrived, a round finished or the run ended."""
