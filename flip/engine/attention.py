"""Self-attention over packed rows. No example sees another."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from flip.engine.packing import Rows
from flip.kernels.twin import widened


def attend(projected: Tensor, rows: Rows, heads: int) -> Tensor:
    """Every token's attention output, from rows that hold a query, a key and a value side by side."""
    outputs = []
    for group, mask in zip(rows.buckets.split(projected), rows.buckets.masks, strict=True):
        queries, keys, values = (part.transpose(1, 2) for part in group.unflatten(2, (3, heads, -1)).unbind(2))
        outputs.append(scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2))
    return rows.buckets.join(outputs).flatten(1)


def attend_causally(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, scale: float | None) -> Tensor:
    """Each is rows x heads x width. No token sees a later one, so padding needs no mask."""
    if (sharing := queries.shape[1] // keys.shape[1]) > 1:
        keys, values = (each[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for each in (keys, values))
    outputs = []
    for group in zip(*map(rows.buckets.split, (queries, keys, values)), strict=True):
        queries, keys, values = (part.transpose(1, 2) for part in group)
        outputs.append(scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale).transpose(1, 2))
    return rows.buckets.join(outputs)


def attend_once(queries: Tensor, projected: Tensor, rows: Rows, heads: int) -> Tensor:
    """The attention output for one query an example, from rows that hold a key and a value side by side."""
    keys, values = widened(projected).unflatten(1, (2, heads, -1)).unbind(1)
    queries = widened(queries).unflatten(1, (heads, -1)) * keys.shape[-1] ** -0.5
    scores = (queries.index_select(0, rows.owners) * keys).sum(-1)
    owners = rows.owners[:, None].expand_as(scores)
    peaks = scores.new_full((len(rows), heads), -math.inf).scatter_reduce_(0, owners, scores.detach(), "amax")
    weights = (scores - peaks[rows.owners]).exp().unsqueeze(-1)
    totals = weights.new_zeros(len(rows), heads, 1).index_add(0, rows.owners, weights)
    return torch.zeros_like(queries).index_add(0, rows.owners, weights * values).div(totals).flatten(1)
