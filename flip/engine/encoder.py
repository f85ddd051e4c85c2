"""The forward pass of a BERT-like classifier over packed tokens, on a transformers model's own weights.

There is no dropout: masks from a public seed would shift for every example when one is added.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from flip.engine.architectures import Architecture, Block, architecture_of
from flip.engine.attention import attend, attend_once
from flip.engine.packing import PackedBatch, Rows
from flip.engine.parameters import FlatParameters
from flip.engine.rules import Embedding, LayerNorm, Linear
from flip.engine.tape import Tape


class PackedEncoder:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._parts = parts = architecture_of(model)
        self.parameters = flat = FlatParameters(model, list(_buffer_order(parts)), device)
        self._words = _embedding(flat, parts.words)
        self._positions = _embedding(flat, parts.positions)
        self._token_types = parts.token_types and _embedding(flat, parts.token_types)
        self._embedding_norm = _layer_norm(flat, parts.embedding_norm)
        self._blocks = [_PackedBlock(flat, block, parts.heads) for block in parts.blocks]
        self._pooler = _linear(flat, parts.pooler)
        self._classifier = _linear(flat, parts.classifier)

    def __call__(self, batch: PackedBatch, tape: Tape) -> Tensor:
        """The logits, a row for each example."""
        rows = batch.rows
        hidden = tape.embedding(self._words, batch.tokens, rows)
        if self._token_types:
            hidden = hidden + tape.embedding(self._token_types, batch.token_types, rows)
        hidden = hidden + tape.embedding(self._positions, self._position_ids(batch), rows)
        hidden = tape.layer_norm(self._embedding_norm, hidden, rows)
        for block in self._blocks[:-1]:
            hidden = block.all_tokens(hidden, rows, tape)
        hidden = self._blocks[-1].first_tokens(hidden, rows, tape)
        pooled = self._parts.pooler_activation(tape.linear(self._pooler, hidden, rows.one_each))
        return tape.linear(self._classifier, pooled, rows.one_each)

    def _position_ids(self, batch: PackedBatch) -> Tensor:
        starts = batch.rows.offsets[batch.rows.owners]
        padding_id = self._positions.padding_id
        if padding_id < 0:
            return torch.arange(len(starts), device=starts.device) - starts
        # A padding token typed in the text takes the padding position and is not counted.
        counted = (batch.tokens != padding_id).long()
        totals = counted.cumsum(0)
        return (totals - (totals - counted)[starts]) * counted + padding_id


class _PackedBlock:
    def __init__(self, flat: FlatParameters, block: Block, heads: int) -> None:
        self._heads = heads
        self._query_key_value = _linear(flat, block.query, block.key, block.value)
        self._query = _linear(flat, block.query)
        self._key_value = _linear(flat, block.key, block.value)
        self._attention_output = _linear(flat, block.attention_output)
        self._attention_norm = _layer_norm(flat, block.attention_norm)
        self._expand = _linear(flat, block.expand)
        self._activation = block.activation
        self._contract = _linear(flat, block.contract)
        self._output_norm = _layer_norm(flat, block.output_norm)

    def all_tokens(self, hidden: Tensor, rows: Rows, tape: Tape) -> Tensor:
        attended = attend(tape.linear(self._query_key_value, hidden, rows), rows, self._heads)
        return self._after_attention(hidden, attended, rows, tape)

    def first_tokens(self, hidden: Tensor, rows: Rows, tape: Tape) -> Tensor:
        """The classifier reads only each example's first token, so the last block computes no other."""
        first = hidden.index_select(0, rows.offsets[:-1])
        queries = tape.linear(self._query, first, rows.one_each)
        attended = attend_once(queries, tape.linear(self._key_value, hidden, rows), rows, self._heads)
        return self._after_attention(first, attended, rows.one_each, tape)

    def _after_attention(self, hidden: Tensor, attended: Tensor, rows: Rows, tape: Tape) -> Tensor:
        hidden = hidden + tape.linear(self._attention_output, attended, rows)
        hidden = tape.layer_norm(self._attention_norm, hidden, rows)
        expanded = self._activation(tape.linear(self._expand, hidden, rows))
        return tape.layer_norm(self._output_norm, hidden + tape.linear(self._contract, expanded, rows), rows)


def _buffer_order(parts: Architecture) -> Iterator[Tensor]:
    """Query, key and value lie side by side, so that they are one matrix product."""
    modules: list[nn.Module | None] = [parts.words, parts.positions, parts.token_types, parts.embedding_norm]
    for block in parts.blocks:
        yield from (block.query.weight, block.key.weight, block.value.weight)
        yield from (block.query.bias, block.key.bias, block.value.bias)
        modules += [block.attention_output, block.attention_norm, block.expand, block.contract, block.output_norm]
    for module in filter(None, [*modules, parts.pooler, parts.classifier]):
        yield from (tensor for name, tensor in module.named_parameters() if name in ("weight", "bias"))


def _linear(flat: FlatParameters, *modules: nn.Linear) -> Linear:
    return Linear(flat.slot(*(each.weight for each in modules)), flat.slot(*(each.bias for each in modules)))


def _layer_norm(flat: FlatParameters, module: nn.LayerNorm) -> LayerNorm:
    return LayerNorm(flat.slot(module.weight, module.bias), module.eps)


def _embedding(flat: FlatParameters, module: nn.Embedding) -> Embedding:
    return Embedding(flat.slot(module.weight), -1 if module.padding_idx is None else module.padding_idx)
