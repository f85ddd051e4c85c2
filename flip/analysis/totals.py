"""What several runs on the same data add up to."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from flip import wording
from flip.config import RunConfig
from flip.errors import InputError, RunError
from flip.mechanism import Adjacency
from flip.runs import Run, RunFolder
from flip.terms import Record


class Total(Record):
    """Plain sums, which hold even when each run's settings were chosen in the light of the last."""

    adjacency: Adjacency | None  # None for runs without privacy
    runs: int
    epsilon: float | None
    delta: float | None


def readable(folders: Iterable[RunFolder]) -> list[Run]:
    runs = []
    for folder in folders:
        with suppress(InputError, RunError):
            runs.append(folder.read())
    return runs


def data_of(config: RunConfig) -> str:
    """Runs count as sharing data by its name: a fingerprint would say too much in a shareable folder."""
    return str(config.data or config.task)


def totals(runs: Iterable[Run]) -> list[Total]:
    """One for each adjacency, as epsilons under different ones cannot be added. Copies of a run count once."""
    furthest = {run.run_id: run.summary for run in sorted(runs, key=_steps) if _steps(run)}
    groups = defaultdict(list)
    for summary in furthest.values():
        groups[summary.adjacency].append(summary)
    return [
        Total(
            adjacency=adjacency,
            runs=len(group),
            epsilon=math.fsum(each.epsilon or 0 for each in group) if adjacency else None,
            delta=math.fsum(each.delta or 0 for each in group) if adjacency else None,
        )
        for adjacency, group in groups.items()
    ]


def describe(sums: Sequence[Total]) -> list[str]:
    sentences = []
    for total in sums:
        runs = f"{total.runs} run" + ("s" if total.runs > 1 else "")
        if total.epsilon is None or total.delta is None:
            sentences.append(f"{runs} had no privacy. Whoever has seen such a run's model is bound by no epsilon.")
        else:
            sentences.append(
                f"{runs} spent epsilon {wording.rounded_up(total.epsilon)} at delta {total.delta:.4g} in all "
                f"({total.adjacency})."
            )
    if sum(total.adjacency is not None for total in sums) > 1:
        sentences.append("The two adjacencies cannot be added, and neither total covers the other's runs.")
    return sentences or ["No run has spent anything yet."]


def _steps(run: Run) -> int:
    return sum(client.steps for client in run.summary.clients)
