"""Finds the least noise that keeps a client's whole run within its budget."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache

from scipy.optimize import brentq

from flip.accounting import gaussian
from flip.accounting.guarantee import MAX_NOISE_MULTIPLIER, MIN_NOISE_MULTIPLIER, epsilon_spent
from flip.errors import InputError
from flip.mechanism import Budget, Mechanism, PrivacyPlan, Schedule, sum_sensitivity

# Of the budget, counted in 1 / variance. The steps' noise rises by under 3%.
CENTRE_SHARE = 0.05


@lru_cache(maxsize=1024)
def calibrate(
    *,
    budget: Budget,
    mechanism: Mechanism,
    schedule: Schedule,
    clip_norm: float,
    centre: bool = False,
    scores: bool = False,
) -> PrivacyPlan:
    """A plan whose accountant has confirmed that its steps, centre and scores together stay within the budget."""

    def excess(plan: PrivacyPlan) -> float:
        """Positive when over budget. On a logarithmic scale, where the curve is nearly straight."""
        epsilon = epsilon_spent(plan, steps=schedule.steps, delta=budget.delta)
        if epsilon <= budget.epsilon:
            return math.log(max(epsilon / budget.epsilon, 1e-9))
        return min(100.0, math.log1p((epsilon - budget.epsilon) / budget.epsilon))

    centre_noise = centre_noise_for(budget, mechanism) if centre else None
    plan = quietest_plan(excess, mechanism=mechanism, schedule=schedule, clip_norm=clip_norm, centre_noise=centre_noise)
    if excess(plan) > 0:
        floor = epsilon_spent(plan, steps=schedule.steps, delta=budget.delta)
        other = "take fewer steps" if mechanism.accountant == "pld" else "use accountant 'pld'"
        raise InputError(
            f"epsilon {budget.epsilon:g} is out of reach: at delta {budget.delta:g}, accountant "
            f"{mechanism.accountant!r} proves no less than about {floor:.3g} for {schedule.steps} steps, "
            f"even with a noise multiplier of {MAX_NOISE_MULTIPLIER:g}. Raise epsilon, or {other}"
        )
    return replace(plan, score_noise_multiplier=score_noise_for(budget, plan)) if scores else plan


def centre_noise_for(budget: Budget, mechanism: Mechanism) -> float:
    return _gaussian_noise(budget, mechanism, CENTRE_SHARE)


def score_noise_for(budget: Budget, plan: PrivacyPlan) -> float:
    """The scores spend no more than training does, so that they do not raise the run's epsilon."""
    spent = epsilon_spent(plan, steps=plan.steps, delta=budget.delta) or budget.epsilon
    return _gaussian_noise(replace(budget, epsilon=spent), plan.mechanism, 1)


def _gaussian_noise(budget: Budget, mechanism: Mechanism, share: float) -> float:
    """The noise multiplier of one release of a sum that takes this share of the budget."""
    scale = math.sqrt(share) / sum_sensitivity(mechanism.adjacency)
    noise = least_noise(lambda noise: gaussian.epsilon(noise * scale, delta=budget.delta) - budget.epsilon)
    if noise is None:
        raise InputError(f"epsilon {budget.epsilon:g} is out of reach at delta {budget.delta:g}: raise epsilon")
    return noise


def quietest_plan(
    excess: Callable[[PrivacyPlan], float],
    *,
    mechanism: Mechanism,
    schedule: Schedule,
    clip_norm: float,
    centre_noise: float | None = None,
) -> PrivacyPlan:
    """The plan with the least noise that has no excess; if there is none, the one with the most noise."""
    loudest = PrivacyPlan.of(schedule, mechanism, clip_norm=clip_norm, noise_multiplier=MAX_NOISE_MULTIPLIER)
    loudest = replace(loudest, centre_noise_multiplier=centre_noise)
    least = least_noise(cache(lambda noise: excess(replace(loudest, noise_multiplier=noise))))
    return replace(loudest, noise_multiplier=least or MAX_NOISE_MULTIPLIER)


def least_noise(excess: Callable[[float], float]) -> float | None:
    """The least four-digit noise multiplier with no excess; None if even the largest has some."""
    low = high = 1.0
    while excess(high) > 0:
        if high == MAX_NOISE_MULTIPLIER:
            return None
        low, high = high, min(max(2, high) * high, MAX_NOISE_MULTIPLIER)
    while excess(low) <= 0:
        if low == MIN_NOISE_MULTIPLIER:
            return low
        low, high = max(low / 2, MIN_NOISE_MULTIPLIER), low

    root = brentq(excess, low, high, rtol=2e-5)
    digits = 3 - math.floor(math.log10(root))
    first = math.ceil(root * 10**digits)
    # The root is approximate, so only a value that the accountant has passed may be returned.
    for candidate in (round(units / 10**digits, digits) for units in range(first, first + 3)):
        if candidate < high and excess(candidate) <= 0:
            return float(candidate)
    return high
