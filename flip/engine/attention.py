"""Self-attention over packed rows. No example sees another, and none needs a mask."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from flip.engine.packing import Rows


def attend(projected: Tensor, rows: Rows, heads: int) -> Tensor:
    """Every token's attention output, from rows that hold a query, a key and a value side by side."""
    outputs = []
    for run in rows.split_runs(projected):
        queries, keys, values = (part.transpose(1, 2) for part in run.unflatten(2, (3, heads, -1)).unbind(2))
        outputs.append(scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).flatten(1)


def attend_once(queries: Tensor, projected: Tensor, rows: Rows, heads: int) -> Tensor:
    """The attention output for one query an example, from rows that hold a key and a value side by side."""
    keys, values = projected.unflatten(1, (2, heads, -1)).unbind(1)
    queries = queries.unflatten(1, (heads, -1)) * keys.shape[-1] ** -0.5
    scores = (queries.index_select(0, rows.owners) * keys).sum(-1)
    peaks = torch.segment_reduce(scores.detach(), "max", offsets=rows.offsets, unsafe=True)
    weights = (scores - peaks[rows.owners]).exp().unsqueeze(-1)
    totals = weights.new_zeros(len(rows), heads, 1).index_add(0, rows.owners, weights)
    return torch.zeros_like(queries).index_add(0, rows.owners, weights * values).div(totals).flatten(1)
