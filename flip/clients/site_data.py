"""A site's rows. They are read and checked once, at start-up, and a request can neither select nor reject any."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from flip.clients.refusal import Refusal
from flip.config import RunConfig
from flip.engine.examples import Examples, offsets_of
from flip.errors import InputError
from flip.tasks.files.reading import read_file
from flip.tasks.files.table import Layout
from flip.tasks.loading import load_task, with_absolute_paths
from flip.tasks.partitions import partition
from flip.tasks.task import Split

if TYPE_CHECKING:
    from flip.tasks.assembly import Assembly

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteData:
    split: Split
    label_names: tuple[str, ...]  # public, like the number of rows; empty for regression

    @classmethod
    def from_file(cls, path: Path, layout: Layout) -> Self:
        reading = read_file(path.expanduser(), layout)
        for notice in reading.notices:
            logger.warning("%s: %s", path.name, notice)
        if not layout.labels:
            logger.warning("The label names were read from %s and are treated as public: --labels declares them", path)
        return cls(Split(reading.texts, np.array(reading.labels, dtype=np.int64)), reading.label_names)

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

    def positions_in(self, run_labels: tuple[str, ...]) -> list[int]:
        """Each of the site's classes among the run's: by name or, as in GLUE's files, by its number from 0."""
        if bool(run_labels) != bool(self.label_names):
            raise Refusal("one of the run and its data has classes, and the other scores")
        for keys in ([name.casefold() for name in run_labels], list(map(str, range(len(run_labels))))):
            if {name.casefold() for name in self.label_names} <= set(keys):
                return [keys.index(name.casefold()) for name in self.label_names]
        raise Refusal("it has labels that are not among the run's: give flip submit the whole list in --labels")

    def examples_for(self, assembly: "Assembly", run_labels: tuple[str, ...], max_length: int) -> Examples:
        split = self.split
        if self.label_names:
            split = replace(split, labels=np.array(self.positions_in(run_labels), dtype=np.int64)[split.labels])
        parts = _tokenize(split, assembly, max_length)
        if blank := sum(part is None for part in parts):
            logger.warning("The model's tokenizer fails on %d rows, which are trained on as blanks", blank)
        empty = Examples.from_lists([[0]], [[0]], split.labels[:1])
        whole = [empty if part is None else part for part in parts]
        return Examples(
            np.concatenate([part.tokens for part in whole]),
            np.concatenate([part.token_types for part in whole]),
            offsets_of(np.concatenate([part.lengths for part in whole])),
            split.labels,
        )


def _tokenize(split: Split, assembly: "Assembly", max_length: int) -> list[Examples | None]:
    """Runs of rows, and None for each row that fails.

    The server chooses the tokenizer. If a row could make the request fail, one that fails on a chosen word would
    tell the server whether any row holds that word.
    """
    config = assembly.model.config
    try:
        examples = assembly.checkpoint.tokenize(split)
        if (
            _within(examples.tokens, config.vocab_size)
            and _within(examples.token_types, getattr(config, "type_vocab_size", 1))
            and _within(examples.lengths - 1, max_length)
        ):
            return [examples]
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in the tokenizer's Rust is no Exception
        logger.debug("The tokenizer failed", exc_info=len(split) == 1)
    if len(split) == 1:
        return [None]
    halves = np.array_split(np.arange(len(split)), 2)
    return [part for half in halves for part in _tokenize(split.select(half), assembly, max_length)]


def _within(values: np.ndarray, limit: int) -> bool:
    return bool(((values >= 0) & (values.astype(np.int64) < limit)).all())
