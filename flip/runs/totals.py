"""What several runs on the same data add up to."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from flip import formatting
from flip.config import FILE_JOINER
from flip.config.record import Record
from flip.errors import InputError, RunError
from flip.mechanism import Adjacency, Unit
from flip.runs.folder import Run, RunFolder
from flip.runs.index import Spent, notes


class Total(Record):
    """Plain sums, which hold even when each run's settings were chosen in the light of the last."""

    adjacency: Adjacency
    unit: Unit = "row"
    person_column: str | None = None
    runs: int
    epsilon: float
    planned_epsilon: float  # with each unfinished run at its whole budget
    delta: float
    epsilon_alone: float | None = None  # if any run shared its noise, the total should its clients have colluded
    planned_epsilon_alone: float | None = None


class Spending(Record):
    totals: tuple[Total, ...]  # one for each adjacency and unit, as epsilons under different ones cannot be added
    runs_without_privacy: int
    runs_with_exposed_rows: int = 0  # private runs that used some of this data with no noise, as public rows
    runs_with_shared_texts: int = 0  # their public files had some of these texts too
    unread_runs: int  # damaged, moved or deleted, and perhaps on this data
    run_ids: tuple[str, ...] = ()  # of the runs that are counted

    @property
    def person_columns(self) -> set[str]:
        """Two columns may group the rows differently, so each is a unit of its own."""
        return {total.person_column for total in self.totals if total.person_column}

    def sentences(self) -> list[str]:
        """None if nothing is spent."""
        sentences = []
        for total in self.totals:
            spent = f"epsilon {formatting.rounded_up(total.epsilon)} at delta {formatting.small_up(total.delta)}"
            unit = total.unit + (
                f" of column {total.person_column}" if len(self.person_columns) > 1 and total.person_column else ""
            )
            sentences.append(f"{_runs(total.runs)} spent {spent} in all ({total.adjacency}, for each {unit}).")
            if total.planned_epsilon > total.epsilon:
                planned = formatting.rounded_up(total.planned_epsilon)
                sentences.append(f"With unfinished runs counted at their whole budgets, that is epsilon {planned}.")
            if (alone := total.epsilon_alone) is not None:
                whole = total.planned_epsilon_alone or 0
                sentences.append(
                    f"Some noise was shared. If too many clients colluded, epsilon is {formatting.rounded_up(alone)}"
                    + (f", or {formatting.rounded_up(whole)} with whole budgets." if whole > alone else ".")
                )
        if len(self.totals) > 1:
            sentences.append("Different adjacencies or units cannot be added, and no total covers another's runs.")
        if count := self.runs_without_privacy:
            sentences.append(f"{_runs(count)} had no privacy: whoever has seen such a model is bound by no epsilon.")
        if count := self.runs_with_exposed_rows:
            sentences.append(f"{_runs(count)} scored on some of these rows with no noise: no epsilon holds for those.")
        if count := self.runs_with_shared_texts:
            sentences.append(f"{_runs(count)} took some of these texts for public: no epsilon protects those.")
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

    def spending_on(self, data_name: str, *others: Run, marks: Iterable[str] = ()) -> Spending:
        """Over the runs on files of this name, or with these keyed hashes or those of the `others`."""
        noted = notes()
        marks = {*marks, *(mark for run in others if run.run_id in noted for mark in noted[run.run_id].marks)}
        related = {
            run_id: note for run_id, note in noted.items() if _overlap(note.data, data_name) or marks & {*note.marks}
        }
        records = {run_id: [note.spent] for run_id, note in related.items() if note.spent}
        for run in [*self.runs, *others]:
            if run in others or run.run_id in related or _overlap(run.config.data_name, data_name):
                records.setdefault(run.run_id, []).append(Spent.of(run.config, run.summary))
        groups = defaultdict(list)
        for spent in (max(copies, key=Spent.progress) for copies in records.values()):
            groups[spent.adjacency, spent.unit, spent.person_column].append(spent)
        public = {run.run_id: run.config.public_data_name for run in [*self.runs, *others]}
        public |= {run_id: note.public_data for run_id, note in noted.items() if note.public_data}
        exposing = {run_id for run_id, name in public.items() if _overlap(name, data_name)}
        exposing |= {run_id for run_id, note in noted.items() if marks & {*note.public_marks}}
        exposing |= {run_id for run_id, copies in records.items() if copies[0].exposed_rows}
        readable = {run.run_id for run in [*self.runs, *others]}
        lost = [
            run_id
            for run_id, note in related.items()
            if run_id not in readable and not (note.spent and note.spent.finished)
        ]
        strangers = {folder.path for folder in self.unreadable} - {note.path for note in noted.values()}
        return Spending(
            totals=tuple(_total(adjacency, group) for (adjacency, *_), group in groups.items() if adjacency),
            runs_without_privacy=sum(len(group) for (adjacency, *_), group in groups.items() if not adjacency),
            runs_with_exposed_rows=len(exposing),
            runs_with_shared_texts=sum(any(each.shared_texts for each in copies) for copies in records.values()),
            unread_runs=len(lost) + len(strangers),
            run_ids=tuple(sorted(records)),
        )


def _overlap(data_name: str, other: str) -> bool:
    """Runs on several files each count together if they share any."""
    return bool(data_name) and not set(data_name.split(FILE_JOINER)).isdisjoint(other.split(FILE_JOINER))


def _total(adjacency: Adjacency, runs: list[Spent]) -> Total:
    is_shared = any(run.epsilon_alone is not None for run in runs)
    alone = math.fsum(run.epsilon_alone or run.epsilon for run in runs)
    planned_alone = math.fsum(run.planned_epsilon_alone or run.planned_epsilon for run in runs)
    return Total(
        adjacency=adjacency,
        unit=runs[0].unit,
        person_column=runs[0].person_column,
        runs=len(runs),
        epsilon=math.fsum(run.epsilon for run in runs),
        planned_epsilon=math.fsum(run.planned_epsilon for run in runs),
        delta=math.fsum(run.delta for run in runs),
        epsilon_alone=alone if is_shared else None,
        planned_epsilon_alone=planned_alone if is_shared else None,
    )


def _runs(count: int) -> str:
    return formatting.counted(count, "run")
