"""Losses are summed over examples, not averaged, so that one's gradient does not depend on how many were drawn."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from flip.engine.packing import PackedBatch, upload
from flip.kernels.twin import widened

_NO_TARGET = -100


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    logits = widened(logits)
    if labels.is_floating_point():
        return functional.mse_loss(logits.squeeze(1), labels.to(logits.dtype), reduction="sum")
    return functional.cross_entropy(logits, labels, reduction="sum")


def next_token_loss(logits: Tensor, batch: PackedBatch) -> Tensor:
    """An example's loss is its mean over the tokens that have a next one, as in transformers. Labels are not read."""
    rows, targets = batch.rows, np.roll(batch.examples.tokens, -1).astype(np.int64)
    targets[rows.starts[1:] - 1] = _NO_TARGET
    losses = functional.cross_entropy(
        widened(logits), upload(targets, rows.device), ignore_index=_NO_TARGET, reduction="none"
    )
    return (losses / (rows.offsets.diff() - 1).clamp(min=1)[rows.owners]).sum()
