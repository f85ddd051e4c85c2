"""Self-attention over packed rows. No example sees another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from flip.engine.packing import Rows


def attend(projected: Tensor, rows: Rows, heads: int, masks: list[Tensor | None] | None = None) -> Tensor:
    """Every token's attention output, from rows that hold a query, a key and a value side by side.

    `masks` take the place of the buckets' own. One that is not boolean is added to the scores, and may be trained.
    """
    outputs = [
        _attend_group(*group.unflatten(2, (3, heads, -1)).unbind(2), attn_mask=mask)
        for group, mask in zip(rows.buckets.split(projected), masks or rows.buckets.masks, strict=True)
    ]
    return rows.buckets.join(outputs).flatten(1)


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
    groups = zip(
        queries.unflatten(1, (1, heads, -1)).split(buckets.counts), buckets.split(projected), buckets.masks, strict=True
    )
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
    if (mask := options.get("attn_mask")) is not None and mask.is_floating_point():
        options["attn_mask"] = mask.to(parts[0].dtype)
        if mask.requires_grad:
            parts.append(options.pop("attn_mask"))
    function = partial(scaled_dot_product_attention, **options)
    outputs: Tensor = _InFixedOrder.apply(function, *parts) if parts[0].dtype == torch.bfloat16 else function(*parts)
    return outputs.transpose(1, 2)


class _InFixedOrder(torch.autograd.Function):
    """Left to itself, a GPU splits attention's backward sums by the number of examples, and so rounds them by it."""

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
        previous = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error")
        try:
            return None, *torch.autograd.grad(outputs, leaves, output_grads)
        finally:
            torch.set_deterministic_debug_mode(previous)
