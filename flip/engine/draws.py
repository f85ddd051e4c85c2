"""Adds Gaussian draws to any flat tensor, through the update kernel of whichever back end is in use."""

import secrets

from torch import Tensor

from flip.kernels.interface import Kernels, Noise, Update

# A key gives the same draw only as long as this stays the same, and saved noise streams rely on that.
PIECE = 1 << 20


def new_key() -> bytes:
    return secrets.token_bytes(32)


def add_draws(target: Tensor, draws: list[tuple[float, bytes]], *, std: float, kernels: Kernels) -> None:
    """For each coefficient and key, add that multiple of the key's draw, whose deviation is `std`."""
    zeros = target.new_zeros(min(PIECE, len(target)))
    for number, piece in enumerate(target.split(PIECE)):
        for coefficient, key in draws:
            step = Update(gradient_scale=1, weight_scale=1, step_size=-coefficient)
            noise = Noise(std=std, key=key, nonce=number.to_bytes(12, "little"))
            kernels.update(piece, zeros[: len(piece)], [], step, noise)
