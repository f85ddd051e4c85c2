"""Keeps all trained tensors in one flat buffer, so that noise and the optimiser are one pass over memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flip.errors import InputError


@dataclass(frozen=True)
class Slot:
    """A tensor and the place where its gradient is summed, both views of the flat buffers."""

    value: Tensor
    grad: Tensor


class FlatParameters:
    """Moves a model's tensors into the flat buffer, in the order given; the model goes on using them there."""

    def __init__(self, model: nn.Module, order: Sequence[Tensor], device: torch.device) -> None:
        _check_each_is_used_once(model, order)
        self.values = torch.empty(sum(map(torch.numel, order)), dtype=order[0].dtype, device=device)
        self.gradient = torch.zeros_like(self.values)
        for parameter, home in zip(order, self.values.split(list(map(torch.numel, order))), strict=True):
            # Autograd must never form a weight gradient, which would be unclipped.
            parameter.requires_grad_(False)
            parameter.data = home.view_as(parameter).copy_(parameter)
        model.to(device)
        self.named: dict[str, Tensor] = {name: tensor.data for name, tensor in model.named_parameters()}

    def slot(self, *neighbours: Tensor) -> Slot:
        """One tensor, or several that are next to each other in the buffer, stacked along their first axis."""
        start = stop = int(neighbours[0].storage_offset())
        for tensor in neighbours:
            if tensor.data_ptr() != self.values[stop:].data_ptr():
                raise ValueError("only neighbours in the flat buffer can share a slot")
            stop += tensor.numel()
        shape = (-1, *neighbours[0].shape[1:])
        return Slot(self.values[start:stop].view(shape), self.gradient[start:stop].view(shape))

    def load(self, weights: Mapping[str, Tensor]) -> None:
        if shapes_of(weights) != shapes_of(self.named):
            raise ValueError("the weights do not have this model's tensor names and shapes")
        for name, tensor in self.named.items():
            tensor.copy_(weights[name])

    def snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.named.items()}


def shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _check_each_is_used_once(model: nn.Module, order: Sequence[Tensor]) -> None:
    """A tensor outside the norm rules, or in two of them, would escape the clip norm."""
    covered = set(map(id, order))
    seen: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) not in covered:
            raise InputError(f"model has a tensor with no per-example norm rule, {name}: choose another model")
        if (first := seen.setdefault(id(parameter), name)) != name:
            raise InputError(f"model ties {name} to {first}, which flip cannot clip: choose another model")
