"""Binds the CUDA library. No method reads a value on the device, so none waits for it."""

from math import ceil

import torch
from torch import Tensor

from flip.kernels.interface import Backend, Margins
from flip.kernels.native import NativeKernels
from flip.kernels.precision import bfloat16_sums


class CudaKernels(NativeKernels):
    backend: Backend = "cuda"
    matrix_types: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)

    def add_linear_norms(
        self,
        totals: Tensor,
        inputs: Tensor,
        output_grads: Tensor,
        offsets: Tensor,
        bias: bool,
        gram: tuple[Tensor, Tensor] | None,
        margins: Margins,
    ) -> None:
        examples, known = len(offsets) - 1, len(gram[0]) if gram else 0
        tiles = ceil((inputs.shape[1] + bias) / 64) * ceil(output_grads.shape[1] / 64)
        # Where only cancellation calls for the product, nearly every block returns at once, so few are started.
        blocks = 1024 if known == examples else 8192
        self._call(
            "add_linear_norms",
            self._vector(totals, examples, torch.float64),
            *self._matrices(inputs, output_grads),
            *self._packing(offsets),
            bias,
            *([self._vector(each, known, torch.float64) for each in gram] if gram else [None, None]),
            known,
            *margins,
            *self._partials(examples, min(tiles, ceil(blocks / examples))),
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

    def weigh_rows(
        self, matrix: Tensor, factors: Tensor, owners: Tensor | None, sums: Tensor | None, scale: bool
    ) -> Tensor:
        rows, width = matrix.shape
        parts = min(ceil(rows / 16), 512)
        result = torch.empty_like(matrix) if scale else matrix
        self._call(
            "weigh_rows",
            *self._matrices(matrix),
            self._vector(factors, rows if owners is None else len(factors)),
            None if owners is None else self._vector(owners, rows, torch.int64),
            result.view(-1) if scale else None,
            *([None, None] if sums is None else [self._vector(sums, width), sums.new_empty(parts * width)]),
            parts,
        )
        return result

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
