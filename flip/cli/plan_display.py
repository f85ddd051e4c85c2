"""The planner in the terminal. Each function prints its part, and returns it for `--json`."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flip.errors import RunError
from flip.planner import advice, tables
from flip.planner.fit import Fit
from flip.planner.options import Caps, Option, candidates, saturation
from flip.planner.validation import contest

_LEGEND = (
    "Sigma is the noise multiplier. Ratio is sigma over the batch size: the noise on a step's mean gradient. "
    "Advantage bounds a membership attacker's detections less its false alarms. Each is the worst client's. "
    "Minutes are a rough figure for simulating all clients on this processor."
)
_CORRELATED = "Error is what correlated noise leaves in the weights, as a share of what independent noise would."
_NO_WINNER = (
    "Noise alone always favours a few huge steps, so this names no winner. "
    "For a recommendation, give --fit what flip plan fit measured, or give --task sst2."
)


def show_options(
    bases: Sequence[Option], caps: Caps, batch_sizes: Sequence[int], steps: Sequence[int]
) -> dict[str, Any]:
    listed: list[Option] = []
    # Variants that differ only in their learning rate have the same costs and the same noise.
    for (model, train), base in {(each.config.model, each.config.train): each for each in bases}.items():
        if options := list(candidates(base, caps, batch_sizes, steps)):
            _table(f"{model}, train {train}", list(map(tables.option_row, options)))
        else:
            _say(f"{model}, train {train}: nothing is within the caps.\n")
        listed += options
    if not listed:
        raise RunError("no run is within the caps: raise them, or use fewer rounds or a smaller model")
    _say(_LEGEND)
    result = {"options": list(map(tables.facts, listed))}
    if bases[0].config.noise != "independent":
        _say(_CORRELATED)
        return result
    series = saturation(min(listed, key=lambda each: abs(each.batch_size - bases[0].batch_size)))
    _table("\nMore compute, by larger batches", list(map(tables.option_row, series)))
    _say(tables.saturation_sentence(series))
    return result | {"saturation": list(map(tables.facts, series))}


def show_advice(fit: Fit | None, best: Sequence[advice.Prediction]) -> dict[str, Any]:
    if fit is None:
        _say(_NO_WINNER)
    elif best:
        metric = fit.setup.metric
        _table("\nThe best run for its compute, as predicted", tables.frontier_rows(best, metric))
        _say(tables.frontier_sentence(best))
        _say(f"\nRecommended: {tables.describe(best[-1], metric)}")
        _say(" ".join([*best[-1].caveats, *tables.evidence(fit)]))
    _say(f"\n{advice.TUNING_WARNING}")
    frontier = list(map(tables.predicted_facts, best))
    return {"frontier": frontier, "recommendation": frontier[-1] if best else None, "warning": advice.TUNING_WARNING}


def show_fit(fit: Fit) -> dict[str, Any]:
    rows = [
        {
            "Run": trial.name,
            "Model": f"{PurePath(trial.settings['model']).name}:{trial.settings['train']}",
            "Epsilon": f"{trial.settings['epsilon']:g}",
            "Batch": str(trial.settings["batch_size"]),
            "Loss": f"{trial.predicted.loss:.3f} {trial.measured.loss:.3f}",
            "Score": f"{trial.predicted.score:.3f} {trial.measured.score:.3f}",
        }
        for trial in fit.trials
        if trial.measured
    ]
    if rows:
        _table("Held-out runs: predicted, then measured", rows)
    checks = {"left_out": fit.left_out_errors(), "second_half": fit.second_half_errors()}
    for errors, title in zip(checks.values(), ("With a ratio left out", "From half of each curve"), strict=True):
        if errors:
            _say(f"{title}: {tables.errors_text(errors)}.")
    for sentence in tables.evidence(fit) or ["No held-out run has tested this fit: add --validate."]:
        _say(sentence)
    records = {**checks, "held_out": fit.held_out_errors(), "contest": contest(fit)}
    return {name: record and record.model_dump() for name, record in records.items()}


def _table(title: str, rows: list[dict[str, str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in rows[0]:
        table.add_column(heading, justify="left" if heading in ("Model", "Run") else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row.values()))
    _say(title)
    Console().print(table)


def _say(text: str) -> None:
    Console().print(Text(text))
