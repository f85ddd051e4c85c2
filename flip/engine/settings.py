"""The optimiser's settings, apart from the optimiser so that reading a configuration needs no torch."""

from dataclasses import dataclass
from typing import Literal

from flip.engine.recipe import TrainMode

AlgorithmName = Literal["fedavg", "fedsgd"]
OptimizerName = Literal["adam", "sgd"]
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """These only post-process the noisy gradient, so they cannot change the guarantee."""

    name: OptimizerName
    learning_rate: float
    momentum: float  # for Adam, the decay of its first moment
    weight_decay: float  # decoupled, as in AdamW
    keep_moments: bool = False  # from one round to the next


# Private Adam's rate at width 128, and the power of the width by which it falls.
_RATES: dict[TrainMode, tuple[float, float]] = {
    "full": (3e-3, 1.5),
    "lora": (1e-2, 0.75),
    "bias": (1e-2, 0.5),
    "head": (3e-2, 0),
}


def default_learning_rate(name: OptimizerName, train: TrainMode = "full", *, width: int, private: bool) -> float:
    """Noise inflates Adam's second moment and clipping shrinks SGD's gradient, so private runs take larger rates."""
    rate, power = _RATES[train]
    with_privacy, without = (rate, rate / 6) if name == "adam" else (1.0, 0.02)
    return two_digits((with_privacy if private else without) * (128 / max(width, 128)) ** power)


def two_digits(value: float) -> float:
    """Chosen settings are printed as flags, so they are kept short."""
    return float(f"{value:.1e}")
