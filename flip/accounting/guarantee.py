"""What a plan guarantees. Every figure is an upper bound."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from flip.accounting import pld, renyi
from flip.errors import InputError
from flip.mechanism import PrivacyPlan, check_delta

# Outside this range the accountants' arithmetic is not trustworthy, and no useful run lies there.
MIN_NOISE_MULTIPLIER = 0.01
MAX_NOISE_MULTIPLIER = 100_000.0


@lru_cache(maxsize=4096)
def epsilon_spent(plan: PrivacyPlan, *, steps: int, delta: float) -> float:
    """The epsilon of the plan's first `steps` steps, under the plan's adjacency."""
    check_delta(delta)
    _check_noise(plan)
    if steps == 0:
        return 0.0
    accountant = pld if plan.mechanism.accountant == "pld" else renyi
    return float(accountant.epsilon(replace(plan, steps=steps), delta=delta))


def advantage(plan: PrivacyPlan) -> float:
    """The most by which a membership attacker's true-positive rate can exceed its false-positive rate.

    It is delta at epsilon 0, and belongs to the mechanism, whichever accountant chose the noise.
    """
    _check_noise(plan)
    return float(pld.deltas(plan, np.zeros(1))[0])


def delta_warning(*, delta: float, examples: int) -> str | None:
    if delta * examples < 1:
        return None
    return (
        f"delta {delta:g} is not below 1 / {examples} examples: "
        "a guarantee that weak would allow publishing a whole example"
    )


def _check_noise(plan: PrivacyPlan) -> None:
    if not MIN_NOISE_MULTIPLIER <= plan.noise_multiplier <= MAX_NOISE_MULTIPLIER:
        raise InputError(
            f"noise_multiplier is {plan.noise_multiplier:g}: "
            f"flip accounts for values from {MIN_NOISE_MULTIPLIER:g} to {MAX_NOISE_MULTIPLIER:g}"
        )
