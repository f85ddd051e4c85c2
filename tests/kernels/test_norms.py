"""Each kernel against the gradient itself, written out in float64."""

import pytest
import torch

from flip.kernels.build import build_cpu_library
from flip.kernels.native import NativeKernels

LENGTHS = [1, 1, 2, 3, 4, 15, 16, 17, 17, 70]
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0)


def by_example(*matrices):
    return zip(*(matrix.double().split(LENGTHS) for matrix in matrices), strict=True)


@pytest.mark.parametrize(("input_width", "output_width"), [(1, 1), (7, 33), (128, 2), (1030, 515)])
@pytest.mark.parametrize("bias", [True, False])
def test_gram_norms(kernels, input_width, output_width, bias):
    inputs, grads = torch.randn(sum(LENGTHS), input_width), torch.randn(sum(LENGTHS), output_width)
    with_bias = torch.cat([inputs, torch.ones(len(inputs), int(bias))], dim=1)
    norms, ceilings = kernels.gram_norms(inputs, grads, OFFSETS, bias)
    for norm, ceiling, (a, g) in zip(norms, ceilings, by_example(with_bias, grads), strict=True):
        assert float(ceiling) == pytest.approx(float(a.norm(dim=1) @ g.norm(dim=1)) ** 2, rel=1e-6)
        assert abs(norm - (g.T @ a).square().sum()) < 1e-6 * ceiling


@pytest.mark.parametrize("padding_id", [-1, 2])
def test_embedding_norms(kernels, padding_id):
    ids, grads = torch.randint(6, (sum(LENGTHS),)), torch.randn(sum(LENGTHS), 19)
    expected = [
        sum(g[own == row].sum(0).square().sum() for row in range(6) if row != padding_id)
        for own, g in by_example(ids, grads)
    ]
    ceilings = [
        sum(g[own == row].norm(dim=1).sum().square() for row in range(6) if row != padding_id)
        for own, g in by_example(ids, grads)
    ]
    actual = kernels.embedding_norms(ids, grads, OFFSETS, padding_id)
    torch.testing.assert_close(actual, (torch.stack(expected), torch.stack(ceilings)), rtol=1e-6, atol=0)


def test_layer_norm_grads(kernels):
    inputs, grads = torch.randn(2, sum(LENGTHS), 19)
    _, means, inverse_deviations = torch.native_layer_norm(inputs, [19], None, None, 1e-5)
    layer = torch.nn.LayerNorm(19).double()
    expected = [
        torch.cat(torch.autograd.grad(layer(x), [layer.weight, layer.bias], g)) for x, g in by_example(inputs, grads)
    ]
    actual = kernels.layer_norm_grads(inputs, means, inverse_deviations, grads, OFFSETS)
    torch.testing.assert_close(actual, torch.stack(expected).float())


@pytest.mark.parametrize("inputs", [torch.ones(4, 3).double(), torch.ones(3, 4).T, torch.ones(3, 3)])
def test_the_binding_refuses_what_c_would_misread(inputs):
    with pytest.raises(ValueError, match="the kernel needs"):
        NativeKernels(build_cpu_library()).gram_norms(inputs, torch.ones(4, 2), torch.tensor([0, 4]))
