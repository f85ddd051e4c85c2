"""Makes a task of a user's files, or of tables given from Python."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from flip.data.files.labels import sorted_names
from flip.data.files.reading import Reading, read_file
from flip.data.files.table import Layout, Source, source_name
from flip.data.task import Split, Task
from flip.errors import InputError, MissingColumn
from flip.objectives import Objective, objective_named

ONE_ROW = "The guarantee is for one row: repeated rows, or several rows from one person, weaken it"
SHARED_TEXTS = "are in the training data too, and so those are not protected"

logger = logging.getLogger(__name__)


def load_files(
    sources: Sequence[Source], eval_data: "Source | None", layout: Layout, *, may_expose: bool = False
) -> Task:
    """Several sources are a client each. The title and warnings are stored, so they draw only on public names.

    Only with `may_expose` can `eval_data` hold all the rows of a source.
    """
    names, readings = list(map(source_name, sources)), [read_aloud(source, layout) for source in sources]
    title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    objective = objective_for(layout, _label_names(names, readings, layout))
    train = _training_rows(readings, objective)
    warnings = [] if layout.person_column else [ONE_ROW]
    if objective.label_names and not layout.labels:
        warnings.append(label_names_warning(title))
    evaluation = {}
    if eval_data is not None:
        evaluation[""] = _read_evaluation(eval_data, layout, objective, readings)
        warnings.append(public_rows_warning(name := source_name(eval_data)))
        public = set(evaluation[""].rows())
        if not may_expose and any(public.issuperset(zip(*each.texts, strict=True)) for each in readings):
            raise InputError(
                f"eval_data {name} holds the rows of a training file, and would make them public: leave --eval-data "
                "out, and the clients score held-out rows with noise"
            )
        if shared := len(public & set(train.rows())):
            logger.warning("%s: %d of its texts are in the training data too", name, shared)
            warnings.append(f"Some texts of {name} {SHARED_TEXTS}")
    return Task(
        title=title,
        objective=objective,
        train=train,
        evaluation=evaluation,
        warnings=tuple(warnings),
        notices=tuple(
            f"{name}: {notice}" for name, each in zip(names, readings, strict=True) for notice in each.notices
        ),
        digests=tuple(digest_of_texts(reading.texts) for reading in readings),
        public_digests=tuple(digest_of_texts(split.columns) for split in evaluation.values()),
    )


def label_names_warning(title: str) -> str:
    return (
        f"The label names were read from {title} and are treated as public, even one that a single row has. "
        "Declaring the labels beforehand avoids that"
    )


def public_rows_warning(name: str) -> str:
    return f"The rows of {name} are not protected: metrics and the model draw on them with no noise"


def shares_texts(warnings: Iterable[str]) -> bool:
    return any(SHARED_TEXTS in warning for warning in warnings)


def read_aloud(source: Source, layout: Layout) -> Reading:
    """Its notices go to the owner's terminal."""
    reading = read_file(source, layout)
    if not layout.labelled and len(reading.texts) > 1:
        raise InputError(
            f"{source_name(source)} has pairs, and a language model learns single texts: give --text-column"
        )
    for notice in reading.notices:
        logger.warning("%s: %s", source_name(source), notice)
    return reading


def objective_for(layout: Layout, label_names: tuple[str, ...]) -> Objective:
    return objective_named(layout.objective, label_names, layout.score_range)


def split_of(reading: Reading, objective: Objective) -> Split:
    """With the reading's classes numbered as in the objective."""
    own = objective_named(objective.name, reading.label_names, objective.score_range)
    numbers = {name.casefold(): number for number, name in enumerate(objective.label_names)}
    positions = [numbers[name.casefold()] for name in reading.label_names]
    labels = own.renumbered(own.encode(reading.labels), positions, len(numbers))
    return Split(reading.texts, labels, persons=np.array(reading.persons) if reading.persons else None)


def _label_names(names: list[str], readings: list[Reading], layout: Layout) -> tuple[str, ...]:
    """One client's file may lack some classes, but two files that share none were labelled in different words."""
    each = [reading.label_names for reading in readings]
    classes = each[0] if layout.labels or len(each) == 1 else sorted_names([name for own in each for name in own])
    if layout.objective in ("classes", "multi-label") and len(classes) < 2:
        raise InputError(f"{names[0]} has only one class: check --label-column, or list every class with --labels")
    keys = [frozenset(map(str.casefold, own)) for own in each]
    for (own, one), (theirs, other) in combinations(zip(keys, names, strict=True), 2):
        if min(len(own), len(theirs)) > 1 and own.isdisjoint(theirs):
            raise InputError(
                f"{other} shares no label with {one}: spell the classes alike, or list them all with --labels"
            )
    if len(set(keys)) > 1:
        listed = "; ".join(f"{name} has {', '.join(own)}" for name, own in zip(names, each, strict=True))
        logger.warning("The files' labels differ, and make %d classes in all: %s", len(classes), listed)
    return classes


def _training_rows(readings: list[Reading], objective: Objective) -> Split:
    """All rows. Where the files or a column say who holds each, one client's rows stand together."""
    if len({len(reading.texts) for reading in readings}) > 1:
        raise InputError("of the data files, some have pairs and others single texts: give all the same columns")
    parts = [split_of(reading, objective) for reading in readings]
    whole = Split.joined(parts, owned=len(parts) > 1)
    if len(parts) > 1 and (shared := sum(len(set(part.rows())) for part in parts) - len(set(whole.rows()))):
        logger.warning("%d texts are in another client's file too, and each copy weakens the guarantee", shared)
    if readings[0].persons:
        identifiers = [reading.person_names[person] for reading in readings for person in reading.persons]
        numbers = {name: number for number, name in enumerate(sorted(set(identifiers)))}
        whole = replace(whole, persons=np.array([numbers[name] for name in identifiers]))
    if readings[0].clients:
        clients = np.array(readings[0].clients)
        whole = replace(whole, clients=clients).select(np.argsort(clients, kind="stable"))
    if whole.persons is None or whole.clients is None:
        return whole
    if len(set(zip(whole.persons.tolist(), whole.clients.tolist(), strict=True))) > len(whole.units()):
        raise InputError(
            "a person has rows at several clients, whose epsilons would add up. Move each person's rows to one "
            "client or, if the clients only happen to use the same identifiers, make those differ"
        )
    return whole


def _read_evaluation(source: Source, layout: Layout, objective: Objective, training: list[Reading]) -> Split:
    name = source_name(source)
    layout = replace(layout, labels=objective.label_names or None, client_column=None)
    reading = _read_public_rows(source, layout)
    if len(reading.texts) != len(training[0].texts):
        raise InputError(
            f"of data and eval_data {name}, one has pairs and the other single texts: give both the same columns"
        )
    if any(not set(reading.person_names).isdisjoint(each.person_names) for each in training):
        raise InputError(f"eval_data {name} is public, and shares a person with the training data: remove those rows")
    return replace(split_of(reading, objective), persons=None)


def _read_public_rows(source: Source, layout: Layout) -> Reading:
    """Public rows need no column of persons, but if they have it, it is read."""
    try:
        return read_aloud(source, layout)
    except MissingColumn as missing:
        if missing.option != "person_column":
            raise
        return read_aloud(source, replace(layout, person_column=None))


def digest_of_texts(columns: Sequence[list[str]]) -> str:
    """The same for a copy of the texts, in any order and format."""
    return hashlib.sha256(json.dumps(sorted(set(zip(*columns, strict=True)))).encode()).hexdigest()
