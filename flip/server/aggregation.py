"""FedAvg, taking one update at a time so that memory does not grow with the number of clients."""

import torch

from flip.engine.parameters import shapes_of
from flip.errors import Divergence, RunError
from flip.wire import Weights


class FederatedAverage:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._sums = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        self._examples = 0

    def add(self, update: Weights, *, examples: int, sender: str) -> None:
        """A bad update changes nothing."""
        if shapes_of(update) != shapes_of(self._weights):
            raise RunError(f"{sender}: its update does not have the model's shape")
        if not all(tensor.isfinite().all() for tensor in update.values()):
            raise Divergence(f"{sender}: its update is")
        for name, total in self._sums.items():
            total.add_(update[name], alpha=examples)
        self._examples += examples

    def result(self) -> Weights:
        """The weights, moved by the mean of the updates weighted by declared size."""
        return {name: self._weights[name].add(total, alpha=1 / self._examples) for name, total in self._sums.items()}
