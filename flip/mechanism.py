"""The values that the sampler, the noise and the accountant all read, so that they cannot disagree."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from flip.errors import InputError

Accountant = Literal["pld", "rdp", "fsrdp"]
Adjacency = Literal["add-remove", "replace-one"]
Sampler = Literal["poisson", "fixed"]

MAX_STEPS = 1_000_000
MAX_EXAMPLES = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class Budget:
    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        check_positive("epsilon", self.epsilon)
        check_delta(self.delta)


@dataclass(frozen=True, kw_only=True)
class Poisson:
    """Each step takes every example independently, with probability batch_size / examples."""

    accountant: Accountant
    adjacency: Adjacency
    sampler: Literal["poisson"] = "poisson"

    def __post_init__(self) -> None:
        _check_analysis(self.accountant, self.adjacency)
        if self.accountant == "fsrdp":
            raise InputError(
                "accountant 'fsrdp' does not cover sampler 'poisson': use sampler 'fixed', or accountant 'pld' or 'rdp'"
            )


@dataclass(frozen=True, kw_only=True)
class FixedSize:
    """Each step takes batch_size distinct examples, uniformly and afresh. Shuffled epochs are not this."""

    accountant: Accountant
    adjacency: Adjacency
    sampler: Literal["fixed"] = "fixed"

    def __post_init__(self) -> None:
        _check_analysis(self.accountant, self.adjacency)


Mechanism = Poisson | FixedSize


def choose_mechanism(*, accountant: Accountant, sampler: Sampler | None, adjacency: Adjacency) -> Mechanism:
    """With no sampler given, the accountant picks its own."""
    sampler = sampler or ("fixed" if accountant == "fsrdp" else "poisson")
    _check_choice("sampler", sampler, get_args(Sampler))
    kind = Poisson if sampler == "poisson" else FixedSize
    return kind(accountant=accountant, adjacency=adjacency)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How much one client trains in the whole run. These numbers are public."""

    examples: int
    batch_size: int
    steps: int

    def __post_init__(self) -> None:
        if not 1 <= self.examples <= MAX_EXAMPLES:
            raise InputError(f"examples is {self.examples}: it must be from 1 to {MAX_EXAMPLES:,}")
        if not 1 <= self.batch_size <= self.examples:
            raise InputError(
                f"batch_size is {self.batch_size}: it must be from 1 to the client's {self.examples} examples"
            )
        if not 1 <= self.steps <= MAX_STEPS:
            raise InputError(f"steps is {self.steps}: a client can take from 1 to {MAX_STEPS:,} steps in a run")

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.examples


@dataclass(frozen=True, kw_only=True)
class PrivacyPlan(Schedule):
    """Everything that a client's epsilon depends on. Training takes its plan from `calibrate` alone."""

    mechanism: Mechanism
    clip_norm: float
    noise_multiplier: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("clip_norm", self.clip_norm)
        check_positive("noise_multiplier", self.noise_multiplier)

    @property
    def noise_std(self) -> float:
        """The deviation of the noise on the sum of clipped gradients."""
        return self.noise_multiplier * self.clip_norm


@dataclass(frozen=True, kw_only=True)
class BaselinePlan(Schedule):
    """Training with no clipping, no noise and no guarantee. The seed fixes its batches."""

    seed: int


Plan = PrivacyPlan | BaselinePlan


def check_positive(name: str, value: float) -> None:
    if not (math.isfinite(value) and value > 0):
        raise InputError(f"{name} is {value}: it must be a finite number above 0")


def check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise InputError(f"delta is {delta}: it must lie between 0 and 1, well below 1 / examples")


def _check_analysis(accountant: Accountant, adjacency: Adjacency) -> None:
    _check_choice("accountant", accountant, get_args(Accountant))
    _check_choice("adjacency", adjacency, get_args(Adjacency))


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}: choose one of {', '.join(choices)}")
