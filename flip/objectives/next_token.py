"""A causal language model: each token is predicted from those before it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flip.errors import InputError
from flip.objectives.base import Labels, Objective, Outputs, Prediction, Totals, ratio

if TYPE_CHECKING:
    from flip.engine.packing import PackedBatch

_NO_TARGET = -100
_LARGEST_LOSS = 12.0  # for scoring; guessing among 160,000 tokens does as well


@dataclass(frozen=True)
class NextToken(Objective):
    """For scoring, an example's one output is its mean loss. The totals are that loss and the rest of its range."""

    name = "next-token"
    problem_type = None
    sensitivity = 1.0
    label_type = np.int64

    metrics: tuple[str, ...] = ("perplexity",)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, labels, ignore_index=_NO_TARGET, reduction="none")

    def summed_loss(self, outputs: Tensor, batch: "PackedBatch") -> Tensor:
        """An example's loss is its mean over the tokens that have a next one, as in transformers."""
        rows = batch.rows
        targets = batch.tokens.roll(-1).index_fill_(0, rows.offsets[1:] - 1, _NO_TARGET)
        return torch.sum(self.losses(outputs, targets) / (rows.offsets.diff() - 1).clamp(min=1)[rows.owners])

    def totals(self, outputs: Outputs, labels: Labels) -> Totals:
        shares = np.nan_to_num(outputs[:, 0].astype(float) / _LARGEST_LOSS, nan=1).clip(0, 1)
        return np.array([shares.sum(), (1 - shares).sum()])

    def measure(self, totals: Totals) -> dict[str, float]:
        return {"perplexity": float(np.exp(_LARGEST_LOSS * ratio(totals[0], totals.sum())))}

    def baseline(self, totals: Totals) -> None:
        """The starting model's perplexity takes its place."""

    def decode(self, outputs: Tensor) -> list[Prediction]:
        raise InputError("this is a language model, which has no labels to predict: use flip generate")
