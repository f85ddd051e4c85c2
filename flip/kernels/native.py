"""Binds the functions that every library of csrc/ has. Shapes, types and devices are checked here, as C cannot."""

import ctypes
from dataclasses import asdict, fields
from pathlib import Path

import torch
from torch import Tensor

from flip.kernels.interface import Backend, Noise, Update
from flip.kernels.ops import open_library
from flip.kernels.twin import TorchKernels

CPU = torch.device("cpu")


class _FlipUpdate(ctypes.Structure):
    _fields_ = (
        ("cipher", ctypes.c_uint8 * 44),
        ("noise_std", ctypes.c_float),
        ("grid", ctypes.c_float),
        *((coefficient.name, ctypes.c_float) for coefficient in fields(Update)),
    )


class NativeKernels(TorchKernels):
    """The CPU library. The twins serve for the rest."""

    backend: Backend = "cpu"
    matrix_types: tuple[torch.dtype, ...] = (torch.float32,)

    def __init__(self, library: Path, device: torch.device = CPU) -> None:
        self.library = library
        self.device = torch.empty(0, device=device).device  # with its index
        open_library(str(library))

    def disable(self, name: str) -> None:
        """From now on the kernel's twin runs in its place."""
        self.disabled += (name,)
        setattr(self, name, getattr(TorchKernels(), name))

    def update(
        self, weights: Tensor, gradient: Tensor, moments: list[Tensor], update: Update, noise: Noise | None
    ) -> None:
        settings = _FlipUpdate(**asdict(update))
        if noise:
            settings.cipher[:] = noise.key + noise.nonce
            settings.noise_std, settings.grid = noise.std, noise.grid
        vectors = [self._vector(tensor, len(weights)) for tensor in (weights, gradient, *moments)]
        as_bytes = torch.frombuffer(bytearray(settings), dtype=torch.uint8)
        self._call("update", *vectors, *[None] * (2 - len(moments)), len(weights), as_bytes)

    def gram_norms(
        self, inputs: Tensor, output_grads: Tensor, offsets: Tensor, bias: bool = True
    ) -> tuple[Tensor, Tensor]:
        examples = len(offsets) - 1
        # A block for each pair of 64-token tiles, in an example twice as long as the average.
        tiles = 2 * len(inputs) // (64 * examples) + 2
        norms, ceilings = inputs.new_empty(2, examples, dtype=torch.float64)
        self._call(
            "gram_norms",
            *self._matrices(inputs, output_grads),
            *self._packing(offsets),
            bias,
            *self._partials(examples, min(tiles * (tiles + 1) // 2, 256)),
            norms,
            ceilings,
        )
        return norms, ceilings

    def embedding_norms(
        self, ids: Tensor, output_grads: Tensor, offsets: Tensor, padding_id: int
    ) -> tuple[Tensor, Tensor]:
        examples = len(offsets) - 1
        norms, ceilings = output_grads.new_empty(2, examples, dtype=torch.float64)
        self._call(
            "embedding_norms",
            self._vector(ids, len(output_grads), torch.int64),
            *self._matrices(output_grads),
            *self._packing(offsets),
            padding_id,
            *self._partials(examples, len(ids) // (8 * examples) + 1),
            norms,
            ceilings,
        )
        return norms, ceilings

    def layer_norm_grads(
        self, inputs: Tensor, means: Tensor, inverse_deviations: Tensor, output_grads: Tensor, offsets: Tensor
    ) -> Tensor:
        rows, width = inputs.shape
        grads = inputs.new_empty(len(offsets) - 1, 2 * width, dtype=torch.float32)
        self._call(
            "layer_norm_grads",
            *self._matrices(inputs),
            *(self._checked(each, (rows, 1), torch.float32).view(-1) for each in (means, inverse_deviations)),
            self._checked(output_grads, (rows, width), inputs.dtype),
            *self._packing(offsets),
            grads.view(-1),
        )
        return grads

    def _call(self, name: str, *arguments: Tensor | float | None) -> None:
        getattr(torch.ops.flip, name).default(str(self.library), *arguments)

    def _partials(self, examples: int, parts: int) -> tuple[Tensor | None, int]:
        """Room for `parts` blocks to share each example. On the CPU one thread takes it whole."""
        return None, 1

    def _packing(self, offsets: Tensor) -> tuple[Tensor, int]:
        return self._vector(offsets, len(offsets), torch.int64), len(offsets) - 1

    def _matrices(self, *matrices: Tensor) -> list[Tensor]:
        """They must have the same rows and the same type."""
        first = matrices[0]
        dtype = first.dtype if first.dtype in self.matrix_types else torch.float32
        return [self._checked(matrix, (len(first), matrix.shape[-1]), dtype) for matrix in matrices]

    def _vector(self, tensor: Tensor, length: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._checked(tensor, (length,), dtype)

    def _checked(self, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self.device) or not tensor.is_contiguous():
            raise ValueError(
                f"the kernel needs a contiguous tensor on {self.device} of {dtype} and shape {shape}, "
                f"not one on {tensor.device} of {tensor.dtype}, shape {tuple(tensor.shape)}, strides {tensor.stride()}"
            )
        return tensor
