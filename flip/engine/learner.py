"""Turns a batch into a sum of per-example gradients. A learner never samples and never adds noise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from flip.engine.allocator import keep_freed_memory
from flip.engine.collectors import ClippedSum, PlainSum
from flip.engine.encoder import PackedEncoder
from flip.engine.examples import Examples
from flip.engine.features import with_cached_features
from flip.engine.packing import PackedBatch, micro_batches
from flip.engine.parameters import FlatParameters
from flip.engine.tape import Collector, Tape
from flip.kernels import load_kernels
from flip.kernels.interface import Kernels

# On two cores 1024 is 15% slower for the 2-layer BERT, and 4096 is no faster.
DEFAULT_TOKEN_BUDGET = 2048


class Learner(Protocol):
    parameters: FlatParameters
    kernels: Kernels

    def prepare(self, examples: Examples) -> Examples:
        """The same examples, with whatever work is done that need not be repeated on every step."""

    def add_clipped_gradients(self, batch: Examples, *, clip_norm: float) -> None:
        """Add a term for each example to the gradient: of norm at most `clip_norm`, and from that example alone."""

    def add_gradients(self, batch: Examples) -> None:
        """The same with no clipping, for the non-private baseline."""


class BackpropLearner:
    """One backward pass for each micro-batch. Its settings change speed and memory, never the sum."""

    def __init__(
        self, model: nn.Module, device: torch.device, token_budget: int | None = None, kernels: Kernels | None = None
    ) -> None:
        self.encoder = PackedEncoder(model, device)
        self.parameters = self.encoder.parameters
        self.kernels = kernels or load_kernels(device, self.parameters.values.dtype)
        self.token_budget = token_budget or DEFAULT_TOKEN_BUDGET
        self._device = device
        keep_freed_memory()

    def prepare(self, examples: Examples) -> Examples:
        with _full_precision(self._device):
            return with_cached_features(self.encoder, examples, self.token_budget)

    def add_clipped_gradients(self, batch: Examples, *, clip_norm: float) -> None:
        with _full_precision(self._device):
            for indices in micro_batches(batch, self.token_budget):
                self._add_clipped(batch.select(indices), clip_norm)

    def _add_clipped(self, examples: Examples, clip_norm: float) -> None:
        while len(examples):
            packed = PackedBatch(examples, self._device)
            collector = ClippedSum(packed.rows, self.kernels)
            self._backpropagate(packed, collector)
            finite = collector.squared_norms.isfinite().cpu().numpy()
            if finite.all():
                collector.accumulate(clip_norm=clip_norm, dtype=self.parameters.values.dtype)
                return
            # An example with no finite norm must add nothing, and 0 * NaN is NaN: go again without it.
            collector.discard()
            examples = examples.select(np.flatnonzero(finite))

    def add_gradients(self, batch: Examples) -> None:
        for indices in micro_batches(batch, self.token_budget):
            self._backpropagate(PackedBatch(batch.select(indices), self._device), PlainSum(self.kernels))

    def _backpropagate(self, packed: PackedBatch, collector: Collector) -> None:
        with torch.enable_grad():
            summed_loss(self.encoder(packed, Tape(collector)), packed.labels).backward()

    def predict(self, examples: Examples) -> NDArray[np.float32]:
        """The logits, in the order of the examples."""
        groups = list(micro_batches(examples, self.token_budget))
        with torch.no_grad():
            logits = [self.encoder(PackedBatch(examples.select(group), self._device), Tape()) for group in groups]
        return np.asarray(torch.cat(logits).cpu(), dtype=np.float32)[np.argsort(np.concatenate(groups))]


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Summed, not averaged, so that an example's gradient does not depend on how many others were drawn."""
    if labels.is_floating_point():
        return functional.mse_loss(logits.squeeze(1), labels.to(logits.dtype), reduction="sum")
    return functional.cross_entropy(logits, labels, reduction="sum")


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """A caller's TF32 or autocast setting could round norms downwards by far more than the margin."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    previous, backend.matmul.fp32_precision = backend.matmul.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        backend.matmul.fp32_precision = previous
