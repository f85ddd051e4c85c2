"""What several runs on the same data add up to."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from flip import formatting
from flip.config import FILE_JOINER
from flip.errors import InputError, RunError
from flip.mechanism import Adjacency
from flip.protocol.training_request import Record
from flip.runs.folder import Run, RunFolder
from flip.runs.index import notes


class Total(Record):
    """Plain sums, which hold even when each run's settings were chosen in the light of the last."""

    adjacency: Adjacency
    runs: int
    epsilon: float
    planned_epsilon: float  # with each unfinished run at its whole budget
    delta: float


class Spending(Record):
    totals: tuple[Total, ...]  # one for each adjacency, as epsilons under different ones cannot be added
    runs_without_privacy: int
    unread_runs: int  # damaged, moved or deleted, and perhaps on this data

    def sentences(self) -> list[str]:
        """None if nothing is spent."""
        sentences = []
        for total in self.totals:
            spent = f"epsilon {formatting.rounded_up(total.epsilon)} at delta {formatting.small_up(total.delta)}"
            sentences.append(f"{_runs(total.runs)} spent {spent} in all ({total.adjacency}).")
            if total.planned_epsilon > total.epsilon:
                planned = formatting.rounded_up(total.planned_epsilon)
                sentences.append(f"With unfinished runs counted at their whole budgets, that is epsilon {planned}.")
        if len(self.totals) > 1:
            sentences.append("Different adjacencies cannot be added, and no total covers another's runs.")
        if count := self.runs_without_privacy:
            sentences.append(f"{_runs(count)} had no privacy: whoever has seen such a model is bound by no epsilon.")
        if count := self.unread_runs:
            sentences.append(f"{_runs(count)} could not be found or read, so the true total may be higher.")
        return sentences


@dataclass(frozen=True)
class Survey:
    runs: list[Run]
    unreadable: list[RunFolder]

    @classmethod
    def of(cls, folders: Iterable[RunFolder]) -> "Survey":
        survey = cls([], [])
        for folder in folders:
            with suppress(InputError, RunError):
                survey.runs.append(folder.read())
                continue
            survey.unreadable.append(folder)
        return survey

    def spending_on(self, data_name: str, *others: Run) -> Spending:
        """Copies of one run count once, by the one that got furthest."""
        runs = {run.run_id: run for run in sorted([*self.runs, *others], key=_steps)}
        groups = defaultdict(list)
        for run in runs.values():
            if _overlap(run.config.data_name, data_name) and _steps(run):
                groups[run.summary.adjacency].append(run)
        noted = notes()
        lost = [run_id for run_id, note in noted.items() if _overlap(note.data, data_name) and run_id not in runs]
        strangers = {folder.path for folder in self.unreadable} - {note.path for note in noted.values()}
        return Spending(
            totals=tuple(_total(adjacency, group) for adjacency, group in groups.items() if adjacency),
            runs_without_privacy=len(groups.get(None, [])),
            unread_runs=len(lost) + len(strangers),
        )


def _overlap(data_name: str, other: str) -> bool:
    """Runs on several files each count together if they share any."""
    return not set(data_name.split(FILE_JOINER)).isdisjoint(other.split(FILE_JOINER))


def _total(adjacency: Adjacency, runs: list[Run]) -> Total:
    return Total(
        adjacency=adjacency,
        runs=len(runs),
        epsilon=math.fsum(run.summary.epsilon or 0 for run in runs),
        planned_epsilon=math.fsum(map(_planned_epsilon, runs)),
        delta=math.fsum(run.config.delta for run in runs),
    )


def _planned_epsilon(run: Run) -> float:
    if run.summary.status == "completed":
        return run.summary.epsilon or 0
    return max(run.config.budget(client.client).epsilon for client in run.summary.clients)


def _steps(run: Run) -> int:
    return sum(client.steps for client in run.summary.clients)


def _runs(count: int) -> str:
    return f"{count} run" + "s" * (count != 1)
