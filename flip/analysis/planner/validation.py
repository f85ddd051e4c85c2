"""Holds a fit against real runs that it has not seen. Every prediction is on disk before the first run starts."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import torch

from flip.accounting import epsilon_spent
from flip.analysis.planner import advice
from flip.analysis.planner.fit import FIT_FILE, Fit, Outcome, Trial, Variant
from flip.analysis.planner.options import Caps
from flip.analysis.planner.pilots import Bench
from flip.config import DEFAULT_BATCH_SIZE, RunConfig
from flip.mechanism import PrivacyPlan, Schedule
from flip.runs import RunFolder
from flip.storage import replace_text
from flip.tasks.loading import load_task
from flip.tasks.partitions import shard_sizes
from flip.terms import Record

DEFAULT, RECOMMENDED = "default", "recommended"
STRICT_EPSILON = 1.0
_REPEATS = 2  # of the default and of the recommendation
_OF_THIS_MACHINE = {"task", "glue_dir", "data", "eval_data", "device", "token_budget", "out"}

logger = logging.getLogger(__name__)


class Contest(Record):
    """The recommendation against flip's default schedule, at no more compute. Scores are means over the repeats."""

    default: float
    recommended: float
    predicted_gain: float
    spread: float  # the widest range among the repeats of one setting
    regret: float  # how far the recommendation fell short of the best run of that budget and compute
    is_tie: bool  # the predicted or the measured gain is within the error


def save(fit: Fit, folder: Path) -> None:
    replace_text(folder / FIT_FILE, fit.model_dump_json() + "\n")


def freeze(fit: Fit, config: RunConfig) -> Fit:
    """Adds the runs to be made, with their predictions. `config` has the budget, and a seed that no pilot had."""
    sizes, trials = shard_sizes(fit.setup.examples, "iid", fit.setup.clients), []
    for name, chosen in _settings_to_try(fit, config, sizes):
        try:
            prediction = advice.predict(fit, chosen, sizes)
        except advice.OutsideFit as reason:
            logger.warning("No held-out run %r: %s", name, reason)
            continue
        settings = chosen.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=_OF_THIS_MACHINE)
        trials.append(
            Trial(name=name, settings=settings, flops=prediction.option.cost.flops, predicted=prediction.outcome)
        )
    return fit.model_copy(update={"trials": tuple(trials)})


def _settings_to_try(fit: Fit, config: RunConfig, sizes: list[int]) -> Iterator[tuple[str, RunConfig]]:
    default = config.replace(**fit.variants[0].settings, batch_size=min(DEFAULT_BATCH_SIZE, *sizes), local_epochs=1)
    contestants = {DEFAULT: default}
    try:
        caps = Caps(flops=advice.predict(fit, default, sizes).option.cost.flops)
        contestants[RECOMMENDED] = advice.frontier(fit, advice.fitted_options(fit, config, sizes), caps)[
            -1
        ].option.config
    except advice.OutsideFit as reason:
        logger.warning("No held-out run %r: %s", RECOMMENDED, reason)
    for repeat in range(_REPEATS):
        yield from ((name, each.replace(seed=config.seed + repeat)) for name, each in contestants.items())

    pilots = fit.setup
    a_round = math.ceil(pilots.steps[-1] / 2 / config.rounds)
    for variant in fit.variants:
        base = config.replace(**variant.settings, batch_size=pilots.batch_size, local_steps=a_round)
        yield "strict budget", base.replace(epsilon=STRICT_EPSILON)
        smaller, larger = math.ceil(pilots.batch_size / advice.BATCH_REACH), pilots.batch_size * advice.BATCH_REACH
        for name, batch_size in (("smaller batch", smaller), ("larger batch", min(larger, *sizes))):
            resized = base.replace(batch_size=batch_size, local_steps=math.ceil(a_round / 2))
            yield name, _at_a_middle_ratio(resized, variant, sizes)


def _at_a_middle_ratio(config: RunConfig, variant: Variant, sizes: list[int]) -> RunConfig:
    """With the epsilon that gives a ratio between two of the pilots', the same for every batch size."""
    above = min(len(variant.ratios) // 2 + 1, len(variant.ratios) - 1)
    ratio = math.sqrt(variant.ratios[above - 1] * variant.ratios[above])
    batch_size, steps = config.batch_size or 1, config.rounds * (config.local_steps or 1)
    plan = PrivacyPlan.of(
        Schedule(examples=min(sizes), batch_size=batch_size, steps=steps),
        config.mechanism(),
        clip_norm=config.clip_norm,
        noise_multiplier=ratio * batch_size * math.sqrt(len(sizes)),
    )
    return config.replace(epsilon=float(f"{epsilon_spent(plan, steps=steps, delta=config.delta):.3g}"))


def measure(
    fit: Fit, config: RunConfig, folder: Path, *, device: torch.device, finish: Callable[[RunConfig], None]
) -> Fit:
    """Makes the runs that have no result yet. `finish` takes a run to its end, from wherever its folder stands."""
    here = config.model_dump(include=_OF_THIS_MACHINE, exclude_unset=True)
    for number, trial in enumerate(fit.trials):
        if trial.measured:
            continue
        identity = hashlib.sha256((fit.setup.fingerprint + trial.model_dump_json()).encode()).hexdigest()[:12]
        run = RunFolder(folder / "runs" / f"{trial.name.replace(' ', '-')}-{identity}")
        chosen = RunConfig(**here | trial.settings | {"out": run.path})
        finish(chosen)
        with run.locked():
            measured = Bench(chosen, load_task(chosen), device).evaluate(run.rewind()[1] or {})
        logger.info("Held out, %s: loss %.4f, predicted %.4f", trial.name, measured.loss, trial.predicted.loss)
        trials = (*fit.trials[:number], trial.model_copy(update={"measured": measured}), *fit.trials[number + 1 :])
        save(fit := fit.model_copy(update={"trials": trials}), folder)
    return fit


def contest(fit: Fit) -> Contest | None:
    done: list[tuple[Trial, Outcome]] = [(trial, trial.measured) for trial in fit.trials if trial.measured]
    scores = {name: [got.score for trial, got in done if trial.name == name] for name in (DEFAULT, RECOMMENDED)}
    if not (errors := fit.held_out_errors()) or not all(scores.values()):
        return None
    default, recommended = (next(trial for trial, _ in done if trial.name == name) for name in scores)
    means = {name: fmean(each) for name, each in scores.items()}
    rivals = [
        got.score
        for trial, got in done
        if trial.name not in scores
        and trial.flops <= default.flops
        and trial.settings["epsilon"] <= default.settings["epsilon"]
    ]
    spread = max(max(each) - min(each) for each in scores.values())
    predicted_gain = recommended.predicted.score - default.predicted.score
    return Contest(
        **means,
        predicted_gain=predicted_gain,
        spread=spread,
        regret=max([*rivals, *means.values()]) - means[RECOMMENDED],
        is_tie=predicted_gain <= errors.mean_score or abs(means[RECOMMENDED] - means[DEFAULT]) <= spread,
    )
