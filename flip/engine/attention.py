"""Self-attention over packed rows. No example sees another."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from flip.engine.packing import Buckets, Rows


def attend(projected: Tensor, rows: Rows, heads: int, masks: list[Tensor | None] | None = None) -> Tensor:
    """Every token's attention output, from rows that hold a query, a key and a value side by side.

    `masks` take the place of the buckets' own. One that is not boolean is added to the scores, and may be trained.
    """
    dtype = projected.dtype
    if masks:
        masks = [mask.to(dtype) if mask is not None and mask.is_floating_point() else mask for mask in masks]
    masks = masks or rows.buckets.additive_masks(dtype)
    outputs: Tensor = _SelfAttention.apply(rows.buckets, heads, projected, *masks)
    return outputs


def attend_causally(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, scale: float | None) -> Tensor:
    """Each is rows x heads x width. No token sees a later one, so padding needs no mask."""
    if (sharing := queries.shape[1] // keys.shape[1]) > 1:
        keys, values = (each[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for each in (keys, values))
    groups = zip(*map(rows.buckets.split, (queries, keys, values)), strict=True)
    return rows.buckets.join([_attend_group(*group, is_causal=True, scale=scale) for group in groups])


def attend_once(queries: Tensor, projected: Tensor, rows: Rows, heads: int) -> Tensor:
    """The attention output for one query an example, from rows that hold a key and a value side by side."""
    if not rows.on_gpu and queries.dtype != torch.bfloat16:
        return _attend_once_by_rows(queries, projected, rows, heads)
    buckets = rows.buckets
    own_queries, masks = (
        queries.unflatten(1, (1, heads, -1)).split(buckets.counts),
        buckets.additive_masks(queries.dtype),
    )
    groups = zip(own_queries, buckets.split(projected), masks, strict=True)
    outputs = [
        _attend_group(query, *group.unflatten(2, (2, heads, -1)).unbind(2), attn_mask=mask)
        for query, group, mask in groups
    ]
    return torch.cat(outputs).flatten(1)


def _attend_once_by_rows(queries: Tensor, projected: Tensor, rows: Rows, heads: int) -> Tensor:
    """All lengths at once, which suits a CPU. A GPU would add the rows in no fixed order."""
    keys, values = projected.unflatten(1, (2, heads, -1)).unbind(1)
    queries = queries.unflatten(1, (heads, -1)) * keys.shape[-1] ** -0.5
    scores = (queries.index_select(0, rows.owners) * keys).sum(-1)
    peaks = torch.segment_reduce(scores.detach(), "max", offsets=rows.offsets, unsafe=True)
    weights = (scores - peaks[rows.owners]).exp().unsqueeze(-1)
    totals = weights.new_zeros(len(rows), heads, 1).index_add(0, rows.owners, weights)
    return torch.zeros_like(queries).index_add(0, rows.owners, weights * values).div(totals).flatten(1)


def _attend_group(*queries_keys_values: Tensor, **options: Any) -> Tensor:
    """Each of them, and the result, is examples x length x heads x width."""
    parts = [part.transpose(1, 2) for part in queries_keys_values]
    function = partial(scaled_dot_product_attention, **options)
    outputs: Tensor = _InFixedOrder.apply(function, *parts) if parts[0].dtype == torch.bfloat16 else function(*parts)
    return outputs.transpose(1, 2)


class _InFixedOrder(torch.autograd.Function):
    """A function whose backward pass goes through `_gradients`."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in inputs]
            ctx.graph = function(*leaves), leaves
        outputs: Tensor = ctx.graph[0].detach()
        return outputs

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (outputs, leaves), ctx.graph = ctx.graph, None
        return None, *_gradients([outputs], leaves, [output_grads])


class _SelfAttention(torch.autograd.Function):
    """All the buckets as one step of the backward pass.

    Autograd would take a dozen steps to cut out each bucket's queries, keys and values, and copy their gradients twice.
    """

    @staticmethod
    def forward(ctx: Any, buckets: Buckets, heads: int, projected: Tensor, *masks: Tensor | None) -> Tensor:
        parts = _by_head(buckets.pad(projected.detach().contiguous()), buckets, heads, 3)
        own_masks = [
            mask.detach().requires_grad_() if mask is not None and mask.requires_grad else mask for mask in masks
        ]
        with torch.set_grad_enabled(is_trained := any(ctx.needs_input_grad)):
            for part in parts:
                part.requires_grad_(is_trained)
            outputs = list(map(scaled_dot_product_attention, parts[::3], parts[1::3], parts[2::3], own_masks))
        ctx.graph = buckets, heads, parts, own_masks, outputs
        return buckets.join([each.detach().transpose(1, 2) for each in outputs]).flatten(1)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (buckets, heads, parts, masks, outputs), ctx.graph = ctx.graph, None
        padded, trained = buckets.pad(output_grads.contiguous()), ctx.needs_input_grad[3:]
        grads = _gradients(outputs, [*parts, *compress(masks, trained)], _by_head(padded, buckets, heads, 1))
        input_grads = padded.new_empty(padded.shape[0], 3 * padded.shape[1])
        torch._foreach_copy_(_by_head(input_grads, buckets, heads, 3), grads[: len(parts)])
        mask_grads = iter(grads[len(parts) :])
        return None, None, buckets.unpad(input_grads), *(next(mask_grads) if each else None for each in trained)


def _by_head(padded: Tensor, buckets: Buckets, heads: int, parts: int) -> list[Tensor]:
    """Views of shape examples x heads x length x width: for each bucket, one of each part that a row holds."""
    row, start, views = padded.shape[1], int(padded.storage_offset()), []
    width = row // (parts * heads)
    for count, length in buckets.runs:
        shape, strides = (count, heads, length, width), (length * row, width, row, 1)
        views += [padded.as_strided(shape, strides, start + part * heads * width) for part in range(parts)]
        start += count * length * row
    return views


def _gradients(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], output_grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Left to itself, a GPU splits attention's backward sums by the number of examples, and so rounds them by it."""
    if outputs[0].dtype != torch.bfloat16:
        return torch.autograd.grad(outputs, leaves, output_grads)
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        return torch.autograd.grad(outputs, leaves, output_grads)
    finally:
        torch.set_deterministic_debug_mode(previous)
