"""Cuts a batch into micro-batches of bounded size and lays each out as one matrix with a row per token."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from flip.engine.examples import Examples, Indices, offsets_of


def micro_batches(examples: Examples, token_budget: int) -> Iterator[Indices]:
    """Indices of the examples, shortest first, in groups within the budget. A longer example goes alone."""
    lengths = examples.lengths
    order = np.argsort(lengths, kind="stable")
    offsets = offsets_of(lengths[order])
    start = 0
    while start < len(order):
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + token_budget, side="right")) - 1)
        yield order[start:stop]
        start = stop


class Rows:
    """Which rows of a packed matrix belong to which example. Examples stand shortest first."""

    def __init__(self, lengths: Indices, device: torch.device) -> None:
        if len(lengths) and (lengths[0] < 1 or (np.diff(lengths) < 0).any()):
            raise ValueError("packed examples must be sorted by length, and none may be empty")
        self.lengths = lengths
        self.device = device
        self.starts = offsets_of(lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Tensor:
        return torch.as_tensor(self.starts, device=self.device)

    @cached_property
    def owners(self) -> Tensor:
        """The example of each row."""
        return torch.as_tensor(np.repeat(np.arange(len(self)), self.lengths), device=self.device)

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The number of examples and their length, for each stretch of equal lengths."""
        lengths, counts = np.unique(self.lengths, return_counts=True)
        return list(zip(counts.tolist(), lengths.tolist(), strict=True))

    @cached_property
    def one_each(self) -> "Rows":
        """The same examples, cut down to a row each."""
        return Rows(np.ones_like(self.lengths), self.device)

    def split_runs(self, matrix: Tensor) -> list[Tensor]:
        """Views of shape examples x length x width, one for each run."""
        pieces = matrix.split([count * length for count, length in self.runs])
        return [piece.unflatten(0, run) for piece, run in zip(pieces, self.runs, strict=True)]


class PackedBatch:
    """A micro-batch on its device."""

    def __init__(self, examples: Examples, device: torch.device) -> None:
        self.examples = examples
        self.rows = Rows(examples.lengths, device)
        self.tokens = torch.as_tensor(examples.tokens, dtype=torch.int64, device=device)
        self.token_types = torch.as_tensor(examples.token_types, dtype=torch.int64, device=device)
        self.labels = torch.as_tensor(examples.labels, device=device)
        table = examples.features
        self.features = None if table is None else torch.as_tensor(table[examples.tokens], device=device)
