"""The optimiser's settings, apart from the optimiser so that reading a configuration needs no torch."""

from dataclasses import dataclass
from typing import Literal

OptimizerName = Literal["adam", "sgd"]


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """These only post-process the noisy gradient, so they cannot change the guarantee."""

    name: OptimizerName
    learning_rate: float
    momentum: float  # for Adam, the decay of its first moment
    weight_decay: float  # decoupled, as in AdamW
    keep_moments: bool = False  # from one round to the next


def default_learning_rate(name: OptimizerName, *, width: int, private: bool) -> float:
    """A starting point. Private Adam gets 3e-3 at the 2-layer BERT's width and 2e-4 at bert-base's.

    Noise inflates Adam's second moment and clipping shrinks SGD's gradient, so private runs take larger rates.
    """
    with_privacy, without = (3e-3, 5e-4) if name == "adam" else (1.0, 0.02)
    return float(f"{(with_privacy if private else without) * (128 / max(width, 128)) ** 1.5:.1e}")
