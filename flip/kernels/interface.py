"""What every set of kernels offers. The rows of example i are offsets[i] to offsets[i + 1]."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import Tensor

Backend = Literal["cpu", "torch"]


@dataclass(frozen=True, kw_only=True)
class Noise:
    """One Gaussian value for every coordinate, from ChaCha20. Never use a key and nonce twice."""

    std: float
    key: bytes = field(repr=False)
    nonce: bytes = bytes(12)

    def __post_init__(self) -> None:
        if (len(self.key), len(self.nonce)) != (32, 12):
            raise ValueError("ChaCha20 takes a 32-byte key and a 12-byte nonce")


@dataclass(frozen=True, kw_only=True)
class Update:
    """The coefficients of one optimiser step. A moment that is not kept drops out of the last line.

    noisy   = (gradient + noise) * gradient_scale
    first   = first_decay * first + first_gain * noisy
    second  = second_decay * second + second_gain * noisy^2
    weights = weight_scale * weights - step_size * first / (sqrt(second * second_correction) + stabiliser)
    """

    gradient_scale: float
    weight_scale: float
    step_size: float
    first_decay: float = 0.0
    first_gain: float = 1.0
    second_decay: float = 0.0
    second_gain: float = 1.0
    second_correction: float = 1.0
    stabiliser: float = 0.0


class Kernels(Protocol):
    backend: Backend

    def update(
        self, weights: Tensor, gradient: Tensor, moments: list[Tensor], update: Update, noise: Noise | None
    ) -> None:
        """Add noise, step and clear the gradient. All tensors are flat; there are up to two moments."""

    def gram_norms(
        self, inputs: Tensor, output_grads: Tensor, offsets: Tensor, bias: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Each example's squared norm for a linear layer, and what it would be if no rows cancelled."""

    def embedding_norms(
        self, ids: Tensor, output_grads: Tensor, offsets: Tensor, padding_id: int
    ) -> tuple[Tensor, Tensor]:
        """The same for an embedding table whose row `padding_id` gets no gradient."""

    def layer_norm_grads(
        self, inputs: Tensor, means: Tensor, inverse_deviations: Tensor, output_grads: Tensor, offsets: Tensor
    ) -> Tensor:
        """A row for each example: its gradient for a LayerNorm's weight, then for the bias."""
