"""A site's rows. They are read and checked once, at start-up, and a request can neither select nor reject any."""

import hashlib
import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flip.clients.refusal import Refusal
from flip.config import RunConfig
from flip.data.files.reading import read_file
from flip.data.files.table import Layout
from flip.data.loading import load_task, with_absolute_paths
from flip.data.partitions import partition
from flip.data.task import Split
from flip.errors import InputError
from flip.protocol.messages import Blueprint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteData:
    split: Split
    label_names: tuple[str, ...]  # empty for regression
    declared: bool = True  # and so public, like the number of rows

    @classmethod
    def from_file(cls, path: Path, layout: Layout) -> Self:
        reading = read_file(path.expanduser(), layout)
        for notice in reading.notices:
            logger.warning("%s: %s", path.name, notice)
        if not layout.labels:
            logger.warning("With no --labels, a run with other labels than this file's cannot be refused")
        split = Split(reading.texts, np.array(reading.labels, dtype=np.int64))
        return cls(split, reading.label_names, declared=bool(layout.labels))

    @classmethod
    def from_task(cls, config: RunConfig, shard: int) -> Self:
        """What client `shard` of a simulation with these settings holds."""
        task = load_task(with_absolute_paths(config))
        shards = partition(
            task.train.labels,
            kind=config.partition,
            clients=config.clients,
            alpha=config.dirichlet_alpha,
            seed=config.seed,
        )
        return cls(task.train.select(shards[shard - 1]), task.label_names)

    def check_size(self, declared: int | None) -> None:
        if declared not in (None, len(self.split)):
            raise InputError(f"examples is {declared}, but the data has {len(self.split)}: mend one of them")

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.label_names).encode() + self.split.labels.tobytes())
        for column in self.split.columns:
            digest.update(json.dumps(column).encode())
        return digest.hexdigest()

    def check_fit(self, blueprint: Blueprint) -> None:
        """Only declared labels can refuse a run. Those that were read from the file may stand in a single row."""
        if bool(blueprint.label_names) != bool(self.label_names):
            raise Refusal("one of the run and its data has classes, and the other scores")
        if blueprint.texts not in (None, len(self.split.columns)):
            raise Refusal("one of the run and its data has pairs of texts, and the other single texts")
        if self.declared and len(set(self._positions(blueprint.label_names)) - {None}) < len(self.label_names):
            raise Refusal("it has labels that are not among the run's: give flip submit the whole list in --labels")

    def labels_among(self, run_labels: tuple[str, ...]) -> NDArray[Any]:
        """Each row's class in the run. It follows from that row's own label."""
        if not self.label_names:
            return self.split.labels
        positions = self._positions(run_labels)
        for name in [name for name, at in zip(self.label_names, positions, strict=True) if at is None]:
            logger.warning("The run has no class %r, so those rows are trained on as %r", name, run_labels[0])
        return np.array([at or 0 for at in positions], dtype=np.int64).take(self.split.labels)

    def _positions(self, run_labels: tuple[str, ...]) -> list[int | None]:
        """Of the site's classes among the run's: by name or else, as in GLUE's files, by number from 0."""
        known = {str(at): at for at in range(len(run_labels))} | {
            name.casefold(): at for at, name in enumerate(run_labels)
        }
        return [known.get(name.casefold()) for name in self.label_names]
