"""Binds the functions of csrc/flip.h. Shapes, types and devices are checked here, as C cannot."""

import ctypes
from dataclasses import asdict, fields
from pathlib import Path

import torch
from torch import Tensor

from flip.kernels.interface import Backend, Noise, Update


class _FlipUpdate(ctypes.Structure):
    _fields_ = (
        ("cipher", ctypes.c_uint8 * 44),
        ("noise_std", ctypes.c_float),
        *((coefficient.name, ctypes.c_float) for coefficient in fields(Update)),
    )


class NativeKernels:
    backend: Backend = "cpu"

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def update(
        self, weights: Tensor, gradient: Tensor, moments: list[Tensor], update: Update, noise: Noise | None
    ) -> None:
        count = len(weights)
        arguments = _FlipUpdate(**asdict(update))
        if noise:
            arguments.cipher[:] = noise.key + noise.nonce
            arguments.noise_std = noise.std
        pointers = [_pointer(tensor, count) for tensor in (weights, gradient, *moments)]
        self._call("flip_update", *pointers, *[None] * (2 - len(moments)), count, ctypes.byref(arguments))

    def gram_norms(
        self, inputs: Tensor, output_grads: Tensor, offsets: Tensor, bias: bool = True
    ) -> tuple[Tensor, Tensor]:
        rows, examples = _extent(offsets)
        input_width, output_width = inputs.shape[1], output_grads.shape[1]
        norms, ceilings = inputs.new_empty(2, examples, dtype=torch.float64)
        self._call(
            "flip_gram_norms",
            _pointer(inputs, rows, input_width),
            _pointer(output_grads, rows, output_width),
            _pointer(offsets, examples + 1, dtype=torch.int64),
            examples,
            input_width,
            output_width,
            int(bias),
            _pointer(norms, examples, dtype=torch.float64),
            _pointer(ceilings, examples, dtype=torch.float64),
        )
        return norms, ceilings

    def embedding_norms(
        self, ids: Tensor, output_grads: Tensor, offsets: Tensor, padding_id: int
    ) -> tuple[Tensor, Tensor]:
        rows, examples = _extent(offsets)
        width = output_grads.shape[1]
        norms, ceilings = output_grads.new_empty(2, examples, dtype=torch.float64)
        self._call(
            "flip_embedding_norms",
            _pointer(ids, rows, dtype=torch.int64),
            _pointer(output_grads, rows, width),
            _pointer(offsets, examples + 1, dtype=torch.int64),
            examples,
            width,
            padding_id,
            _pointer(norms, examples, dtype=torch.float64),
            _pointer(ceilings, examples, dtype=torch.float64),
        )
        return norms, ceilings

    def layer_norm_grads(
        self, inputs: Tensor, means: Tensor, inverse_deviations: Tensor, output_grads: Tensor, offsets: Tensor
    ) -> Tensor:
        rows, examples = _extent(offsets)
        width = inputs.shape[1]
        grads = inputs.new_empty(examples, 2 * width)
        self._call(
            "flip_layer_norm_grads",
            _pointer(inputs, rows, width),
            _pointer(means, rows, 1),
            _pointer(inverse_deviations, rows, 1),
            _pointer(output_grads, rows, width),
            _pointer(offsets, examples + 1, dtype=torch.int64),
            examples,
            width,
            _pointer(grads, examples, 2 * width),
        )
        return grads

    def _call(self, name: str, *arguments: object) -> None:
        widened = (ctypes.c_int64(value) if isinstance(value, int) else value for value in arguments)
        if status := getattr(self._library, name)(*widened, None):
            raise RuntimeError(f"{name} failed with status {status}")


def _extent(offsets: Tensor) -> tuple[int, int]:
    """The numbers of rows and examples that the offsets describe."""
    return int(offsets[-1]), len(offsets) - 1


def _pointer(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> ctypes.c_void_p:
    if not (tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(
            f"the kernel needs a contiguous CPU tensor of {dtype} and shape {shape}, "
            f"not one on {tensor.device} of {tensor.dtype}, shape {tuple(tensor.shape)}, strides {tensor.stride()}"
        )
    return ctypes.c_void_p(tensor.data_ptr())
