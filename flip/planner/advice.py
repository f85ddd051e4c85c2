"""Reads a fit: what a run would score, and which run would score best. Outside the fitted range it gives no answer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from flip.config import RunConfig
from flip.errors import InputError
from flip.planner.fit import Fit, Outcome, Surfaces, Variant, learning_settings
from flip.planner.options import Caps, Option, most_local_steps
from flip.planner.surface import MOST_EXTRAPOLATION

# The surface ignores the batch size at a given ratio, which holds only near the pilots' own.
BATCH_REACH = 4
# Gains below this are far within a prediction's error, and not worth more compute.
LEAST_GAIN = 0.001
NEAR_SCORES = 0.05
TUNING_WARNING = (
    "Choosing settings by trying them on private data spends privacy: every run adds to the total, even one that is "
    "thrown away. Planning and pilots on public data spend none."
)


class OutsideFit(InputError):
    """The fit holds no measurement that could answer the question."""


@dataclass(frozen=True)
class Prediction:
    option: Option
    outcome: Outcome
    margin: float  # of the score, either way
    caveats: tuple[str, ...]  # none if held-out runs have validated the fit for such a run

    @property
    def low(self) -> float:
        return max(-1, self.outcome.score - self.margin)

    @property
    def high(self) -> float:
        return min(1, self.outcome.score + self.margin)


def fitted_options(fit: Fit, config: RunConfig, sizes: Sequence[int], length: float | None = None) -> list[Option]:
    """The run as each variant would train it, leaving out those that contradict a setting that the user chose."""
    chosen = config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return [
        Option(config.replace(**variant.settings), tuple(sizes), variant.shape, length or variant.length)
        for variant in fit.variants
        if all(chosen.get(name, value) in (value, "auto") for name, value in variant.settings.items())
    ]


def predict(fit: Fit, config: RunConfig, sizes: Sequence[int]) -> Prediction:
    variant, _ = _variant_for(fit, config)
    return predict_option(fit, Option(config, tuple(sizes), variant.shape, variant.length))


def predict_option(fit: Fit, option: Option) -> Prediction:
    variant, surfaces = _variant_for(fit, option.config)
    pilots, ratios = fit.setup, variant.ratios
    _check_range("batch size", option.batch_size, pilots.batch_size / BATCH_REACH, pilots.batch_size * BATCH_REACH)
    _check_range("number of steps", option.steps, pilots.steps[0], pilots.steps[-1] * MOST_EXTRAPOLATION)
    _check_range("averaged noise-batch ratio", option.averaged_ratio, ratios[0], ratios[-1])
    outcome = surfaces(steps=option.steps, ratio=option.averaged_ratio)
    return Prediction(option, outcome, margin(fit, variant, outcome.score), tuple(_caveats(fit, option)))


def margin(fit: Fit, variant: Variant, score: float) -> float:
    """The worst error of the variant's tested predictions near this score, and at least the sampling error.

    A model that is just leaving its plateau is far harder to predict than one that has settled.
    """
    tests = fit.tests_of(variant)
    near = [(predicted, measured) for predicted, measured in tests if abs(predicted.score - score) <= NEAR_SCORES]
    errors = (abs(predicted.score - measured.score) for predicted, measured in near or tests)
    return max(0.5 / math.sqrt(fit.setup.evaluated), *errors)


def frontier(
    fit: Fit,
    bases: Sequence[Option],
    caps: Caps,
    batch_sizes: Sequence[int] = (),
    steps: Sequence[int] = (),
    on_try: Callable[[], object] = lambda: None,
) -> list[Prediction]:
    """By rising compute, each run that would score more than all cheaper ones. The last is the recommendation."""
    refusal = "no run in the fitted range of batch sizes and steps is within the caps and the clients' sizes"
    searched: list[tuple[Option, float]] = []
    for base in bases:
        try:
            searched += _schedules(fit, base, caps, batch_sizes, steps)
        except OutsideFit as error:
            refusal = str(error)
    best: list[Prediction] = []
    for option, at_best in sorted(searched, key=lambda each: each[0].cost.flops):
        to_beat = best[-1].outcome.score + LEAST_GAIN if best else -math.inf
        if at_best <= to_beat:
            continue
        on_try()
        try:
            prediction = predict_option(fit, option)
        except InputError as error:
            refusal = str(error)
            continue
        if prediction.outcome.score > to_beat and caps.allow(option):
            best.append(prediction)
    if not best:
        raise OutsideFit(refusal)
    return best


def _schedules(
    fit: Fit, base: Option, caps: Caps, batch_sizes: Sequence[int], steps: Sequence[int]
) -> Iterator[tuple[Option, float]]:
    """Those given, or a spread over the fit. Each has its score under the least fitted noise, as a quick bound."""
    variant, surfaces = _variant_for(fit, base.config)
    pilots, rounds = fit.setup, base.config.rounds
    spread = (math.ceil(pilots.batch_size * BATCH_REACH ** (half / 2)) for half in range(-2, 3))
    longest = int(pilots.steps[-1] * MOST_EXTRAPOLATION) // rounds
    for batch_size in batch_sizes or sorted({min(each, *base.sizes) for each in spread}):
        most = most_local_steps(base, batch_size, caps)
        lengths = {each // rounds for each in steps} or {min(most, longest >> halvings) for halvings in range(5)}
        for local_steps in sorted(lengths):
            if pilots.steps[0] / rounds <= local_steps <= longest:
                at_best = surfaces(steps=local_steps * rounds, ratio=variant.ratios[0]).score
                yield base.with_schedule(batch_size, local_steps), at_best


def _variant_for(fit: Fit, config: RunConfig) -> tuple[Variant, Surfaces]:
    _check_kind(config)
    nearest: dict[str, object] | None = None
    for variant, surfaces in zip(fit.variants, fit.surfaces, strict=True):
        if variant.settings["model"] == config.model:
            asked = learning_settings(config, width=variant.shape.width)
            differing = {name: value for name, value in variant.settings.items() if asked.get(name) != value}
            if not differing:
                return variant, surfaces
            nearest = differing if nearest is None or len(differing) < len(nearest) else nearest
    if nearest is None:
        models = dict.fromkeys(variant.settings["model"] for variant in fit.variants)
        raise OutsideFit(f"the fit has no pilots of {config.model}, only of {' and '.join(models)}")
    measured = ", ".join(f"{name} {value}" for name, value in nearest.items())
    raise OutsideFit(f"the fit's pilots of {config.model} had other settings: {measured}")


def _check_kind(config: RunConfig) -> None:
    if config.no_privacy:
        raise OutsideFit("the fit is of private training")
    if config.noise != "independent":
        raise OutsideFit(f"the pilots had independent noise, which says nothing about noise {config.noise!r}")
    if config.fraction < 1 or config.partition == "dirichlet":
        raise OutsideFit("the pilots had every client in every round, and no skewed labels")


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise OutsideFit(f"the {name} is {value:.4g}, outside the fitted range of {low:.4g} to {high:.4g}")


def _caveats(fit: Fit, option: Option) -> Iterator[str]:
    pilots, config = fit.setup, option.config
    if config.data or config.task != pilots.task:
        yield f"The pilots ran on {pilots.title}. How well they carry over to other data is untested."
    if option.steps > pilots.steps[-1]:
        yield f"This is extrapolated from pilots of {pilots.steps[-1]:.0f} steps."
    if len(option.sizes) != pilots.clients or max(option.sizes) > 1.1 * min(option.sizes):
        yield f"The pilots had {pilots.clients} clients of equal size, and these differ."
    if option.epochs > 2 * (epochs := pilots.steps[-1] * pilots.batch_size * pilots.clients / pilots.examples):
        yield f"It makes {option.epochs:.0f} passes over the data and the pilots made {epochs:.0f}, so it may overfit."
    rounds = [pilots.rounds, *(RunConfig(**trial.settings).rounds for trial in fit.trials if trial.measured)]
    if not min(rounds) <= config.rounds <= max(rounds):
        yield f"No run with as {'few' if config.rounds < min(rounds) else 'many'} rounds was measured."
    tested = [trial.settings["batch_size"] for trial in fit.trials if trial.measured]
    if not tested:
        yield "No held-out run has tested this fit."
    elif not min(tested) <= option.batch_size <= max(tested):
        yield f"Held-out runs tested batch sizes from {min(tested)} to {max(tested)} only."
