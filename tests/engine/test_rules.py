import numpy as np
import pytest
import torch

from flip.engine.packing import Rows
from flip.engine.parameters import Slot
from flip.engine.rules import Linear, linear_gradients
from tests.models import CPU

WIDTH = 96


def linear_norms(inputs, grads, length, kernels):
    """flip's squared norms and the true ones, for examples of one length."""
    layer = Linear(*(Slot(torch.zeros(shape), torch.zeros(shape)) for shape in [(WIDTH, WIDTH), (WIDTH,)]))
    rows = Rows(np.full(len(inputs), length), CPU)
    norms = torch.zeros(len(inputs), dtype=torch.float64)
    for gradients in linear_gradients(layer, inputs.flatten(0, 1), grads.flatten(0, 1), rows, kernels):
        gradients.add_squared_norms(norms)
    inputs, grads = inputs.double(), grads.double()
    return norms, (grads.mT @ inputs).square().sum((1, 2)) + grads.sum(1).square().sum(1)


@pytest.mark.parametrize("length", [2, 16, 47])
@pytest.mark.parametrize("gap", [1, 0.3, 0.1, 3e-2, 1e-3, 1e-4, 1e-6])
def test_a_norm_is_not_too_low_when_rows_cancel(gap, length, kernels):
    """Nearly equal inputs under gradients that sum to zero: the Gram form alone gives anything down to 0."""
    inputs = torch.randn(200, 1, WIDTH) + gap * torch.randn(200, length, WIDTH)
    grads = torch.randn(200, length, WIDTH)
    norms, true = linear_norms(inputs, grads - grads.mean(1, keepdim=True), length, kernels)
    assert (norms / true).min() > 1 - 1e-6
    assert (norms / true).max() < 1 + 1e-3


def test_rows_must_be_sorted():
    with pytest.raises(ValueError, match="sorted"):
        Rows(np.array([3, 2]), CPU)
