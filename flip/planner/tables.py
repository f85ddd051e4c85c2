"""The planner's answers as plain data and as words, for the terminal and the panel alike."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from flip import formatting
from flip.planner.advice import Prediction
from flip.planner.fit import Errors, Fit
from flip.planner.options import LITTLE_GAIN, Option, is_saturated
from flip.planner.validation import contest

NEARLY_AS_GOOD = 0.005  # of the score


def facts(option: Option) -> dict[str, Any]:
    return {
        "model": option.config.model,
        "train": option.config.train,
        "batch_size": option.batch_size,
        "steps": round(option.steps),
        "epochs": option.epochs,
        "noise_multiplier": option.noise_multiplier,
        "noise_batch_ratio": option.ratio,
        "averaged_ratio": option.averaged_ratio,
        "bands": option.settled.bands,
        "relative_error": option.relative_error,
        "flops": option.cost.flops,
        "seconds": option.cost.seconds,
        "peak_bytes": option.settled_cost.peak_bytes,
        "advantage": option.advantage,
    }


def predicted_facts(prediction: Prediction) -> dict[str, Any]:
    return facts(prediction.option) | {
        **prediction.outcome.model_dump(),
        "score_range": [prediction.low, prediction.high],
        "caveats": prediction.caveats,
        "settings": prediction.option.config.model_dump(mode="json", exclude_unset=True, exclude_none=True),
    }


def option_row(option: Option) -> dict[str, str]:
    correlated = option.relative_error
    return {
        "Batch": f"{option.batch_size:,}",
        "Steps": f"{option.steps:,.0f}",
        "Epochs": f"{option.epochs:.1f}",
        "Sigma": f"{option.noise_multiplier:.4g}",
        "Ratio": _short(option.ratio, 2),
        **({} if correlated is None else {"Bands": str(option.settled.bands), "Error": f"{correlated:.2f}"}),
        "Advantage": formatting.percent_up(option.advantage),
        "FLOPs": _short(option.cost.flops, 1),
        "Minutes": f"{option.cost.seconds / 60:,.1f}",
        "GB": f"{option.settled_cost.peak_bytes / 1e9:.1f}",
    }


def frontier_rows(best: Sequence[Prediction], metric: str) -> list[dict[str, str]]:
    """Leaves out a run if a better one costs nearly the same."""
    kept = [each for each, better in pairwise(best) if better.option.cost.flops > 1.1 * each.option.cost.flops]
    return [_frontier_row(each, metric) for each in (*kept, best[-1])]


def _frontier_row(prediction: Prediction, metric: str) -> dict[str, str]:
    option = prediction.option
    return {
        "Model": PurePath(str(option.config.model)).name,
        "Train": option.config.train,
        "Batch": f"{option.batch_size:,}",
        "Steps": f"{option.steps:,.0f}",
        "FLOPs": _short(option.cost.flops, 1),
        "Minutes": f"{option.cost.seconds / 60:,.1f}",
        metric_name(metric).capitalize(): f"{prediction.outcome.score:.1%}",
    }


def metric_name(metric: str) -> str:
    return metric.replace("_", " ")


def score_range(prediction: Prediction) -> str:
    return f"{100 * prediction.low:.0f} to {100 * prediction.high:.0f}%"


def describe(prediction: Prediction, metric: str) -> str:
    option, config = prediction.option, prediction.option.config
    return (
        f"{config.model}, train {config.train}, batches of {option.batch_size:,}, {config.rounds} rounds of "
        f"{config.local_steps} steps. Predicted {metric_name(metric)}: {score_range(prediction)}, in about "
        f"{formatting.duration(option.cost.seconds)}."
    )


def saturation_sentence(series: Sequence[Option]) -> str:
    """The noise's own limit, which holds for any model."""
    steps, last = f"At {series[0].steps:,.0f} steps", series[-1]
    if is_saturated(series):
        return (
            f"{steps}, more compute stops helping at a batch of {series[-2].batch_size:,}: doubling that lowers the "
            f"noise by under {LITTLE_GAIN:.0%}."
        )
    return (
        f"{steps}, a larger batch lowers the noise all the way to {last.batch_size:,}, near the smallest client's size."
    )


def frontier_sentence(best: Sequence[Prediction]) -> str:
    enough = next(each for each in best if each.outcome.score >= best[-1].outcome.score - NEARLY_AS_GOOD)
    return (
        f"Within the fit and the caps, no run beyond {_short(enough.option.cost.flops, 1)} FLOPs gains more than "
        f"{100 * NEARLY_AS_GOOD:g} points over the best one up to there."
    )


def evidence(fit: Fit) -> list[str]:
    """How far the fit can be trusted."""
    sentences = []
    if errors := fit.held_out_errors():
        sentences.append(f"On {errors.count} held-out runs: {errors_text(errors)}.")
    if result := contest(fit):
        sentences.append(
            f"At epsilon {result.epsilon:g} and no more compute, the recommendation scored {result.recommended:.1%} "
            f"against {result.default:.1%} for flip's defaults on {result.baseline}: a {result.verdict}."
        )
    return sentences


def errors_text(errors: Errors) -> str:
    return (
        f"the loss was off by {errors.mean_loss:.1%} on average and {errors.worst_loss:.1%} at worst, "
        f"the score by {100 * errors.mean_score:.1f} and {100 * errors.worst_score:.1f} points"
    )


def _short(value: float, decimals: int) -> str:
    mantissa, exponent = f"{value:.{decimals}e}".split("e")
    return f"{mantissa}e{int(exponent)}"
