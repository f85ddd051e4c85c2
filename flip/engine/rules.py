"""Each example's gradient norm, and the weighted sum of gradients, for each kind of layer.

A rule starts from what one backward pass gives: a layer's inputs and the gradient of its outputs, a row per
token. It knows nothing of the architecture around the layer.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from flip.engine.packing import Rows
from flip.engine.parameters import Slot
from flip.kernels.interface import Kernels

# A norm that is too low would break the sensitivity bound. Where rows cancel, the Gram form's squared norm was
# measured up to 2.2 rounding units of its ceiling too low, so this many are added.
GRAM_ROUNDING = 4
# Below this share of the ceiling too little of the result is left, and it is computed again in float64.
CANCELLATION_LIMIT = 1e-3


class ExampleGradients(Protocol):
    """One layer's gradient for each example of a micro-batch, in whichever form is cheapest."""

    def add_squared_norms(self, totals: Tensor) -> None:
        """Add each example's squared norm to its entry of `totals`."""

    def accumulate(self, factors: Tensor) -> None:
        """Add the gradients, each times its example's factor, to the layer's running sum."""


@dataclass(frozen=True)
class Linear:
    """If its weight is trained, so is its bias."""

    weight: Slot
    bias: Slot | None


@dataclass(frozen=True)
class LayerNorm:
    """If its weight is trained, so is its bias."""

    weight: Slot
    bias: Slot
    stabiliser: float


@dataclass(frozen=True)
class Embedding:
    table: Slot
    padding_id: int  # its row gets no gradient, as in transformers; -1 if there is none


@dataclass(frozen=True)
class FormedGradients:
    """Gradients written out, for examples `first` onwards: used only where they are no larger than the rows."""

    slot: Slot
    grads: Tensor  # examples x the tensor's shape
    first: int = 0

    def add_squared_norms(self, totals: Tensor) -> None:
        # Row by row, then in float64: one long float32 sum comes out measurably low.
        row_norms = torch.linalg.vector_norm(self.grads, dim=-1).double()
        totals[self._examples] += row_norms.square_().view(len(self.grads), -1).sum(1)

    def accumulate(self, factors: Tensor) -> None:
        self.slot.grad.view(-1).addmv_(self.grads.flatten(1).T, factors[self._examples])

    @property
    def _examples(self) -> slice:
        return slice(self.first, self.first + len(self.grads))


@dataclass(frozen=True)
class FactoredGradients:
    """A linear layer's gradients for the first examples, kept as their factors and never multiplied out.

    With inputs A and output gradients G, |G^T A|^2 + |G^T 1|^2 is the sum of (A A^T + 1) * (G G^T).
    """

    layer: Linear
    inputs: Tensor
    output_grads: Tensor
    rows: Rows
    count: int
    kernels: Kernels

    def add_squared_norms(self, totals: Tensor) -> None:
        offsets = self.rows.offsets[: self.count + 1]
        norms, ceilings = self.kernels.gram_norms(self.inputs, self.output_grads, offsets, self.layer.bias is not None)
        cancelled = norms < CANCELLATION_LIMIT * ceilings
        norms.add_(ceilings, alpha=GRAM_ROUNDING * torch.finfo(self.inputs.dtype).eps)
        for example in cancelled.nonzero().flatten().tolist():
            norms[example] = _cover_rounding(self._exact_squared_norm(example), ceilings[example], self.inputs.dtype)
        totals[: self.count] += norms

    def _exact_squared_norm(self, example: int) -> Tensor:
        own = slice(*self.rows.starts[example : example + 2])
        inputs, output_grads = self.inputs[own].double(), self.output_grads[own].double()
        of_weight = (output_grads.T @ inputs).square().sum()
        return of_weight + output_grads.sum(0).square().sum() if self.layer.bias else of_weight

    def accumulate(self, factors: Tensor) -> None:
        inputs, output_grads = self.inputs, self.output_grads
        row_factors = factors[self.rows.owners[: len(inputs)]]
        if self.layer.bias:
            self.layer.bias.grad.addmv_(output_grads.T, row_factors)
        if inputs.shape[1] < output_grads.shape[1]:
            inputs = inputs * row_factors[:, None]
        else:
            output_grads = output_grads * row_factors[:, None]
        self.layer.weight.grad.addmm_(output_grads.T, inputs)


@dataclass(frozen=True)
class EmbeddingGradients:
    layer: Embedding
    ids: Tensor
    output_grads: Tensor
    rows: Rows
    kernels: Kernels

    def add_squared_norms(self, totals: Tensor) -> None:
        norms, ceilings = self.kernels.embedding_norms(
            self.ids, self.output_grads, self.rows.offsets, self.layer.padding_id
        )
        totals += _cover_rounding(norms, ceilings, self.output_grads.dtype)

    def accumulate(self, factors: Tensor) -> None:
        add_embedding_rows(self.layer, self.ids, self.output_grads * factors[self.rows.owners, None])


def _cover_rounding(squared_norms: Tensor, ceilings: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows are scaled before they are summed, so the sum's error follows their size, however much they cancel."""
    return (squared_norms.sqrt() + 2 * torch.finfo(dtype).eps * ceilings.sqrt()).square()


def add_embedding_rows(layer: Embedding, ids: Tensor, row_grads: Tensor) -> None:
    layer.table.grad.index_add_(0, ids, row_grads)
    if layer.padding_id >= 0:
        layer.table.grad[layer.padding_id] = 0


def bias_gradients(bias: Slot, output_grads: Tensor, rows: Rows) -> ExampleGradients:
    """For a layer whose weight is frozen."""
    sums = output_grads.new_zeros(len(rows), output_grads.shape[1]).index_add_(0, rows.owners, output_grads)
    return FormedGradients(bias, sums)


def linear_gradients(
    layer: Linear, inputs: Tensor, output_grads: Tensor, rows: Rows, kernels: Kernels
) -> list[ExampleGradients]:
    """Factors for examples whose rows are smaller than the weight matrix, the product for longer ones."""
    output_width, input_width = layer.weight.value.shape
    short = int(np.searchsorted(rows.lengths, input_width * output_width / (input_width + output_width)))
    split = rows.starts[short]
    gradients: list[ExampleGradients] = []
    if short:
        gradients.append(FactoredGradients(layer, inputs[:split], output_grads[:split], rows, short, kernels))
    if short < len(rows):
        long, first = Rows(rows.lengths[short:], rows.device), short
        for run_inputs, run_grads in zip(
            long.split_runs(inputs[split:]), long.split_runs(output_grads[split:]), strict=True
        ):
            gradients.append(FormedGradients(layer.weight, run_grads.mT @ run_inputs, first))
            if layer.bias:
                gradients.append(FormedGradients(layer.bias, run_grads.sum(1), first))
            first += len(run_inputs)
    return gradients
