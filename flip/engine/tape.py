"""Applies layers, and hands each one's inputs and output gradient to a collector in the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from flip.engine.packing import Rows
from flip.engine.parameters import Slot
from flip.engine.rules import Embedding, LayerNorm, Linear
from flip.kernels.twin import widened


class Collector(Protocol):
    def linear(self, layer: Linear, rows: Rows, output_grads: Tensor, inputs: Tensor) -> None: ...

    def embedding(self, layer: Embedding, rows: Rows, output_grads: Tensor, ids: Tensor) -> None: ...

    def layer_norm(self, layer: LayerNorm, rows: Rows, output_grads: Tensor, *statistics: Tensor) -> None:
        """`statistics` are the inputs, their means and their inverse deviations."""

    def bias(self, bias: Slot, rows: Rows, output_grads: Tensor) -> None:
        """The trained bias of a layer whose weight is frozen."""


class Tape:
    """An architecture touches its weights only through a tape. With no collector it only computes.

    With a `dtype`, layers compute in it, on copies of their weights.
    """

    def __init__(self, collector: Collector | None = None, dtype: torch.dtype | None = None) -> None:
        self._collector = collector
        self._dtype = dtype

    def linear(self, layer: Linear, inputs: Tensor, rows: Rows) -> Tensor:
        inputs = self._cast(inputs)
        outputs = functional.linear(inputs, *self._weights(layer))
        if self._collector is None or not layer.weight.trained:
            return self._watch_bias(layer.bias, outputs, rows)
        return self.watch(outputs, rows, partial(self._collector.linear, layer, rows), inputs)

    def embedding(self, layer: Embedding, ids: Tensor, rows: Rows) -> Tensor:
        outputs = self._cast(functional.embedding(ids, layer.table.value))
        if self._collector is None or not layer.table.trained:
            return outputs
        return self.watch(outputs, rows, partial(self._collector.embedding, layer, rows), ids)

    def layer_norm(self, layer: LayerNorm, inputs: Tensor, rows: Rows) -> Tensor:
        inputs, (weight, bias) = self._cast(inputs), self._weights(layer)
        if layer.centred:
            outputs, *statistics = torch.native_layer_norm(inputs, weight.shape, weight, bias, layer.stabiliser)
        else:
            outputs = functional.rms_norm(inputs, list(weight.shape), weight, layer.stabiliser)
            statistics = _uncentred_statistics(inputs.detach(), layer.stabiliser)
        if self._collector is None or not layer.weight.trained:
            return self._watch_bias(layer.bias, outputs, rows)
        report = partial(self._collector.layer_norm, layer, rows)
        return self.watch(outputs, rows, report, inputs, *map(widened, statistics))

    def _weights(self, layer: Linear | LayerNorm) -> tuple[Tensor, Tensor | None]:
        return self._cast(layer.weight.value), self._cast(layer.bias.value) if layer.bias else None

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if self._dtype else tensor

    def _watch_bias(self, bias: Slot | None, outputs: Tensor, rows: Rows) -> Tensor:
        if self._collector is None or bias is None or not bias.trained:
            return outputs
        return self.watch(outputs, rows, partial(self._collector.bias, bias, rows))

    def watch(self, outputs: Tensor, rows: Rows, report: Callable[..., None], *kept: Tensor) -> Tensor:
        """Every trained layer's output passes here. `report` takes its gradient, and then the kept tensors."""
        if len(outputs) != rows.starts[-1]:  # a GPU's kernels cannot check this
            raise ValueError(f"a layer gave {len(outputs)} rows where the examples have {rows.starts[-1]}")
        watched: Tensor = _Watch.apply(outputs, _ANCHOR, report, [tensor.detach().contiguous() for tensor in kept])
        return watched


def _uncentred_statistics(inputs: Tensor, stabiliser: float) -> list[Tensor]:
    lengths = torch.linalg.vector_norm(
        inputs, dim=1, keepdim=True, dtype=torch.promote_types(inputs.dtype, torch.float)
    )
    return [torch.zeros_like(lengths), (lengths.square() / inputs.shape[1] + stabiliser).rsqrt()]


class FrugalTape(Tape):
    """Keeps no GELU's output for the layer that reads it, and computes it again from the input that autograd keeps.

    That is a quarter of a BERT's activations. It lowers the peak only for a collector that holds nothing.
    """

    def watch(self, outputs: Tensor, rows: Rows, report: Callable[..., None], *kept: Tensor) -> Tensor:
        node: Any = _whole(kept[0]).grad_fn if len(kept) == 1 else None
        if node is None or node.name() != "GeluBackward0":
            return super().watch(outputs, rows, report, *kept)
        gelu = partial(functional.gelu, approximate=node._saved_approximate)
        source = node._saved_self.view_as(kept[0])
        return super().watch(outputs, rows, lambda output_grads, source: report(output_grads, gelu(source)), source)


def _whole(tensor: Tensor) -> Tensor:
    """The tensor of which this is only a reshaped view, or else itself."""
    base = tensor._base
    same = base is not None and base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    return base if base is not None and same else tensor


# Makes the backward pass reach layers whose inputs need no gradient, such as embeddings.
_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Watch(torch.autograd.Function):
    """The identity. Unlike a hook, it lets go of the tensors that it keeps as soon as it has reported them."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, anchor: Tensor, report: Callable[..., None], kept: list[Tensor]) -> Tensor:
        ctx.report = report
        ctx.save_for_backward(*kept)
        return outputs.view_as(outputs)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor, None, None, None]:
        output_grads = output_grads.contiguous()
        ctx.report(output_grads, *ctx.saved_tensors)
        return output_grads, None, None, None
