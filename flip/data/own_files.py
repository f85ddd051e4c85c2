"""Makes a task of a user's files."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from flip.data.files.labels import sorted_names
from flip.data.files.reading import Reading, read_file
from flip.data.files.table import Layout
from flip.data.task import Split, Task
from flip.errors import InputError
from flip.objectives import Classes

HELD_OUT_SHARE = 0.1

logger = logging.getLogger(__name__)


def load_files(files: Sequence[Path], eval_data: Path | None, layout: Layout) -> Task:
    """Several files are a client each. The title and warnings are stored, so they draw only on names and sizes."""
    readings = {file: _read_aloud(file, layout) for file in files}
    title = ", ".join(file.name for file in files[:3]) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
    label_names = _label_names(readings, layout)
    parts = _parts(readings, label_names)
    warnings = ["The guarantee is for one row: repeated rows, or several rows from one person, weaken it"]
    if not layout.labels:
        warnings.append(f"The label names were read from {title} and are treated as public: --labels declares them")

    if eval_data is None:
        rows = sum(map(len, parts))
        parts, held_out = zip(*map(_hold_out, parts), strict=True)
        if not len(evaluation := Split.joined(held_out)):
            raise InputError(f"{title} has too few examples to hold any out: add rows, or give --eval-data")
        warnings.append(
            f"{len(evaluation)} of the {rows} rows of {title} are held out for evaluation and are not protected: "
            "metrics and the model draw on them with no noise. --eval-data gives public rows instead"
        )
    else:
        evaluation = _read_evaluation(eval_data, replace(layout, labels=label_names), Split.joined(parts))
        warnings.append(
            f"The rows of {eval_data.name} are not protected: metrics and the model draw on them with no noise"
        )
    return Task(
        title=title,
        objective=Classes(label_names),
        train=Split.joined(parts, owned=len(files) > 1 or layout.client_column is not None),
        evaluation={"": evaluation},
        warnings=tuple(warnings),
        notices=tuple(f"{file.name}: {notice}" for file, reading in readings.items() for notice in reading.notices),
    )


def _read_aloud(path: Path, layout: Layout) -> Reading:
    reading = read_file(path, layout)
    for notice in reading.notices:
        logger.warning("%s: %s", path.name, notice)
    return reading


def _label_names(readings: dict[Path, Reading], layout: Layout) -> tuple[str, ...]:
    """One client's file may lack some classes, but two files that share none were labelled in different words."""
    each = [reading.label_names for reading in readings.values()]
    names = each[0] if layout.labels or len(each) == 1 else sorted_names([name for own in each for name in own])
    if len(names) < 2:
        raise InputError(
            f"{next(iter(readings))} has only one class: check --label-column, or list every class with --labels"
        )
    keys = {file: frozenset(map(str.casefold, reading.label_names)) for file, reading in readings.items()}
    for (one, own), (other, theirs) in combinations(keys.items(), 2):
        if min(len(own), len(theirs)) > 1 and own.isdisjoint(theirs):
            raise InputError(
                f"{other} shares no label with {one}: spell the classes alike, or list them all with --labels"
            )
    if len(set(keys.values())) > 1:
        listed = "; ".join(f"{file.name} has {', '.join(each.label_names)}" for file, each in readings.items())
        logger.warning("The files' labels differ, and make %d classes in all: %s", len(names), listed)
    return names


def _parts(readings: dict[Path, Reading], label_names: tuple[str, ...]) -> tuple[Split, ...]:
    """A part for each file, or for each client that the file names."""
    if len({len(reading.texts) for reading in readings.values()}) > 1:
        raise InputError("of the data files, some have pairs and others single texts: give all the same columns")
    splits = tuple(_split(reading, label_names) for reading in readings.values())
    if len(splits) > 1:
        own_texts = [set(zip(*split.columns, strict=True)) for split in splits]
        if shared := sum(map(len, own_texts)) - len(set().union(*own_texts)):
            logger.warning("%d texts are in another client's file too, and each copy weakens the guarantee", shared)
    clients = np.array(next(iter(readings.values())).clients)
    if not len(clients):
        return splits
    return tuple(splits[0].select(np.flatnonzero(clients == client)) for client in range(clients.max() + 1))


def _split(reading: Reading, label_names: tuple[str, ...]) -> Split:
    numbers = {name.casefold(): number for number, name in enumerate(label_names)}
    renumbered = np.array([numbers[name.casefold()] for name in reading.label_names], dtype=np.int64)
    return Split(reading.texts, renumbered[reading.labels])


def _hold_out(whole: Split) -> tuple[Split, Split]:
    """Chosen from the number of rows alone: balancing classes would let one row decide which others are trained on."""
    order = np.random.default_rng(0).permutation(len(whole))
    count = min(max(1, int(len(whole) * HELD_OUT_SHARE)), len(whole) - 1)
    return whole.select(np.sort(order[count:])), whole.select(np.sort(order[:count]))


def _read_evaluation(path: Path, layout: Layout, training: Split) -> Split:
    reading = _read_aloud(path, replace(layout, client_column=None))
    if len(reading.texts) != len(training.columns):
        raise InputError(
            f"of data and eval_data {path}, one has pairs and the other single texts: give both the same columns"
        )
    trained_on = set(zip(*training.columns, strict=True))
    if shared := sum(texts in trained_on for texts in zip(*reading.texts, strict=True)):
        logger.warning("%s: %d rows are in the training data too, and metrics on them have no noise", path.name, shared)
    return _split(reading, reading.label_names)
