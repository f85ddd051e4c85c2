"""What a plan guarantees. Every figure is an upper bound."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from flip.accounting import banded, gaussian, pld, renyi
from flip.errors import InputError
from flip.mechanism import PrivacyPlan, check_delta, sum_sensitivity

# Outside this range the accountants' arithmetic is not trustworthy, and no useful run lies there.
MIN_NOISE_MULTIPLIER = 0.01
MAX_NOISE_MULTIPLIER = 100_000.0


@lru_cache(maxsize=4096)
def epsilon_spent(plan: PrivacyPlan, *, steps: int, delta: float) -> float:
    """The epsilon of the plan's first `steps` steps and of the centre before them, under the plan's adjacency."""
    check_delta(delta)
    _check_noise(plan)
    if steps == 0:
        return 0.0
    independent, centre = banded.as_independent(replace(plan, steps=steps)), _deviation(plan, "centre")
    if independent.noise_multiplier < MIN_NOISE_MULTIPLIER:
        return math.inf
    if plan.mechanism.accountant != "pld":
        return renyi.epsilon(independent, delta=delta, gaussian=centre)
    if plan.mechanism.sampler == "epochs":
        return gaussian.epsilon(gaussian.composed(independent.noise_multiplier, centre), delta=delta)
    return pld.epsilon(independent, delta=delta, gaussian=centre)


def epsilon_released(plan: PrivacyPlan, *, steps: int, centred: bool, score_share: float, delta: float) -> float:
    """The epsilon of all that a client has released: the centre, the steps, and a share of the scores' 1 / variance.

    Each example is either trained on or held out, by a coin of its own, so the larger of the two sides' epsilons holds
    for it (parallel composition). That is so even when scores decide when training stops.
    """
    # The whole plan's bound holds for a part of it too, and a numerical accountant need not be monotone.
    training = min(epsilon_spent(plan, steps=count, delta=delta) for count in (steps, plan.steps))
    if centred and not steps:
        training = gaussian.epsilon(_deviation(plan, "centre"), delta=delta)
    if not score_share:
        return training
    return max(training, gaussian.epsilon(_deviation(plan, "score") / math.sqrt(score_share), delta=delta))


def privacy_profile(plan: PrivacyPlan, epsilons: NDArray[np.float64]) -> NDArray[np.float64]:
    """The plan's delta at some epsilons, in ascending order. It is the mechanism's, whichever the accountant."""
    _check_noise(plan)
    independent, centre = banded.as_independent(plan), _deviation(plan, "centre")
    if independent.noise_multiplier < MIN_NOISE_MULTIPLIER:
        return np.ones_like(epsilons)
    if plan.mechanism.sampler == "epochs":
        training = gaussian.deltas(gaussian.composed(independent.noise_multiplier, centre), epsilons)
    else:
        training = pld.deltas(independent, epsilons, gaussian=centre)
    if plan.score_noise_multiplier is None:
        return training
    return np.maximum(training, gaussian.deltas(_deviation(plan, "score"), epsilons))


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


def _deviation(plan: PrivacyPlan, release: Literal["centre", "score"]) -> float:
    """The release's noise over its sensitivity. One that the plan lacks reveals nothing, as if that were infinite."""
    multiplier = plan.centre_noise_multiplier if release == "centre" else plan.score_noise_multiplier
    return math.inf if multiplier is None else multiplier / sum_sensitivity(plan.mechanism.adjacency)


def _check_noise(plan: PrivacyPlan) -> None:
    if not MIN_NOISE_MULTIPLIER <= plan.noise_multiplier <= MAX_NOISE_MULTIPLIER:
        raise InputError(
            f"noise_multiplier is {plan.noise_multiplier:g}: "
            f"flip accounts for values from {MIN_NOISE_MULTIPLIER:g} to {MAX_NOISE_MULTIPLIER:g}"
        )
