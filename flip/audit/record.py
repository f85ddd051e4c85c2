"""What an audit found, as data and in words."""

import math
from collections.abc import Sequence
from typing import Literal

from flip import formatting
from flip.config.record import Record
from flip.formatting.document import Section, Table

Verdict = Literal["violation", "no violation found", "inconclusive"]

_LIMITS = (
    "An audit gives a lower bound. One above the claim shows a fault. One far below it is usual, proves nothing and "
    "does not mean that the noise could be cut. It does not test the secrecy of keys, recovery from a crash, or "
    "running times, and it may miss a sampler that differs from the accountant's."
)
_UNITS = {
    "clip norm": "plan's clip norm",
    "noise": "plan's noise",
    "sensitivity": "most that is accounted for",
    "uniform spread": "spread of random words",
}


class Check(Record):
    """A direct measurement, as a multiple of the plan's `unit`. It passes from `low` to `high`."""

    name: str
    unit: Literal["clip norm", "noise", "sensitivity", "uniform spread"] = "clip norm"
    measured: float | None  # None if it was not finite
    low: float
    high: float

    @property
    def passed(self) -> bool:
        return self.measured is not None and self.low <= self.measured <= self.high


class Audit(Record):
    verdict: Verdict
    epsilon_claimed: float
    epsilon_lower: float
    epsilon_ceiling: float  # the highest lower bound that these canaries could have given
    delta: float
    confidence: float
    canaries: int
    guesses: int
    correct: int
    checks: tuple[Check, ...]
    subject: str  # the settings that were audited
    version: str
    backend: str
    caveat: str = ""


def judge(*, claimed: float, lower: float, ceiling: float, checks: Sequence[Check]) -> Verdict:
    if lower > claimed or not all(check.passed for check in checks):
        return "violation"
    return "inconclusive" if ceiling <= claimed else "no violation found"


def conclusion(audit: Audit) -> str:
    return f"{_finding(audit)} {audit.caveat}".strip()


def _finding(audit: Audit) -> str:
    claim = f"the claimed {formatting.rounded_up(audit.epsilon_claimed)}"
    shown = f"The attack shows epsilon to be at least {_rounded_down(audit.epsilon_lower)}"
    failed = [check.name.lower() for check in audit.checks if not check.passed]
    if audit.epsilon_lower > audit.epsilon_claimed:
        return f"Violation. {shown}, above {claim}. Do not rely on the guarantee."
    if failed:
        return f"Violation. A direct check failed: {'; '.join(failed)}. Do not rely on the guarantee."
    if audit.verdict == "inconclusive":
        return (
            f"Inconclusive. The direct checks passed, but with {audit.canaries:,} canaries even a perfect attack "
            f"could show only epsilon {_rounded_down(audit.epsilon_ceiling)}, which is below {claim}."
        )
    return f"No violation found. {shown}, against {claim}, and the direct checks passed."


def details(audit: Audit) -> list[tuple[object, ...]]:
    return [
        ("Audited", audit.subject),
        ("Attacker", f"Sees every step, and knows the gradients of {audit.canaries:,} made-up examples (canaries)"),
        ("Guesses", f"{audit.correct:,} right of {audit.guesses:,}"),
        ("Claimed epsilon", f"At most {formatting.rounded_up(audit.epsilon_claimed)}, at delta {audit.delta!r}"),
        ("Measured epsilon", f"At least {_rounded_down(audit.epsilon_lower)}, with {audit.confidence:.0%} confidence"),
        ("Ceiling", f"{_rounded_down(audit.epsilon_ceiling)}, if every guess had been right"),
        *((check.name, _measurement(check)) for check in audit.checks),
        ("Code", f"flip {audit.version}, {audit.backend} kernels"),
    ]


def section(audits: Sequence[Audit]) -> Section:
    """For the report. A later audit never hides an earlier violation."""
    audit = decisive(audits)
    if audit is None:
        return Section(
            "Audit", ["No empirical audit was run. An audit attacks the software with made-up data.", _LIMITS]
        )
    others = [f"This run has {len(audits)} audits: {', '.join(each.verdict for each in audits)}."] * (len(audits) > 1)
    return Section("Audit", [conclusion(audit), Table(("Item", "Result"), details(audit)), *others, _LIMITS])


def headline(audits: Sequence[Audit]) -> list[tuple[object, ...]]:
    """A row for the report's first page, if there is an audit."""
    about = "An audit attacks the software with made-up examples, called canaries."
    return [("What did an audit find?", f"{conclusion(audit)} {about}")] if (audit := decisive(audits)) else []


def decisive(audits: Sequence[Audit]) -> Audit | None:
    """The first violation, or else the latest audit."""
    return next((each for each in audits if each.verdict == "violation"), audits[-1] if audits else None)


def _measurement(check: Check) -> str:
    measured = "Not finite" if check.measured is None else f"{check.measured:.6f} times the {_UNITS[check.unit]}"
    return f"{measured} ({'within' if check.passed else 'OUTSIDE'} {check.low:.4g} to {check.high:.4g})"


def _rounded_down(bound: float) -> str:
    return f"{math.floor(bound * 100) / 100:g}"
