"""Numbers as people read them."""

from decimal import ROUND_CEILING, Context


def rounded_up(bound: float) -> str:
    """Four digits, never below the bound: a printed epsilon must hold too."""
    return f"{Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(bound)):f}"


def guarantee(epsilon: float, delta: float | None, adjacency: str | None) -> str:
    return f"epsilon {rounded_up(epsilon)} at delta {delta!r} ({adjacency})"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"
