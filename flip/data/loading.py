"""Loads the data that a configuration names."""

import os
from dataclasses import replace
from pathlib import Path

from flip.config import RunConfig
from flip.data.demo import load_demo
from flip.data.files.table import Layout
from flip.data.glue import load_glue
from flip.data.own_files import load_files
from flip.data.task import Task


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """FLIP_GLUE_DIR becomes part of the configuration too, so that the run resumes from any directory and shell."""
    paths: dict[str, Path | str | None] = {"eval_data": config.eval_data}
    if config.task != "demo":
        paths["glue_dir"] = config.glue_dir or os.environ.get("FLIP_GLUE_DIR")
    changes: dict[str, object] = {name: Path(path).expanduser().absolute() for name, path in paths.items() if path}
    if config.data:
        changes["data"] = tuple(path.expanduser().absolute() for path in config.data_files)
    return config.replace(**changes)


def load_task(config: RunConfig) -> Task:
    task = _load_whole(config)
    return replace(
        task,
        train=task.train.at_most(config.max_examples, config.seed),
        # The same rows for every seed, so that runs can be compared.
        evaluation={name: split.at_most(config.max_eval_examples, 0) for name, split in task.evaluation.items()},
    )


def _load_whole(config: RunConfig) -> Task:
    if config.data:
        layout = Layout(
            text_column=config.text_column,
            pair_column=config.pair_column,
            label_column=config.label_column,
            client_column=config.client_column,
            labels=config.labels,
        )
        return load_files(config.data_files, config.eval_data, layout)
    return load_demo() if config.task == "demo" else load_glue(config.task, config.glue_dir)
