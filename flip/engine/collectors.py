"""Turns one backward pass into a sum of gradients: clipped for each example, or plain for the baseline."""

import torch
from torch import Tensor

from flip.engine.packing import Rows
from flip.engine.parameters import Slot
from flip.engine.rules import (
    Embedding,
    EmbeddingGradients,
    ExampleGradients,
    FormedGradients,
    LayerNorm,
    Linear,
    add_embedding_rows,
    bias_gradients,
    linear_gradients,
)
from flip.kernels.interface import Kernels

# Norms count this many rounding units high, so that a clipped gradient cannot come out above the clip norm.
ROUNDING_MARGIN = 16


class ClippedSum:
    """Holds every layer's gradients until the backward pass ends and each example's whole norm is known."""

    def __init__(self, rows: Rows, kernels: Kernels) -> None:
        self.squared_norms = torch.zeros(len(rows), dtype=torch.float64, device=rows.device)
        self._kernels = kernels
        self._held: list[ExampleGradients] = []

    def linear(self, layer: Linear, rows: Rows, output_grads: Tensor, inputs: Tensor) -> None:
        for gradients in linear_gradients(layer, inputs, output_grads, rows, self._kernels):
            self._hold(gradients)

    def embedding(self, layer: Embedding, rows: Rows, output_grads: Tensor, ids: Tensor) -> None:
        self._hold(EmbeddingGradients(layer, ids, output_grads, rows, self._kernels))

    def layer_norm(self, layer: LayerNorm, rows: Rows, output_grads: Tensor, *statistics: Tensor) -> None:
        inputs, means, inverse_deviations = statistics
        grads = self._kernels.layer_norm_grads(inputs, means, inverse_deviations, output_grads, rows.offsets)
        for slot, half in zip((layer.weight, layer.bias), grads.chunk(2, dim=1), strict=True):
            self._hold(FormedGradients(slot, half))

    def bias(self, bias: Slot, rows: Rows, output_grads: Tensor) -> None:
        self._hold(bias_gradients(bias, output_grads, rows))

    def _hold(self, gradients: ExampleGradients) -> None:
        gradients.add_squared_norms(self.squared_norms)  # now, while the rows are still in the cache
        self._held.append(gradients)

    def accumulate(self, *, clip_norm: float, dtype: torch.dtype) -> None:
        """Add each example's gradient, scaled to a norm of at most `clip_norm` over all layers together."""
        norms = self.squared_norms.sqrt() * (1 + ROUNDING_MARGIN * torch.finfo(dtype).eps)
        factors = (clip_norm / (norms + 1e-6)).clamp(max=1).to(dtype)
        while self._held:
            self._held.pop().accumulate(factors)

    def discard(self) -> None:
        self._held.clear()


class PlainSum:
    """Adds each layer's gradient as it arrives, as ordinary training does."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def linear(self, layer: Linear, rows: Rows, output_grads: Tensor, inputs: Tensor) -> None:
        layer.weight.grad.addmm_(output_grads.T, inputs)
        if layer.bias:
            self.bias(layer.bias, rows, output_grads)

    def embedding(self, layer: Embedding, rows: Rows, output_grads: Tensor, ids: Tensor) -> None:
        add_embedding_rows(layer, ids, output_grads)

    def layer_norm(self, layer: LayerNorm, rows: Rows, output_grads: Tensor, *statistics: Tensor) -> None:
        inputs, means, inverse_deviations = statistics
        grads = self._kernels.layer_norm_grads(inputs, means, inverse_deviations, output_grads, rows.offsets)
        for slot, half in zip((layer.weight, layer.bias), grads.sum(0).chunk(2), strict=True):
            slot.grad.add_(half)

    def bias(self, bias: Slot, rows: Rows, output_grads: Tensor) -> None:
        bias.grad.add_(output_grads.sum(0))
