"""The server's side of a deployment's task: the label list and a public evaluation set. It has no training data."""

import logging
from dataclasses import replace

import numpy as np

from flip.config import RunConfig
from flip.data.files.labels import declared_names
from flip.data.files.reading import read_file
from flip.data.files.table import Layout
from flip.data.loading import load_task
from flip.data.task import Split, Task
from flip.errors import InputError
from flip.objectives import Classes

_NO_ROWS = Split(([],), np.zeros(0, np.int64))
_ONE_ROW = "The guarantee is for one row at one site: repeated rows, or several rows from one person, weaken it"

logger = logging.getLogger(__name__)


def names_own_labels(config: RunConfig) -> bool:
    return bool(config.data or config.eval_data or config.labels)


def public_task(config: RunConfig) -> Task:
    if not names_own_labels(config):
        return replace(load_task(config), train=_NO_ROWS, warnings=(_ONE_ROW,))
    if config.task != "demo":
        raise InputError(f"task {config.task!r} has its own labels and evaluation set: leave out eval_data and labels")
    if len(config.data_files) > 1:
        raise InputError("data names several files, but sites keep their own: give the server one, as --eval-data")
    file = config.eval_data or next(iter(config.data_files), None)
    title, label_names, evaluation = "the sites' data", declared_names(config.labels or ()), {}
    if file:
        layout = Layout(
            text_column=config.text_column,
            pair_column=config.pair_column,
            label_column=config.label_column,
            labels=config.labels,
        )
        reading = read_file(file, layout)
        for notice in reading.notices:
            logger.warning("%s: %s", file.name, notice)
        label_names = reading.label_names
        evaluation = {"": Split(reading.texts, np.array(reading.labels, np.int64)).at_most(config.max_eval_examples, 0)}
    elif config.recipe().head == "mean":
        raise InputError("head 'mean' is centred on public text: give --eval-data, or --head classifier")
    if len(label_names) < 2:
        raise InputError("there is only one class: list every class with --labels")
    exposed = (
        [f"The rows of {file.name} are not protected: metrics and the model draw on them with no noise"] if file else []
    )
    return Task(
        title=title,
        objective=Classes(label_names),
        train=_NO_ROWS,
        evaluation=evaluation,
        warnings=(_ONE_ROW, *exposed),
    )
