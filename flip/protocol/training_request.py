"""What the server asks of a client for a whole run, and what the client says that it has spent."""

import math
from dataclasses import asdict
from fractions import Fraction
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from flip import formatting
from flip.accounting import calibrate, epsilon_spent
from flip.accounting.error import NEARLY_AS_GOOD, relative_error
from flip.config import RunConfig
from flip.errors import InputError
from flip.mechanism import Banded, BaselinePlan, Budget, Mechanism, NoiseName, Plan, PrivacyPlan, Schedule


class Record(BaseModel):
    """Plain data that is sent or stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Privacy(Record):
    """The server names a budget. It has no way to name a noise scale, a key or a seed."""

    budget: Budget
    mechanism: Mechanism
    clip_norm: float


class NoPrivacy(Record):
    seed: int


class Receipt(Record):
    """All that leaves a client beside its update. Every number follows from the terms and the declared size."""

    client: int
    round: int  # the last that it trained in, or 0
    plan: Plan
    steps: int  # taken so far, over all rounds
    epsilon: float | None  # spent so far; None without privacy
    delta: float | None


class Correlation(Record):
    """What correlated noise is expected to gain and cost, for the client that weighs most in the average."""

    noise: NoiseName
    bands: int
    relative_error: float  # in the weights, over that of independent noise at the same epsilon
    buffer_bytes: int

    @classmethod
    def of(cls, plan: PrivacyPlan, *, epsilon: float, delta: float, buffer_bytes: int = 0) -> Self | None:
        """None for independent noise, and where that could not be accounted at this budget."""
        if not isinstance(mechanism := plan.mechanism, Banded):
            return None
        try:
            ratio = relative_error(plan, Budget(epsilon=epsilon, delta=delta))
        except InputError:
            return None
        return cls(noise=mechanism.noise, bands=mechanism.bands, relative_error=ratio, buffer_bytes=buffer_bytes)

    @property
    def helps(self) -> bool:
        return self.relative_error * NEARLY_AS_GOOD < 1

    def sentence(self, subject: str = "the largest client") -> str:
        kind = f"{self.noise.upper()} with {self.bands} band{'s' * (self.bands > 1)}"
        if self.buffer_bytes >= 1e6:
            kind += f" ({formatting.size(self.buffer_bytes)} of buffers a client)"
        verdict = "" if self.helps else " Correlated noise would not help here."
        return (
            f"{kind} leaves {self.relative_error:.2f} times the expected error of independent noise, "
            f"as worked out for SGD and {subject}.{verdict}"
        )


class Terms(Record):
    rounds: int = Field(ge=1)
    local_epochs: float = Field(gt=0)
    local_steps: int | None = Field(ge=1)  # takes the place of local_epochs
    batch_size: int = Field(ge=1)
    privacy: Privacy | NoPrivacy

    @classmethod
    def from_config(cls, config: RunConfig, client: int) -> Self:
        """The terms for one client, from a configuration whose batch size is filled in."""
        if config.batch_size is None:
            raise ValueError("the batch size is not filled in")
        return cls(
            rounds=config.rounds,
            local_epochs=config.local_epochs or 1,
            local_steps=config.local_steps,
            batch_size=config.batch_size,
            privacy=NoPrivacy(seed=config.seed * config.clients + client)
            if config.no_privacy
            else Privacy(budget=config.budget(client), mechanism=config.mechanism(), clip_norm=config.clip_norm),
        )

    def steps_a_round(self, examples: int) -> int:
        # As a decimal fraction, so that 1.1 epochs of 100 steps are 110 steps and not 111.
        return self.local_steps or math.ceil(Fraction(str(self.local_epochs)) * examples / self.batch_size)

    def schedule(self, examples: int) -> Schedule:
        """For every round: being left out of some earns no amplification against the server that chooses."""
        return Schedule(examples=examples, batch_size=self.batch_size, steps=self.rounds * self.steps_a_round(examples))

    def plan(self, examples: int) -> Plan:
        schedule, privacy = self.schedule(examples), self.privacy
        if isinstance(privacy, NoPrivacy):
            return BaselinePlan(**asdict(schedule), seed=privacy.seed)
        return calibrate(
            budget=privacy.budget, mechanism=privacy.mechanism, schedule=schedule, clip_norm=privacy.clip_norm
        )

    def receipt(self, plan: Plan, *, client: int, round: int, steps: int) -> Receipt:
        epsilon = delta = None
        if isinstance(plan, PrivacyPlan) and isinstance(self.privacy, Privacy):
            delta = self.privacy.budget.delta
            # The whole plan's bound holds for a part of it too, and a numerical accountant need not be monotone.
            epsilon = min(epsilon_spent(plan, steps=count, delta=delta) for count in (steps, plan.steps))
        return Receipt(client=client, round=round, plan=plan, steps=steps, epsilon=epsilon, delta=delta)
