"""Each example's gradient norm, and the weighted sum of gradients, for each kind of layer.

A rule starts from what one backward pass gives: a layer's inputs and the gradient of its outputs, a row per
token. It knows nothing of the architecture around the layer.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from flip.engine.packing import Rows
from flip.engine.parameters import Slot
from flip.kernels.interface import Kernels, Margins
from flip.kernels.twin import widened

# A norm that is too low would break the sensitivity bound. Where rows cancel, the Gram form's squared norm was
# measured up to 2.2 rounding units of its ceiling too low, so this many are added.
GRAM_ROUNDING = 4
# Tensor cores round towards zero: this allows 8 units in each of the 4 steps of a piece, in both Gram matrices.
TENSOR_CORE_ROUNDING = 64
# Rows are scaled before they are summed, so the sum's error follows their size, however much they cancel.
SUM_ROUNDING = 4
# A scaled row is rounded to bfloat16, by up to 2^-8 of each value. The rest is for the tensor cores' sum.
BFLOAT16_SUM_MARGIN = 2**-8 + 2**-12
# Below this share of the ceiling too little of the Gram form's result is left, and the gradient is formed instead.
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
    tied: bool = False  # its weight is also an embedding's table, and it has no bias


@dataclass(frozen=True)
class LayerNorm:
    """If its weight is trained, so is its bias."""

    weight: Slot
    bias: Slot | None
    stabiliser: float
    centred: bool = True  # RMSNorm is not

    @cached_property
    def grad(self) -> Tensor:
        """The weight's gradient and then the bias's, as one vector."""
        grad = self.weight.grad
        if self.bias is None:
            return grad
        if self.bias.grad.data_ptr() != grad.data_ptr() + grad.nbytes:
            raise ValueError("a LayerNorm's bias must follow its weight in the flat buffer")
        return grad.as_strided([2 * len(grad)], [1])


@dataclass(frozen=True)
class Embedding:
    table: Slot
    padding_id: int  # its row gets no gradient, as in transformers; -1 if there is none
    tied: bool = False  # its table is also the output layer's weight


@dataclass(frozen=True)
class FormedGradients:
    """Gradients written out, for examples `first` onwards: used only where they are no larger than the rows."""

    total: Tensor
    grads: Tensor  # examples x the shape of `total`
    kernels: Kernels
    first: int = 0

    def add_squared_norms(self, totals: Tensor) -> None:
        self.kernels.add_squares(totals[self._examples], self.grads)

    def accumulate(self, factors: Tensor) -> None:
        self.kernels.weigh_rows(self.grads.flatten(1), factors[self._examples], None, self.total.view(-1), False)

    @property
    def _examples(self) -> slice:
        return slice(self.first, self.first + len(self.grads))


@dataclass(frozen=True)
class FactoredGradients:
    """A linear layer's gradients for the first `count` examples, kept as their factors and never written out.

    With inputs A and output gradients G, |G^T A|^2 + |G^T 1|^2 is the sum of (A A^T + 1) * (G G^T).
    """

    layer: Linear
    inputs: Tensor
    output_grads: Tensor
    rows: Rows
    count: int
    kernels: Kernels

    def add_squared_norms(self, totals: Tensor) -> None:
        inputs, grads, offsets, bias = self.inputs, self.output_grads, self.rows.offsets, self.layer.bias is not None
        gram = None
        if short := count_short(self.layer, self.rows):
            split = self.rows.starts[short]
            gram = self.kernels.gram_norms(inputs[:split], grads[:split], offsets[: short + 1], bias)
        margins = linear_margins(inputs.shape[1] + grads.shape[1], inputs.dtype, on_gpu=self.rows.on_gpu)
        self.kernels.add_linear_norms(
            totals[: self.count], inputs, grads, offsets[: self.count + 1], bias, gram, margins
        )

    def accumulate(self, factors: Tensor) -> None:
        owners, bias_grad = self.rows.owners[: len(self.inputs)], self.layer.bias.grad if self.layer.bias else None
        scale_inputs = self.inputs.shape[1] < self.output_grads.shape[1]  # whichever is narrower
        inputs = self.kernels.weigh_rows(self.inputs, factors, owners, None, scale_inputs)
        grads = self.kernels.weigh_rows(self.output_grads, factors, owners, bias_grad, not scale_inputs)
        self.kernels.add_product(self.layer.weight.grad, grads, inputs)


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
        bounds = norms.sqrt().add_(ceilings.sqrt(), alpha=SUM_ROUNDING * rounding_unit(self.output_grads.dtype))
        totals.addcmul_(bounds, bounds)

    def accumulate(self, factors: Tensor) -> None:
        self.kernels.add_embedding_grads(
            self.layer.table.grad, self.ids, self.output_grads, factors, self.rows.owners, self.layer.padding_id
        )


@cache
def rounding_unit(dtype: torch.dtype) -> float:
    """Of sums over values of this type, which are never kept in less than float32."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def sum_margin(dtype: torch.dtype) -> float:
    """How far a linear layer's scaled sum can be off, as a share of the sum of its rows' norms |a||g|."""
    return BFLOAT16_SUM_MARGIN if dtype == torch.bfloat16 else SUM_ROUNDING * rounding_unit(dtype)


def linear_margins(columns: int, dtype: torch.dtype, *, on_gpu: bool) -> Margins:
    """A Gram entry is summed in pieces, of 32 columns or more on a GPU and 512 on a CPU. Each can lose half a unit."""
    units = GRAM_ROUNDING + columns // (64 if on_gpu else 1024)
    if dtype == torch.bfloat16:
        units += TENSOR_CORE_ROUNDING
    return Margins(CANCELLATION_LIMIT, units * rounding_unit(dtype), sum_margin(dtype))


def count_short(layer: Linear, rows: Rows) -> int:
    """How many examples take the Gram form: those whose rows are smaller than the weight matrix. They stand first."""
    output_width, input_width = layer.weight.value.shape
    length = input_width * output_width / (input_width + output_width)
    # A CPU forms gradients with several calls for each distinct length, which for LoRA's factors is most of the cost.
    if not rows.on_gpu and min(input_width, output_width) <= 16:
        length = max(length, 64)
    return int(np.searchsorted(rows.lengths, length))


def linear_gradients(
    layer: Linear, inputs: Tensor, output_grads: Tensor, rows: Rows, kernels: Kernels
) -> list[ExampleGradients]:
    """Factors for short examples. A long one's product is formed: on chip by CUDA, else in memory and kept."""
    count = len(rows) if kernels.backend == "cuda" else count_short(layer, rows)
    split = rows.starts[count]
    gradients: list[ExampleGradients] = []
    if count:
        gradients.append(FactoredGradients(layer, inputs[:split], output_grads[:split], rows, count, kernels))
    if count < len(rows):
        long, first, total = Rows(rows.lengths[count:], rows.device), count, layer.weight.grad
        runs = (long.split_runs(widened(matrix[split:])) for matrix in (inputs, output_grads))
        for run_inputs, run_grads in zip(*runs, strict=True):
            if total.is_contiguous():
                gradients.append(FormedGradients(total, run_grads.mT @ run_inputs, kernels, first))
            else:  # GPT-2 stores its weights transposed
                gradients.append(FormedGradients(total.T, run_inputs.mT @ run_grads, kernels, first))
            if layer.bias:
                gradients.append(FormedGradients(layer.bias.grad, run_grads.sum(1), kernels, first))
            first += len(run_inputs)
    return gradients


def layer_norm_gradients(
    layer: LayerNorm, statistics: tuple[Tensor, ...], output_grads: Tensor, rows: Rows, kernels: Kernels
) -> FormedGradients:
    inputs, means, inverse_deviations = statistics
    grads = kernels.layer_norm_grads(inputs, means, inverse_deviations, output_grads, rows.offsets)
    return FormedGradients(layer.grad, grads[:, : len(layer.grad)].contiguous(), kernels)


def bias_gradients(bias: Slot, output_grads: Tensor, rows: Rows, kernels: Kernels) -> FormedGradients:
    """For a layer whose weight is frozen."""
    sums = bias.grad.new_zeros(len(rows), len(bias.grad)).index_add_(0, rows.owners, widened(output_grads))
    return FormedGradients(bias.grad, sums, kernels)
