"""The only kinds of error whose text leaves a client."""

from flip.errors import CannotResume, RunError


class Refusal(RunError):
    """A client declines a request. The text follows from the request, the policy and the ledger, never the data."""


class FinalRefusal(Refusal, CannotResume):
    """It will decline the same request however often it is asked."""
