"""Numbers and users' text as people read them."""

import math
import re
from decimal import ROUND_CEILING, Context

_CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """With the codes that a terminal would obey written out. Tabs and line ends stay."""
    return _CONTROL_CODES.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def rounded_up(bound: float) -> str:
    """Four digits, never below the bound: a printed epsilon must hold too."""
    return f"{Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(bound)):f}"


def small_up(bound: float) -> str:
    """The same for a delta. The last digits of a sum of floats are noise, and are not rounded up."""
    return f"{float(rounded_up(float(f'{bound:.14g}'))):g}"


def guarantee(epsilon: float, delta: float | None, adjacency: str | None) -> str:
    return f"epsilon {rounded_up(epsilon)} at delta {delta!r} ({adjacency})"


def assumption(colluders: int, epsilon_alone: float) -> str:
    """It follows the guarantee of a run with shared noise."""
    return (
        f"The noise is shared, so that assumes at most {counted(colluders, 'client')} colluding with the server. "
        f"If more do, epsilon is {rounded_up(epsilon_alone)}."
    )


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def percent_up(rate: float) -> str:
    """A bound on a rate, to a tenth of a percent and never below it."""
    return f"{math.ceil(rate * 1000) / 10:g}%"


def size(count: float) -> str:
    if count < 1e6:
        return f"{count / 1e3:.0f} kB"
    return f"{count / 1e6:.0f} MB" if count < 1e9 else f"{count / 1e9:.1f} GB"


def strength(epsilon: float, delta: float, examples: int) -> str:
    """The three tiers of Ponomareva et al., How to DP-fy ML. They presume a delta below 1 / examples."""
    return "weak" if epsilon > 10 or delta * examples >= 1 else "strong" if epsilon <= 1 else "reasonable"
