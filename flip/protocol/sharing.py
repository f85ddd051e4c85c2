"""Shared noise: how much each site adds to a masked sum, and the two epsilons that follow.

Each site calibrates the plan that it would need on its own. Of n sites at most c side with the coordinator, so the
noise of n - c stays in the sum, and every site adds the largest plan's noise over sqrt(n - c).

Both epsilons are recomputed from any receipt of a stored run (rounds.jsonl), with `released` standing for its `steps`,
`centred`, `score_share` and `delta`:

    receipt.epsilon == epsilon_released(receipt.plan, **released)
    receipt.epsilon_alone == epsilon_released(receipt.sharing.alone(receipt.plan), **released)

`receipt.sharing` is Sharing(sites=config.clients, colluders=config.colluders), and `receipt.plan` is the calibrated
plan, `Terms.from_config(config, client).plan(size)`. What the site really added is in `receipt.share`, which must be
`receipt.sharing.share(plans)` for the plans of that round's roster, but for its `manifest`. Then the honest sites
together added at least `receipt.plan`'s noise, and the site itself at least that of the plan `alone`.

A summary's client shows its latest share as `noise_multiplier` and `centre_noise_multiplier`, so those are not its
plan's. The summary's two epsilons are each the largest of any client. Scores are not masked, and have their full noise.
A round that was aborted has a `Skip`, the receipts that did arrive, and the weights of the round before.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from flip.accounting.guarantee import MAX_NOISE_MULTIPLIER, MIN_NOISE_MULTIPLIER
from flip.config.fields import MOST_SHARING
from flip.config.record import Record
from flip.errors import InputError
from flip.mechanism import PrivacyPlan, grid_for

# The kernels round exactly up to this many steps of the grid. MOST_SHARING such values add up within 32 bits.
_ROUNDING_RANGE = 2**22
# From here on, rounded draws add up like one rounded draw and independent errors, to within 1e-270.
_LEAST_NOISE_IN_STEPS = 8


class Share(Record):
    """What every site of one roster adds to a sum, and the grid that it then rounds to."""

    manifest: str = Field(default="", max_length=64)  # the digest of the roster's offers; empty in a plan
    sites: int = Field(ge=3, le=MOST_SHARING)
    noise_multiplier: float = Field(gt=0)
    grid: float = Field(gt=0)
    centre_noise_multiplier: float | None = None
    centre_grid: float = 0


class Sharing(Record):
    """A run's assumption. A roster may be smaller than `sites`, and never larger."""

    sites: int = Field(ge=3, le=MOST_SHARING)
    colluders: int = Field(ge=1)  # each site knows its own noise, so against one of them there is always one

    @property
    def fewest_sites(self) -> int:
        return self.colluders + 2

    def alone(self, plan: PrivacyPlan) -> PrivacyPlan:
        """The plan with the least noise that its site adds in any roster. It holds if every mask is broken."""
        root, centre = math.sqrt(self.sites - self.colluders), plan.centre_noise_multiplier
        if plan.noise_multiplier / root < MIN_NOISE_MULTIPLIER:
            raise InputError("epsilon is so high that a site's share of the noise cannot be accounted: lower it")
        return replace(
            plan, noise_multiplier=plan.noise_multiplier / root, centre_noise_multiplier=centre and centre / root
        )

    def share(self, plans: Sequence[PrivacyPlan], manifest: str = "") -> Share:
        """For a roster whose sites have these plans. The strictest sets it."""
        if not self.fewest_sites <= len(plans) <= self.sites:
            raise InputError(f"a roster needs from {self.fewest_sites} to {self.sites} sites, and has {len(plans)}")
        if len({plan.clip_norm for plan in plans}) > 1:
            raise InputError("the sites of a roster have different clip norms")
        part = (1 + 1e-12) / math.sqrt(len(plans) - self.colluders)  # rounded towards more noise
        noise = part * max(plan.noise_multiplier for plan in plans)
        centre = part * max(plan.centre_noise_multiplier or 0 for plan in plans)
        return Share(
            manifest=manifest,
            sites=len(plans),
            noise_multiplier=noise,
            grid=_grid(noise, plans[0].clip_norm, max(plan.batch_size for plan in plans)),
            centre_noise_multiplier=centre or None,
            centre_grid=centre and _grid(centre, 1, max(plan.examples for plan in plans)),
        )


def _grid(noise_multiplier: float, bound: float, terms: int) -> float:
    """For a sum of about that many terms, each of a norm within the bound."""
    if noise_multiplier > 100 * MAX_NOISE_MULTIPLIER:
        raise InputError("a site asks for more noise than any plan has")
    grid = grid_for(noise_multiplier * bound)
    while (2 * terms + 100) * bound / grid >= _ROUNDING_RANGE:
        grid *= 2
    if noise_multiplier * bound / grid < _LEAST_NOISE_IN_STEPS:
        raise InputError(
            f"a share of {noise_multiplier:.3g} clip norms is too little noise to mask a sum of {terms:,} examples in "
            "32 bits: lower epsilon or the batch size, give public rows for the centre, or leave secure_aggregation out"
        )
    return grid
