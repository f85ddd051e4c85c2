"""Binds the CUDA library. No method reads a value on the device, so none waits for it."""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

from flip.kernels.interface import Backend, LinearRows, Margins, Weighing
from flip.kernels.native import NativeKernels
from flip.kernels.precision import bfloat16_sums


class CudaKernels(NativeKernels):
    backend: Backend = "cuda"
    matrix_types: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)

    def add_linear_norms(
        self,
        totals: Tensor,
        layers: Sequence[LinearRows],
        offsets: Tensor,
        gram: tuple[Tensor, Tensor],
        margins: Margins,
    ) -> None:
        examples = len(offsets) - 1
        parts = [_blocks_for_a_product(layer, examples) for layer in layers]
        self._call(
            "add_linear_norms",
            self._vector(totals, examples, torch.float64),
            *self._linear_lists(layers),
            [layer.gram_rounding for layer in layers],
            len(layers),
            *self._packing(offsets),
            *(self._checked(each, (len(layers), examples), torch.float64).view(-1) for each in gram),
            *margins,
            self._partials(examples, sum(parts))[0],
            parts,
        )

    def add_squares(self, totals: Tensor, grads: Tensor) -> None:
        matrix = grads.flatten(1)
        totals = self._vector(totals, len(matrix), torch.float64)
        self._call("add_squares", totals, self._checked(matrix, matrix.shape, torch.float32))

    def clip_factors(self, squared_norms: Tensor, clip_norm: float, inflation: float, dtype: torch.dtype) -> Tensor:
        examples = len(squared_norms)
        factors = self._vector(squared_norms.new_empty(examples, dtype=dtype), examples)
        squared_norms = self._vector(squared_norms, examples, torch.float64)
        self._call("clip_factors", squared_norms, examples, clip_norm, inflation, factors)
        return factors

    def weigh_rows(self, weighings: Sequence[Weighing], factors: Tensor, owners: Tensor | None) -> list[Tensor]:
        matrices = self._matrices(*(each.matrix for each in weighings))
        rows = len(matrices[0])
        parts = min(ceil(rows / 16), 512)
        scaled = [matrix.new_empty(matrix.shape) if scale else None for matrix, _, scale in weighings]
        widths = [self._vector(sums, matrix.shape[1]).numel() for matrix, sums, _ in weighings if sums is not None]
        self._call(
            "weigh_rows",
            matrices,
            scaled,
            [each.sums for each in weighings],
            len(weighings),
            self._vector(factors, rows if owners is None else len(factors)),
            None if owners is None else self._vector(owners, rows, torch.int64),
            factors.new_empty(parts * sum(widths)),
            parts,
        )
        return [matrix if products is None else products for matrix, products in zip(matrices, scaled, strict=True)]

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        # Only cuBLAS multiplies bfloat16 into float32.
        if left.dtype == total.dtype or left.is_cpu:
            return super().add_product(total, left, right)
        if not total.is_contiguous():
            total, left, right = total.T, right, left
        # This sum runs over all examples and is never rounded to bfloat16, so it may be split.
        with bfloat16_sums(may_split=True):
            total.add_(torch.mm(left.T, right, out_dtype=total.dtype))
        return None

    def add_embedding_grads(
        self, table: Tensor, ids: Tensor, output_grads: Tensor, factors: Tensor, owners: Tensor, padding_id: int
    ) -> None:
        rows, width = output_grads.shape
        parts = ceil(rows / 32)
        self._call(
            "add_embedding_grads",
            self._checked(table, (len(table), width), torch.float32).view(-1),
            *self._vector(ids, rows, torch.int64).sort(stable=True),
            *self._matrices(output_grads),
            self._vector(factors, len(factors)),
            self._vector(owners, rows, torch.int64),
            padding_id,
            table.new_empty(parts * width),
            parts,
        )

    def _partials(self, examples: int, parts: int) -> tuple[Tensor, int]:
        return torch.empty(examples * parts * 2, dtype=torch.float64, device=self.device), parts


def _blocks_for_a_product(layer: LinearRows, examples: int) -> int:
    """For each example. Where only cancellation calls for the product, nearly every block returns at once."""
    tiles = ceil((layer.inputs.shape[1] + layer.bias) / 64) * ceil(layer.output_grads.shape[1] / 64)
    return min(tiles, ceil((1024 if layer.short == examples else 8192) / examples))
