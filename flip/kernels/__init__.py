"""The kernels of the private step: native code from csrc/, or its twin in plain PyTorch."""

import logging
from functools import cache

import torch

from flip.kernels.build import BuildError, build_cpu_library
from flip.kernels.interface import Kernels
from flip.kernels.native import NativeKernels
from flip.kernels.twin import TorchKernels

logger = logging.getLogger(__name__)


@cache
def load_kernels(device: torch.device, dtype: torch.dtype, /) -> Kernels:
    """The fastest kernels that work here. A fall-back is announced, once."""
    if device.type == "cpu" and dtype == torch.float32:
        try:
            return NativeKernels(build_cpu_library())
        except (BuildError, OSError) as error:
            reason = str(error)
    else:
        reason = f"there are no native ones for {dtype} on {device.type}"
    logger.warning("Using the slower PyTorch kernels, with the same guarantee: %s", reason)
    return TorchKernels()
