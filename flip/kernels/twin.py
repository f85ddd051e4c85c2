"""Each native kernel in plain PyTorch: the reference for tests, and the fall-back on any device."""

import math
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flip.kernels.interface import Backend, Margins, Noise, Update

# The layout of csrc/noise.h, so that one key gives the same noise on every back end.
PAIRS_PER_BLOCK = 5
BLOCKS_PER_TILE = 32
TILE_SIZE = 2 * PAIRS_PER_BLOCK * BLOCKS_PER_TILE


class TorchKernels:
    backend: Backend = "torch"
    disabled: tuple[str, ...] = ()

    def update(
        self, weights: Tensor, gradient: Tensor, moments: list[Tensor], update: Update, noise: Noise | None
    ) -> None:
        # In pieces: a CPU wants the cipher's state in its cache, a GPU wants few launches.
        piece = TILE_SIZE * (2048 if weights.is_cpu else 131072)
        for start in range(0, len(weights), piece):
            part = slice(start, start + piece)
            direction = noisy = gradient[part]
            if noise and noise.std:
                noisy.add_(standard_normals(noise, start, len(noisy), noisy.device), alpha=noise.std)
            if noise and noise.grid:
                shift = 1.5 / torch.finfo(noisy.dtype).eps * noise.grid  # as in csrc/step.h
                noisy.add_(shift).sub_(shift)
            noisy.mul_(update.gradient_scale)
            if moments:
                direction = moments[0][part].mul_(update.first_decay).add_(noisy, alpha=update.first_gain)
            if len(moments) == 2:
                second = moments[1][part].mul_(update.second_decay)
                second.addcmul_(noisy, noisy, value=update.second_gain)
                direction = direction / (second * update.second_correction).sqrt_().add_(update.stabiliser)
            weights[part].mul_(update.weight_scale).sub_(direction, alpha=update.step_size)
            noisy.zero_()

    def gram_norms(
        self, inputs: Tensor, output_grads: Tensor, offsets: Tensor, bias: bool = True
    ) -> tuple[Tensor, Tensor]:
        lengths, counts = offsets.diff().unique_consecutive(return_counts=True)
        sizes = (lengths * counts).tolist()
        norms, ceilings = [], []
        for count, *rows in zip(counts.tolist(), inputs.split(sizes), output_grads.split(sizes), strict=True):
            run_inputs, run_grads = (widened(matrix).unflatten(0, (count, -1)) for matrix in rows)
            products = (_gram(run_inputs) + bias) * _gram(run_grads)
            norms.append(products.sum((1, 2)))
            ceilings.append(products.diagonal(dim1=1, dim2=2).sqrt().sum(1).square())
        return torch.cat(norms), torch.cat(ceilings)

    def embedding_norms(
        self, ids: Tensor, output_grads: Tensor, offsets: Tensor, padding_id: int
    ) -> tuple[Tensor, Tensor]:
        examples = len(offsets) - 1
        pairs, pair_of_row = (ids * examples + _owners(offsets)).unique(return_inverse=True)
        together = _sum_rows(widened(output_grads), pair_of_row, len(pairs)).double().norm(dim=1)
        apart = _sum_rows(output_grads.double().norm(dim=1), pair_of_row, len(pairs))
        squares = (
            torch.stack([together, apart], dim=1).square().masked_fill((pairs // examples == padding_id)[:, None], 0)
        )
        norms, ceilings = _sum_rows(squares, pairs % examples, examples).unbind(1)
        return norms, ceilings

    def layer_norm_grads(
        self, inputs: Tensor, means: Tensor, inverse_deviations: Tensor, output_grads: Tensor, offsets: Tensor
    ) -> Tensor:
        inputs, output_grads = widened(inputs), widened(output_grads)
        by_row = torch.cat([output_grads * (inputs - means) * inverse_deviations, output_grads], dim=1)
        return _sum_rows(by_row, _owners(offsets), len(offsets) - 1)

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
        norms, ceilings = gram or (totals[:0], totals[:0])
        bounds = norms.add(ceilings, alpha=margins.gram_rounding).sqrt_()
        bounds.add_(ceilings.sqrt(), alpha=margins.sum_rounding)
        cancelled = (norms < margins.cancellation_limit * ceilings).nonzero().flatten().tolist()
        if cancelled:
            bounds[cancelled] = 0
        totals[: len(norms)].addcmul_(bounds, bounds)
        for example in (*cancelled, *range(len(norms), len(totals))):
            own = slice(*offsets[example : example + 2].tolist())
            left, right = output_grads[own].double(), functional.pad(inputs[own].double(), (0, int(bias)), value=1)
            row_norms = left.norm(dim=1) @ right.norm(dim=1)
            totals[example] += ((left.T @ right).norm() + margins.sum_rounding * row_norms).square()

    def add_squares(self, totals: Tensor, grads: Tensor) -> None:
        # Row by row, then in float64: one long float32 sum comes out measurably low.
        totals += torch.linalg.vector_norm(grads, dim=-1).double().square_().view(len(grads), -1).sum(1)

    def clip_factors(self, squared_norms: Tensor, clip_norm: float, inflation: float, dtype: torch.dtype) -> Tensor:
        factors = clip_norm / (squared_norms.sqrt() * inflation + 1e-6)
        # NaN fails the comparison. So does a subnormal factor, which could round upwards by far more than the margin.
        return factors.clamp(max=1).where(factors >= torch.finfo(dtype).tiny, 0).to(dtype)

    def weigh_rows(
        self, matrix: Tensor, factors: Tensor, owners: Tensor | None, sums: Tensor | None, scale: bool
    ) -> Tensor:
        # 0 * NaN is NaN. Only on a CPU is it cheaper to look for such rows than to clear them.
        has_zeros = not (factors.is_cpu and factors.numpy().all())
        if not (has_zeros or scale or sums is not None):
            return matrix
        row_factors = factors if owners is None else factors.index_select(0, owners)
        if has_zeros:
            matrix = matrix.masked_fill((row_factors == 0)[:, None], 0)
        if sums is not None:
            sums.addmv_(widened(matrix).T, row_factors)
        return (matrix * row_factors[:, None]).to(matrix.dtype) if scale else matrix

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        total.addmm_(widened(left).T, widened(right))

    def add_embedding_grads(
        self, table: Tensor, ids: Tensor, output_grads: Tensor, factors: Tensor, owners: Tensor, padding_id: int
    ) -> None:
        padding_row = table[padding_id].clone()
        table.index_add_(0, ids, TorchKernels.weigh_rows(self, widened(output_grads), factors, owners, None, True))
        if padding_id >= 0:
            table[padding_id] = padding_row


def widened(tensor: Tensor) -> Tensor:
    """In at least float32, which holds bfloat16 exactly."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _gram(matrices: Tensor) -> Tensor:
    """In pieces, as the native kernels do it: over a whole vocabulary, one float32 sum comes out measurably low."""
    pieces: list[Tensor] = list(matrices.split(512, dim=2))
    return reduce(Tensor.add_, ((piece @ piece.mT).double() for piece in pieces))


def _owners(offsets: Tensor) -> Tensor:
    return torch.repeat_interleave(offsets.diff())


def _sum_rows(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, groups, rows)


def standard_normals(noise: Noise, start: int, count: int, device: torch.device) -> Tensor:
    """Values `start` onwards of the noise stream, before scaling. `start` is a multiple of TILE_SIZE."""
    first_block = start // TILE_SIZE * BLOCKS_PER_TILE
    blocks = math.ceil(count / TILE_SIZE) * BLOCKS_PER_TILE
    words = chacha20_blocks(noise.key, noise.nonce, torch.arange(blocks, device=device) + first_block)
    high, low, turn = (words[: 3 * PAIRS_PER_BLOCK].long() & 0xFFFFFFFF).float().view(-1, 3, blocks).unbind(1)
    radius = (high * 2.0**-32 + (low + 0.5) * 2.0**-64).log_().mul_(-2).sqrt_()
    angle = turn * (math.tau * 2.0**-32)
    values = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return values.view(2 * PAIRS_PER_BLOCK, -1, BLOCKS_PER_TILE).transpose(0, 1).flatten()[:count]


def chacha20_blocks(key: bytes, nonce: bytes, counters: Tensor) -> Tensor:
    """The cipher blocks of RFC 8439 as 32-bit words, a column for each counter."""
    fixed = np.frombuffer(b"expand 32-byte k" + key + bytes(4) + nonce, dtype="<i4")
    start = torch.tensor(fixed, device=counters.device)[:, None].repeat(1, len(counters))
    start[12] = counters
    a, b, c, d = start.clone().split(4)
    for turn in (-1, 1) * 10:
        for total, addend, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            mixed ^= total.add_(addend)
            # The words are signed, so the right shift brings in bits that must be masked off.
            carried = (mixed >> (32 - bits)).bitwise_and_((1 << bits) - 1)
            mixed.bitwise_left_shift_(bits).bitwise_or_(carried)
        # Line the diagonals up as columns for the next round, or put them back.
        b, c, d = b.roll(turn, 0), c.roll(2, 0), d.roll(-turn, 0)
    return torch.cat([a, b, c, d]).add_(start)
