"""Draws the batch for one step, exactly as the plan's accountant assumes."""

import random
from typing import assert_never

import numpy as np

from flip.engine.examples import Indices
from flip.mechanism import BaselinePlan, FixedSize, Poisson, PrivacyPlan, Schedule

# The operating system's cryptographic generator. It has no seed: amplification needs the batch to be secret.
_SECRET = random.SystemRandom()


def draw_private_batch(plan: PrivacyPlan) -> Indices:
    match plan.mechanism:
        case Poisson():
            # In integers and rounded down, so that the true rate is never above the accounted one.
            threshold = (plan.batch_size << 64) // plan.examples
            return np.flatnonzero(np.frombuffer(_SECRET.randbytes(8 * plan.examples), np.uint64) < threshold)
        case FixedSize():
            return _draw_distinct(plan, _SECRET)
        case unknown:
            assert_never(unknown)


def draw_baseline_batch(plan: BaselinePlan, step: int) -> Indices:
    return _draw_distinct(plan, random.Random(f"{plan.seed}/{step}"))


def _draw_distinct(schedule: Schedule, generator: random.Random) -> Indices:
    return np.array(generator.sample(range(schedule.examples), schedule.batch_size), dtype=np.int64)
