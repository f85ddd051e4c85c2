"""Draws the batch for one step, exactly as the plan's accountant assumes."""

import random
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from flip.engine.examples import Indices
from flip.mechanism import Banded, BaselinePlan, FixedSize, Poisson, PrivacyPlan, Schedule

# The operating system's cryptographic generator. It has no seed: amplification needs the batch to be secret.
_SECRET = random.SystemRandom()


def draw_private_batch(plan: PrivacyPlan) -> Indices:
    match plan.mechanism:
        case Poisson():
            return _draw_each(np.arange(plan.examples), plan.batch_size, plan.examples)
        case FixedSize():
            return _draw_distinct(plan, _SECRET)
        case Banded():
            raise ValueError("correlated noise draws its batches from groups")
        case unknown:
            assert_never(unknown)


def assign_groups(mechanism: Banded, schedule: Schedule) -> Indices:
    """Each example's group for the whole run. A second assignment could put two of its steps side by side."""
    groups = mechanism.groups(schedule)
    if mechanism.adjacency == "add-remove":
        # Independently: to keep the groups equal, an added example would have to move others.
        return (_secret_words(schedule.examples) % groups).astype(np.int64)
    return np.argsort(_secret_words(schedule.examples)) % groups


def draw_from_group(mechanism: Banded, schedule: Schedule, assignment: Indices, step: int) -> Indices:
    groups = mechanism.groups(schedule)
    members = np.flatnonzero(assignment == step % groups)
    if mechanism.sampler == "epochs":
        return members
    return _draw_each(members, groups * schedule.batch_size, schedule.examples)


def draw_baseline_batch(plan: BaselinePlan, step: int) -> Indices:
    return _draw_distinct(plan, random.Random(f"{plan.seed}/{step}"))


def _draw_distinct(schedule: Schedule, generator: random.Random) -> Indices:
    return np.array(generator.sample(range(schedule.examples), schedule.batch_size), dtype=np.int64)


def _draw_each(candidates: Indices, numerator: int, denominator: int) -> Indices:
    # In integers and rounded down, so that the true rate is never above the accounted one.
    return candidates[_secret_words(len(candidates)) < (numerator << 64) // denominator]


def _secret_words(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(_SECRET.randbytes(8 * count), np.uint64)
