"""`flip account`."""

import logging
import math
from typing import Annotated

import typer

from flip import wording
from flip.cli import options
from flip.cli.outcome import reporting
from flip.errors import InputError

logger = logging.getLogger(__name__)


def account(
    examples: Annotated[int, typer.Option(help="The client's number of examples.")],
    batch_size: Annotated[int, typer.Option(help="Examples in a step; for Poisson sampling, on average.")],
    steps: Annotated[int, typer.Option(help="The client's steps over all rounds.")],
    epsilon: Annotated[float | None, options.privacy(help="Find the noise for this epsilon.")] = None,
    noise_multiplier: Annotated[float | None, options.privacy(help="Find the epsilon of this noise.")] = None,
    delta: options.Delta = None,
    accountant: options.Accountant = None,
    sampler: options.Sampler = None,
    adjacency: options.Adjacency = None,
    clip_norm: options.ClipNorm = None,
    clipping: options.Clipping = None,
    noise: options.Noise = None,
    as_json: options.Json = False,
) -> None:
    """Convert between epsilon and the noise multiplier, with no data or model."""
    given = {name: value for name, value in locals().items() if value is not None}
    with reporting(as_json) as outcome:
        from flip.accounting import advantage, calibrate, delta_warning, epsilon_spent
        from flip.config import RunConfig
        from flip.mechanism import PrivacyPlan, Schedule

        if (epsilon is None) == (noise_multiplier is None):
            raise InputError("give either --epsilon or --noise-multiplier, and flip finds the other")
        config = RunConfig(**{name: value for name, value in given.items() if name in RunConfig.model_fields})
        mechanism = config.mechanism()
        if noise_multiplier is None:
            schedule = Schedule(examples=examples, batch_size=batch_size, steps=steps)
            plan = calibrate(
                budget=config.budget(1), mechanism=mechanism, schedule=schedule, clip_norm=config.clip_norm
            )
        else:
            plan = PrivacyPlan(
                examples=examples,
                batch_size=batch_size,
                steps=steps,
                mechanism=mechanism,
                clip_norm=config.clip_norm,
                noise_multiplier=noise_multiplier,
            )
        spent, worst_case = epsilon_spent(plan, steps=steps, delta=config.delta), advantage(plan)
        if not math.isfinite(spent):
            raise InputError(f"noise_multiplier is {noise_multiplier}: that proves no finite epsilon, so raise it")
        if warning := delta_warning(delta=config.delta, examples=examples):
            logger.warning(warning)

        outcome.result = {
            "epsilon": spent,
            "delta": config.delta,
            "noise_multiplier": plan.noise_multiplier,
            "advantage": worst_case,
            "accountant": mechanism.accountant,
            "sampler": mechanism.sampler,
            "adjacency": mechanism.adjacency,
        }
        if not as_json:
            print(f"Noise multiplier  {plan.noise_multiplier!r}")
            print(f"Guarantee         {wording.guarantee(spent, config.delta, mechanism.adjacency)}")
            print(f"Accounting        {mechanism.accountant} accountant, {mechanism.sampler} sampler, {steps} steps")
            print(f"Advantage         {wording.rounded_up(worst_case)} at most, for a membership attacker")
