"""The forward pass of a BERT-like classifier over packed tokens, on a transformers model's own weights.

There is no dropout: masks from a public seed would shift for every example when one is added.
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from flip.engine.architectures import Architecture, Block, architecture_of
from flip.engine.attention import attend, attend_once
from flip.engine.packing import PackedBatch, Rows
from flip.engine.parameters import FlatParameters
from flip.engine.projection import Projection, linear_layer
from flip.engine.rules import Embedding, LayerNorm
from flip.engine.tape import Tape


class PackedEncoder:
    """It trains the model's tensors that require a gradient."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._parts = parts = architecture_of(model)
        self.width = parts.pooler.in_features
        self.frozen_blocks = _count_frozen_blocks(parts)
        self.trains_head_only = self.frozen_blocks == len(parts.blocks)
        self.parameters = flat = FlatParameters(model, list(_buffer_order(parts)), device)
        self.centre = flat.values.new_zeros(self.width)  # taken off the head's input
        self._words = _embedding(flat, parts.words)
        self._positions = _embedding(flat, parts.positions)
        self._token_types = parts.token_types and _embedding(flat, parts.token_types)
        self._embedding_norm = _layer_norm(flat, parts.embedding_norm)
        self._blocks = [_PackedBlock(flat, block, parts.heads) for block in parts.blocks]
        self._pooler = None if parts.mean_head else linear_layer(flat, parts.pooler)
        self._classifier = linear_layer(flat, parts.mean_head or parts.classifier)

    def __call__(self, batch: PackedBatch, tape: Tape) -> Tensor:
        """The logits, a row for each example."""
        rows = batch.rows.one_each
        hidden = self.head_inputs(batch, tape) - self.centre
        if self._pooler:
            hidden = self._parts.pooler_activation(tape.linear(self._pooler, hidden, rows))
        return tape.linear(self._classifier, hidden, rows)

    def head_inputs(self, batch: PackedBatch, tape: Tape) -> Tensor:
        """A row for each example, not yet centred."""
        everything = range(len(self._blocks))
        if batch.features is None:
            return self._run_blocks(everything, self._embed(batch, tape), batch.rows, tape)
        features = batch.features.to(self.centre.dtype)
        return self._run_blocks(everything[self.frozen_blocks :], features, batch.rows, tape)

    def frozen_features(self, batch: PackedBatch) -> Tensor:
        """The output of the frozen blocks: a row for each token, or for each example if all are frozen."""
        return self._run_blocks(range(self.frozen_blocks), self._embed(batch, Tape()), batch.rows, Tape())

    @cached_property
    def frozen_fingerprint(self) -> str:
        """Changes when anything does that `frozen_features` reads."""
        parts, blocks = self._parts, self._parts.blocks[: self.frozen_blocks]
        pooling = self.trains_head_only and ("first" if self._pooler else "mean")
        digest = hashlib.sha256(f"{pooling} {parts.heads} {parts.embeddings} {blocks}".encode())
        for module in (*parts.embeddings, *(module for block in blocks for module in block.modules)):
            for tensor in module.parameters():
                digest.update(tensor.cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _embed(self, batch: PackedBatch, tape: Tape) -> Tensor:
        rows = batch.rows
        hidden = tape.embedding(self._words, batch.tokens, rows)
        if self._token_types:
            hidden = hidden + tape.embedding(self._token_types, batch.token_types, rows)
        hidden = hidden + tape.embedding(self._positions, self._position_ids(batch), rows)
        return tape.layer_norm(self._embedding_norm, hidden, rows)

    def _run_blocks(self, numbers: range, hidden: Tensor, rows: Rows, tape: Tape) -> Tensor:
        """The last block also pools each example's tokens into one row."""
        for block in (self._blocks[number] for number in numbers):
            if block is not self._blocks[-1]:
                hidden = block.all_tokens(hidden, rows, tape)
            elif self._pooler:
                hidden = block.first_tokens(hidden, rows, tape)
            else:
                hidden = _mean_of_tokens(block.all_tokens(hidden, rows, tape), rows)
        return hidden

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
        self._query_key_value = Projection(flat, block.query, block.key, block.value)
        self._query = Projection(flat, block.query)
        self._key_value = Projection(flat, block.key, block.value)
        self._attention_output = Projection(flat, block.attention_output)
        self._attention_norm = _layer_norm(flat, block.attention_norm)
        self._expand = Projection(flat, block.expand)
        self._activation = block.activation
        self._contract = Projection(flat, block.contract)
        self._output_norm = _layer_norm(flat, block.output_norm)

    def all_tokens(self, hidden: Tensor, rows: Rows, tape: Tape) -> Tensor:
        attended = attend(self._query_key_value(hidden, rows, tape), rows, self._heads)
        return self._after_attention(hidden, attended, rows, tape)

    def first_tokens(self, hidden: Tensor, rows: Rows, tape: Tape) -> Tensor:
        """The stock head reads only each example's first token, so the last block computes no other."""
        first = hidden.index_select(0, rows.offsets[:-1])
        queries = self._query(first, rows.one_each, tape)
        attended = attend_once(queries, self._key_value(hidden, rows, tape), rows, self._heads)
        return self._after_attention(first, attended, rows.one_each, tape)

    def _after_attention(self, hidden: Tensor, attended: Tensor, rows: Rows, tape: Tape) -> Tensor:
        hidden = tape.layer_norm(self._attention_norm, hidden + self._attention_output(attended, rows, tape), rows)
        expanded = self._activation(self._expand(hidden, rows, tape))
        return tape.layer_norm(self._output_norm, hidden + self._contract(expanded, rows, tape), rows)


def _mean_of_tokens(hidden: Tensor, rows: Rows) -> Tensor:
    # A GPU adds the rows in no fixed order. In float64 that is too little to change a rounding to bfloat16.
    wide = hidden.double() if hidden.dtype == torch.bfloat16 else hidden
    sums = wide.new_zeros(len(rows), wide.shape[1]).index_add(0, rows.owners, wide)
    return (sums / rows.offsets.diff()[:, None]).to(torch.promote_types(hidden.dtype, torch.float32))


def _count_frozen_blocks(parts: Architecture) -> int:
    """The blocks below the lowest trained tensor."""
    for below, modules in enumerate([parts.embeddings, *(block.modules for block in parts.blocks)]):
        if any(tensor.requires_grad for module in modules for tensor in module.parameters()):
            return max(0, below - 1)
    return len(parts.blocks)


def _buffer_order(parts: Architecture) -> Iterator[Tensor]:
    """Query, key and value lie side by side, so that they are one matrix product."""
    modules: list[nn.Module | None] = [*parts.embeddings]
    for block in parts.blocks:
        yield from (block.query.weight, block.key.weight, block.value.weight)
        yield from (block.query.bias, block.key.bias, block.value.bias)
        modules += [block.attention_output, block.attention_norm, block.expand, block.contract, block.output_norm]
        modules += [getattr(module, name, None) for module in block.modules for name in ("lora_A", "lora_B")]
    for module in filter(None, [*modules, parts.pooler, parts.classifier, parts.mean_head]):
        yield from (tensor for name, tensor in module.named_parameters() if name in ("weight", "bias"))


def _layer_norm(flat: FlatParameters, module: nn.LayerNorm) -> LayerNorm:
    return LayerNorm(flat.slot(module.weight), flat.slot(module.bias), module.eps)


def _embedding(flat: FlatParameters, module: nn.Embedding) -> Embedding:
    return Embedding(flat.slot(module.weight), -1 if module.padding_idx is None else module.padding_idx)
