"""The only kind of error whose text leaves a client."""

from flip.errors import RunError


class Refusal(RunError):
    """A client declines a request. The text follows from the request, the policy and the ledger, never the data."""
