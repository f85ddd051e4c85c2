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
