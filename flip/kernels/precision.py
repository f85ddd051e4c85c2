"""Keeps torch's own products at the precision that the margins for rounding assume."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """A caller's TF32 or autocast setting, or partial sums in bfloat16, could round by far more than the margins."""
    with ExitStack() as stack:

        def change(settings: object, name: str, value: object) -> None:
            stack.callback(setattr, settings, name, getattr(settings, name))
            setattr(settings, name, value)

        backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
        change(backend.matmul, "fp32_precision", "ieee")
        if device.type == "cuda":
            change(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
            # Not cuDNN's attention: it plans anew for every shape, and every draw has its own.
            stack.enter_context(
                sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
            )
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
