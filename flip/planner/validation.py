"""Holds a fit against real runs that it has not seen. Every prediction is on disk before the first run starts."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Literal

import torch

from flip.accounting import epsilon_spent
from flip.config import DEFAULT_BATCH_SIZE, RunConfig
from flip.config.record import Record
from flip.data.loading import load_task
from flip.data.partitions import shard_sizes
from flip.mechanism import PrivacyPlan, Schedule
from flip.planner import advice
from flip.planner.fit import FIT_FILE, Fit, Outcome, Trial, Variant, learning_settings
from flip.planner.options import Caps
from flip.planner.pilots import Bench
from flip.runs.folder import RunFolder
from flip.storage import replace_text

DEFAULT, RECOMMENDED = "default", "recommended"
STRICT_EPSILON = 1.0
_OF_THIS_MACHINE = {"task", "glue_dir", "data", "eval_data", "device", "token_budget", "out"}

logger = logging.getLogger(__name__)


class Contest(Record):
    """The recommendation against flip's default schedule, at no more compute. Scores are means over the seeds."""

    baseline: str  # the model and training mode that took flip's defaults
    epsilon: float
    default: float
    recommended: float
    predicted_gain: float
    spread: float  # the widest range among the seeds of one setting
    regret: float  # how far the recommendation fell short of the best run of that budget and compute
    verdict: Literal["gain", "tie", "loss"]  # a gain must have been predicted, and be beyond the fit's error


def save(fit: Fit, folder: Path) -> None:
    replace_text(folder / FIT_FILE, fit.model_dump_json() + "\n")


def freeze(fit: Fit, config: RunConfig, compared_examples: int | None = None) -> Fit:
    """Adds the runs to be made, with their predictions. `config` has the data and the budget."""
    smaller = config.replace(max_examples=compared_examples) if compared_examples else config
    trials = []
    for name, chosen in (*_contestants(fit, smaller), *_probes(fit, config)):
        try:
            prediction = advice.predict(fit, chosen, sizes_of(fit, chosen))
        except advice.OutsideFit as reason:
            logger.warning("No held-out run %r: %s", name, reason)
            continue
        settings = chosen.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=_OF_THIS_MACHINE)
        trials.append(
            Trial(name=name, settings=settings, flops=prediction.option.cost.flops, predicted=prediction.outcome)
        )
    return fit.model_copy(update={"trials": tuple(trials)})


def sizes_of(fit: Fit, config: RunConfig) -> list[int]:
    return shard_sizes(min(config.max_examples or fit.setup.examples, fit.setup.examples), "iid", fit.setup.clients)


def _contestants(fit: Fit, config: RunConfig) -> Iterator[tuple[str, RunConfig]]:
    """With as many new seeds as the pilots had. The default is the first variant with flip's own settings."""
    sizes, seeds = sizes_of(fit, config), {pilot.seed for pilot in fit.variants[0].pilots}
    try:
        usual = next(filter(_has_usual_settings, fit.variants), None)
        if usual is None:
            raise advice.OutsideFit("no pilot has flip's default settings")
        default = config.replace(**usual.settings, batch_size=min(DEFAULT_BATCH_SIZE, *sizes), local_epochs=1)
        caps = Caps(flops=advice.predict(fit, default, sizes).option.cost.flops)
        best = advice.frontier(fit, advice.fitted_options(fit, config, sizes), caps)[-1]
    except advice.OutsideFit as reason:
        logger.warning("The recommendation is not compared with the default: %s", reason)
        return
    for seed in range(len(seeds), 2 * len(seeds)):
        yield DEFAULT, default.replace(seed=seed)
        yield RECOMMENDED, best.option.config.replace(seed=seed)


def _probes(fit: Fit, config: RunConfig) -> Iterator[tuple[str, RunConfig]]:
    """Short runs on the pilots' shards, so that only the budget or the batch size differs. Noise and draws are new."""
    pilots, sizes = fit.setup, sizes_of(fit, config)
    smaller, larger = math.ceil(pilots.batch_size / advice.BATCH_REACH), pilots.batch_size * advice.BATCH_REACH
    local_steps = math.ceil(max(pilots.steps[0], pilots.steps[-1] / 5) / config.rounds)
    for variant in fit.variants:
        base = config.replace(**variant.settings, batch_size=pilots.batch_size, local_steps=local_steps)
        yield "strict budget", base.replace(epsilon=STRICT_EPSILON)
        for name, batch_size in (("smaller batch", smaller), ("larger batch", min(larger, *sizes))):
            yield name, _at_a_middle_ratio(base.replace(batch_size=batch_size), variant, sizes)


def _has_usual_settings(variant: Variant) -> bool:
    plain = RunConfig(**{name: variant.settings[name] for name in ("model", "train", "max_length")})
    return variant.settings == learning_settings(plain, width=variant.shape.width)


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
        and trial.settings.get("max_examples") == default.settings.get("max_examples")
        and trial.flops <= default.flops
        and trial.settings["epsilon"] <= default.settings["epsilon"]
    ]
    spread = max(max(each) - min(each) for each in scores.values())
    predicted_gain = recommended.predicted.score - default.predicted.score
    error = max(errors.mean_score, spread)
    gain = means[RECOMMENDED] - means[DEFAULT]
    return Contest(
        baseline="{model}, train {train}".format(**default.settings),
        epsilon=default.settings["epsilon"],
        default=means[DEFAULT],
        recommended=means[RECOMMENDED],
        predicted_gain=predicted_gain,
        spread=spread,
        regret=max([*rivals, *means.values()]) - means[RECOMMENDED],
        verdict="loss" if gain < -spread else "gain" if min(gain, predicted_gain) > error else "tie",
    )
