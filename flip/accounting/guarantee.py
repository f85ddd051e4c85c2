"""What a plan guarantees. Every figure is an upper bound."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from flip.accounting import banded, gaussian, pld, renyi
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
    independent = banded.as_independent(replace(plan, steps=steps))
    if independent.noise_multiplier < MIN_NOISE_MULTIPLIER:
        return math.inf
    if plan.mechanism.accountant != "pld":
        return renyi.epsilon(independent, delta=delta)
    if plan.mechanism.sampler == "epochs":
        return gaussian.epsilon(independent.noise_multiplier, delta=delta)
    return pld.epsilon(independent, delta=delta)


def privacy_profile(plan: PrivacyPlan, epsilons: NDArray[np.float64]) -> NDArray[np.float64]:
    """The plan's delta at some epsilons, in ascending order. It is the mechanism's, whichever the accountant."""
    _check_noise(plan)
    independent = banded.as_independent(plan)
    if independent.noise_multiplier < MIN_NOISE_MULTIPLIER:
        return np.ones_like(epsilons)
    if plan.mechanism.sampler == "epochs":
        return gaussian.deltas(independent.noise_multiplier, epsilons)
    return pld.deltas(independent, epsilons)


def advantage(plan: PrivacyPlan) -> float:
    """The most by which a membership attacker's true-positive rate can exceed its false-positive rate."""
    return float(privacy_profile(plan, np.zeros(1))[0])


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
