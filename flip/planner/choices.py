"""What a choice would mean, before anything runs. It reads sizes, never examples, and spends nothing."""

from collections.abc import Iterator
from decimal import ROUND_FLOOR, Context
from typing import get_args

from flip.accounting.risk import detection_rate, epsilon_for_detection
from flip.config import RunConfig
from flip.errors import InputError
from flip.mechanism import Accountant, PrivacyPlan
from flip.protocol.training_request import Terms

MOST_ROUNDS_SHOWN = 8


def plan_of(config: RunConfig, client: int, examples: int) -> PrivacyPlan:
    """The same calibration that the client will do for itself."""
    plan = Terms.from_config(config, client).plan(examples)
    if not isinstance(plan, PrivacyPlan):
        raise ValueError("a run without privacy has no privacy plan")
    return plan


def worst_detection(config: RunConfig, sizes: list[int]) -> float:
    return max(detection_rate(plan_of(config, client, size)) for client, size in enumerate(sizes, start=1))


def epsilon_within(detection: float, config: RunConfig, sizes: list[int]) -> float:
    """The largest three-digit epsilon at which no client's detection rate is above `detection`."""
    terms = Terms.from_config(config, 1)
    epsilon = min(
        epsilon_for_detection(detection, mechanism=config.mechanism(), schedule=schedule, delta=config.delta)
        for schedule in map(terms.schedule, set(sizes))
    )
    return float(Context(prec=3, rounding=ROUND_FLOOR).create_decimal(epsilon))


def epsilon_by_round(config: RunConfig, client: int, examples: int) -> dict[int, float]:
    """If the client is chosen every time. A long run gives some of its rounds."""
    terms, plan = Terms.from_config(config, client), plan_of(config, client, examples)
    rounds = sorted({-(-config.rounds * part // MOST_ROUNDS_SHOWN) for part in range(MOST_ROUNDS_SHOWN + 1)})
    return {
        round: terms.receipt(plan, client=client, round=round, steps=round * terms.steps_a_round(examples)).epsilon or 0
        for round in rounds
    }


def by_accountant(config: RunConfig, client: int, examples: int) -> Iterator[tuple[Accountant, PrivacyPlan | None]]:
    """Each accountant's plan for the same budget, with its own sampler; None where it cannot prove the budget."""
    sampler = None if config.noise == "independent" else config.sampler
    for accountant in get_args(Accountant):
        try:
            yield accountant, plan_of(config.replace(accountant=accountant, sampler=sampler), client, examples)
        except InputError:
            yield accountant, None


def by_batch_size(config: RunConfig, client: int, examples: int) -> Iterator[PrivacyPlan]:
    """Plans from a quarter to four times the batch size, for the same budget and epochs."""
    chosen = Terms.from_config(config, client).schedule(examples).batch_size
    for batch_size in sorted({min(examples, max(1, int(chosen * 2.0**power))) for power in range(-2, 3)}):
        try:
            yield plan_of(config.replace(batch_size=batch_size, sample_rate=None), client, examples)
        except InputError:
            continue
