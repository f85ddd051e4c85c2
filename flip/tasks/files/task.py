"""Makes a task of a user's files."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from flip.errors import InputError
from flip.tasks.files.reading import Reading, read_file
from flip.tasks.files.table import Layout
from flip.tasks.task import Split, Task

HELD_OUT_SHARE = 0.1

logger = logging.getLogger(__name__)


def load_files(data: Path, eval_data: Path | None, layout: Layout) -> Task:
    """The title and warnings are stored, so they draw on nothing but the files' names and sizes."""
    reading = _read_aloud(data, layout)
    if len(reading.label_names) < 2:
        raise InputError(f"{data} has only one class: check --label-column, or list every class with --labels")
    warnings = ["The guarantee is for one row: repeated rows, or several rows from one person, weaken it"]
    if not layout.labels:
        warnings.append(f"The label names were read from {data.name} and are treated as public: --labels declares them")

    if eval_data is None:
        train, evaluation = _hold_out(data, _split(reading))
        warnings.append(
            f"{len(evaluation)} of the {len(reading.labels)} rows of {data.name} are held out for evaluation and are "
            "not protected: metrics on them have no noise. --eval-data gives public rows instead"
        )
    else:
        train, evaluation = _split(reading), _read_evaluation(eval_data, layout, reading)
        warnings.append(f"The rows of {eval_data.name} are not protected: metrics on them have no noise")
    return Task(
        title=data.name,
        label_names=reading.label_names,
        metrics=("accuracy",),
        train=train,
        evaluation={"": evaluation},
        warnings=tuple(warnings),
        notices=tuple(f"{data.name}: {notice}" for notice in reading.notices),
    )


def _read_aloud(path: Path, layout: Layout) -> Reading:
    reading = read_file(path, layout)
    for notice in reading.notices:
        logger.warning("%s: %s", path.name, notice)
    return reading


def _split(reading: Reading) -> Split:
    return Split(reading.texts, np.array(reading.labels, dtype=np.int64))


def _hold_out(path: Path, whole: Split) -> tuple[Split, Split]:
    """Chosen from the number of rows alone: balancing classes would let one row decide which others are trained on."""
    if len(whole) < 2:
        raise InputError(f"{path} has one example, too few to hold any out: add rows, or give --eval-data")
    order = np.random.default_rng(0).permutation(len(whole))
    count = max(1, int(len(whole) * HELD_OUT_SHARE))
    return whole.select(np.sort(order[count:])), whole.select(np.sort(order[:count]))


def _read_evaluation(path: Path, layout: Layout, training: Reading) -> Split:
    reading = _read_aloud(path, replace(layout, labels=training.label_names))
    if len(reading.texts) != len(training.texts):
        raise InputError(
            f"of data and eval_data {path}, one has pairs and the other single texts: give both the same columns"
        )
    trained_on = set(zip(*training.texts, strict=True))
    if shared := sum(texts in trained_on for texts in zip(*reading.texts, strict=True)):
        logger.warning("%s: %d rows are in the training data too, and metrics on them have no noise", path.name, shared)
    return _split(reading)
