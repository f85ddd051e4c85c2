"""What a batch size and a number of steps cost and how much noise they need. It reads no data and predicts no loss."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

from flip.accounting import advantage
from flip.accounting.error import relative_error
from flip.config import RunConfig
from flip.errors import InputError
from flip.mechanism import MAX_STEPS, Banded, PrivacyPlan, Schedule, check_positive
from flip.planner.choices import plan_of
from flip.planner.costs import Forecast, Shape, Work, forecast_work
from flip.protocol.training_request import Terms

SMALLEST_BATCH = 64
LITTLE_GAIN = 0.1  # of the noise, for twice the compute
MOST_EPOCHS = 50  # steps on a frozen encoder are so cheap that no cap on compute would bound them
_MOST_SIZES_CALIBRATED = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Caps:
    flops: float | None = None
    minutes: float | None = None
    memory: float | None = None  # in GB
    advantage: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None:
                check_positive(f"max_{field.name}", value)
        if self.advantage and self.advantage > 1:
            raise InputError(f"max_advantage is {self.advantage:g}: give a share from 0 to 1, such as 0.3 for 30%")

    @property
    def bound_compute(self) -> bool:
        return bool(self.flops or self.minutes)

    def afford(self, cost: Forecast) -> bool:
        spent = [(cost.flops, self.flops), (cost.seconds / 60, self.minutes), (cost.peak_bytes / 1e9, self.memory)]
        return all(cap is None or amount <= cap for amount, cap in spent)

    def allow(self, option: "Option") -> bool:
        return self.afford(option.settled_cost) and (self.advantage is None or option.advantage <= self.advantage)


@dataclass(frozen=True)
class Option:
    """A run that could be made, by clients of these sizes. Nothing is calibrated until it is asked for."""

    config: RunConfig  # with a model and a batch size
    sizes: tuple[int, ...]
    shape: Shape
    length: float  # tokens in an example, on average
    settle: Callable[[RunConfig], RunConfig] = lambda config: config  # chooses bands as a run would

    def with_schedule(self, batch_size: int, local_steps: int | None) -> "Option":
        """With no steps given, it keeps its passes over the data."""
        steps = {"local_steps": local_steps, "local_epochs": None} if local_steps else {}
        return replace(self, config=self.config.replace(batch_size=batch_size, **steps))

    @cached_property
    def _schedules(self) -> list[Schedule]:
        return list(map(Terms.from_config(self.config, 1).schedule, self.sizes))

    @property
    def batch_size(self) -> int:
        return self._schedules[0].batch_size

    @property
    def steps(self) -> float:
        """A client's, averaged as their updates are."""
        return sum(each.steps * each.examples for each in self._schedules) / sum(self.sizes)

    @property
    def epochs(self) -> float:
        return self.batch_size * sum(each.steps for each in self._schedules) / sum(self.sizes)

    @cached_property
    def cost(self) -> Forecast:
        steps = self.config.fraction * sum(each.steps for each in self._schedules)
        work = Work(examples=sum(self.sizes), steps=steps, batch_size=self.batch_size, length=self.length)
        return forecast_work(self.config, self.shape, work)

    @cached_property
    def settled(self) -> RunConfig:
        return self.settle(self.config)

    @property
    def settled_cost(self) -> Forecast:
        """With the buffers of correlated noise, which take a search to know."""
        return replace(self, config=self.settled).cost

    @cached_property
    def plans(self) -> list[PrivacyPlan]:
        """Calibration is slow, so of clients that are nearly equal in size, the smallest stands for the others."""
        spread = max(1.01, (max(self.sizes) / min(self.sizes)) ** (1 / _MOST_SIZES_CALIBRATED))
        stand_ins, smallest = {}, 0
        for size in sorted(set(self.sizes)):
            stand_ins[size] = smallest = size if size > spread * smallest else smallest
        return [plan_of(self.settled, client, stand_ins[size]) for client, size in enumerate(self.sizes, start=1)]

    @property
    def noise_multiplier(self) -> float:
        """The highest of any client."""
        return max(plan.noise_multiplier for plan in self.plans)

    @property
    def ratio(self) -> float:
        """The noise-batch ratio: the deviation of the noise on a client's mean gradient, in clip norms."""
        return self.noise_multiplier / self.batch_size

    @property
    def averaged_ratio(self) -> float:
        """The same once the clients are averaged by size."""
        weighted = (size * plan.noise_multiplier for size, plan in zip(self.sizes, self.plans, strict=True))
        return math.hypot(*weighted) / sum(self.sizes) / self.batch_size

    @cached_property
    def advantage(self) -> float:
        return max(map(advantage, set(self.plans)))

    @property
    def relative_error(self) -> float | None:
        """For correlated noise, the smallest client's expected error over that of independent noise."""
        client = self.sizes.index(min(self.sizes))
        plan = self.plans[client]
        return relative_error(plan, self.config.budget(client + 1)) if isinstance(plan.mechanism, Banded) else None


def most_local_steps(option: Option, batch_size: int, caps: Caps) -> int:
    """In a round, within the caps; 0 if even one is too many."""
    rounds = option.config.rounds
    most = min(MAX_STEPS // rounds, math.ceil(MOST_EPOCHS * max(option.sizes) / batch_size / rounds))
    return bisect_right(
        range(1, most + 1), False, key=lambda steps: not caps.afford(option.with_schedule(batch_size, steps).cost)
    )


def candidates(base: Option, caps: Caps, batch_sizes: Sequence[int], steps: Sequence[int]) -> Iterator[Option]:
    """Each batch size with each of `steps`. With none, the most steps that the caps allow, or else the base's own."""
    rounds = base.config.rounds
    if stray := [each for each in steps if each < 1 or each % rounds]:
        raise InputError(f"steps has {stray[0]}: each must be a multiple of the {rounds} rounds. Change it, or rounds")
    for batch_size in batch_sizes or doublings(SMALLEST_BATCH, min(base.sizes)):
        if steps:
            options = [base.with_schedule(batch_size, each // rounds) for each in steps]
        elif caps.bound_compute:
            most = most_local_steps(base, batch_size, caps)
            options = [base.with_schedule(batch_size, most)] if most else []
        else:
            options = [base.with_schedule(batch_size, None)]
        for option in options:
            try:
                if option.plans and caps.allow(option):
                    yield option
            except InputError as error:  # too many bands for so large a batch, say
                if batch_sizes:
                    raise
                logger.warning("No row for batches of %d: %s", batch_size, error)


def doublings(first: int, most: int) -> list[int]:
    return [first << power for power in range((most // first).bit_length())] or [most]


def saturation(option: Option) -> list[Option]:
    """The option's steps with ever larger batches, up to the first that lowers the noise by little."""
    local_steps = math.ceil(option.steps / option.config.rounds)
    series: list[Option] = []
    for batch_size in doublings(option.batch_size, min(option.sizes)):
        series.append(option.with_schedule(batch_size, local_steps))
        if is_saturated(series):
            break
    return series


def is_saturated(series: Sequence[Option]) -> bool:
    return len(series) > 1 and series[-1].averaged_ratio > (1 - LITTLE_GAIN) * series[-2].averaged_ratio
