"""FedAvg, taking one update at a time so that memory does not grow with the number of clients."""

import torch

from flip.errors import RunError
from flip.protocol.messages import NOT_FINITE, Weights, check_tensors


class NotFinite(RunError):
    """If too many updates are, training has diverged."""


class FederatedAverage:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._sums = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        self._examples = 0

    def add(self, update: Weights, *, examples: int) -> None:
        """A bad update changes nothing."""
        if fault := check_tensors(update, like=self._weights):
            raise (NotFinite if fault == NOT_FINITE else RunError)(f"its update {fault}")
        for name, total in self._sums.items():
            total.add_(update[name], alpha=examples)
        self._examples += examples

    def result(self) -> Weights:
        """The weights, moved by the mean of the updates weighted by declared size."""
        return {name: self._weights[name].add(total, alpha=1 / self._examples) for name, total in self._sums.items()}
