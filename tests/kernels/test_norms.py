"""Each kernel against the gradient itself, written out in float64, at lengths and widths that no tile divides."""

import math

import pytest
import torch
from torch.nn import functional

from flip.kernels.build import build_cpu_library
from flip.kernels.interface import Margins
from flip.kernels.native import NativeKernels

SHORT = [1, 1, 2, 3, 4, 15, 16, 17, 17, 33, 70]
LONG = [1, 63, 64, 65, 131]
NO_MARGINS = Margins(cancellation_limit=1e-3, gram_rounding=0.0, sum_rounding=0.0)


class Case:
    """Runs a kernel on its device, from tensors on the CPU."""

    def __init__(self, kernels, dtype, lengths=SHORT):
        self.kernels, self.dtype, self.lengths = kernels, dtype, lengths
        self.offsets = torch.tensor([0, *lengths]).cumsum(0)
        self.owners = torch.repeat_interleave(torch.tensor(lengths))

    def rows(self, width):
        return torch.randn(sum(self.lengths), width).to(self.dtype)

    def by_example(self, *matrices):
        return zip(*(matrix.double().split(self.lengths) for matrix in matrices), strict=True)

    def run(self, name, *arguments):
        def move(value, device):
            if isinstance(value, tuple) and not isinstance(value, Margins):
                return tuple(move(each, device) for each in value)
            return value.to(device) if isinstance(value, torch.Tensor) else value

        moved = move(arguments, self.kernels.device)
        result = getattr(self.kernels, name)(*moved)
        for original, changed in zip(arguments, moved, strict=True):
            if isinstance(original, torch.Tensor):
                original.copy_(changed)
        return move(result, "cpu")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def case(request, any_kernels):
    """The CPU library takes no bfloat16, so its turn goes to longer examples."""
    if request.param not in getattr(any_kernels, "matrix_types", [request.param]):
        return Case(any_kernels, torch.float32, LONG)
    return Case(any_kernels, request.param)


def linear_truth(case, inputs, grads, bias):
    """Squared norms and their ceilings."""
    pairs = list(case.by_example(functional.pad(inputs, (0, int(bias)), value=1), grads))
    norms = torch.stack([(g.T @ a).square().sum() for a, g in pairs])
    return norms, torch.stack([(a.norm(dim=1) @ g.norm(dim=1)).square() for a, g in pairs])


def check_gram_norms(case, widths, bias):
    inputs, grads = map(case.rows, widths)
    true_norms, true_ceilings = linear_truth(case, inputs, grads, bias)
    norms, ceilings = case.run("gram_norms", inputs, grads, case.offsets, bias)
    tolerance = 1e-6 if case.dtype == torch.float32 else 1e-5  # tensor cores round towards zero
    torch.testing.assert_close(ceilings, true_ceilings, rtol=tolerance, atol=0)
    assert ((norms - true_norms).abs() < tolerance * true_ceilings).all()


@pytest.mark.parametrize(
    ("lengths", "widths", "bias"),
    [(SHORT, (1, 1), True), (SHORT, (7, 33), False), (SHORT, (530, 128), True), (LONG, (72, 65), False)],
)
def test_gram_norms(case, lengths, widths, bias):
    check_gram_norms(Case(case.kernels, case.dtype, lengths), widths, bias)


@pytest.mark.parametrize(("widths", "bias"), [((1, 1), True), ((64, 8), True), ((129, 70), False), ((7, 136), True)])
def test_norms_from_the_product(case, widths, bias):
    case = Case(case.kernels, case.dtype, LONG)
    inputs, grads = map(case.rows, widths)
    norms, ceilings = linear_truth(case, inputs, grads, bias)
    totals, margins = torch.ones_like(norms), NO_MARGINS._replace(sum_rounding=0.01)
    case.run("add_linear_norms", totals, inputs, grads, case.offsets, bias, None, margins)
    torch.testing.assert_close(totals, 1 + (norms.sqrt() + 0.01 * ceilings.sqrt()).square(), rtol=1e-5, atol=0)


def test_a_gram_result_is_used_unless_it_has_cancelled(case):
    inputs, grads = case.rows(9), case.rows(5)
    expected, _ = linear_truth(case, inputs, grads, True)
    gram = torch.tensor([[7, 1e-2, -3, 5], [10, 100, 100, 20]], dtype=torch.float64)
    expected[0], expected[3] = 7 + 1, 5 + 2
    totals, margins = torch.zeros_like(expected), NO_MARGINS._replace(gram_rounding=0.1)
    case.run("add_linear_norms", totals, inputs, grads, case.offsets, True, tuple(gram), margins)
    torch.testing.assert_close(totals, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("padding_id", "width", "ids"), [(-1, 19, 6), (2, 1032, 40)])
def test_embedding_norms(case, padding_id, width, ids):
    tokens, grads = torch.randint(ids, case.owners.shape), case.rows(width)
    groups = [[g[own == id] for id in range(ids) if id != padding_id] for own, g in case.by_example(tokens, grads)]
    norms = torch.stack([sum(rows.sum(0).square().sum() for rows in each) for each in groups])
    ceilings = torch.stack([sum(rows.norm(dim=1).sum().square() for rows in each) for each in groups])
    actual = case.run("embedding_norms", tokens, grads, case.offsets, padding_id)
    torch.testing.assert_close(actual, (norms, ceilings), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("padding_id", "width", "ids"), [(-1, 19, 1), (2, 130, 4), (0, 8, 300)])
def test_embedding_sums(case, padding_id, width, ids):
    tokens, grads, table = torch.randint(ids, case.owners.shape), case.rows(width), torch.randn(ids, width)
    factors = torch.rand(len(case.lengths)).index_fill_(0, torch.tensor(2), 0)
    one_hot = functional.one_hot(tokens, ids) * (tokens != padding_id)[:, None] * factors[case.owners, None].double()
    expected = table + one_hot.T @ grads.double()
    grads[case.owners == 2] = math.nan
    case.run("add_embedding_grads", table, tokens, grads, factors, case.owners, padding_id)
    torch.testing.assert_close(table, expected.float())


def check_layer_norm_grads(case, width):
    inputs, grads = case.rows(width), case.rows(width)
    _, means, inverse_deviations = torch.native_layer_norm(inputs.float(), [width], None, None, 1e-5)
    layer = torch.nn.LayerNorm(width).double()
    expected = [
        torch.cat(torch.autograd.grad(layer(x), [*layer.parameters()], g)) for x, g in case.by_example(inputs, grads)
    ]
    actual = case.run("layer_norm_grads", inputs, means, inverse_deviations, grads, case.offsets)
    torch.testing.assert_close(actual, torch.stack(expected).float(), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("width", [19, 264])
def test_layer_norm_grads(case, width):
    check_layer_norm_grads(case, width)


@pytest.mark.parametrize(
    ("width", "scale", "sums"), [(19, True, True), (264, False, True), (8, True, False), (3, False, False)]
)
def test_weighed_rows(case, width, scale, sums):
    matrix, totals = case.rows(width), torch.ones(width)
    factors = torch.rand(len(case.lengths)).index_fill_(0, torch.tensor(3), 0)
    row_factors = factors[case.owners, None].double()
    expected, expected_totals = (
        matrix * (row_factors if scale else row_factors.sign()),
        1 + (matrix * row_factors).sum(0),
    )
    matrix[case.owners == 3] = math.nan
    actual = case.run("weigh_rows", matrix, factors, case.owners, totals if sums else None, scale)
    torch.testing.assert_close(actual.double(), expected, rtol=0.501 * torch.finfo(case.dtype).eps, atol=0)
    if sums:
        torch.testing.assert_close(totals, expected_totals.float())


def test_squares(any_kernels):
    grads, totals = torch.randn(7, 261), torch.ones(7, dtype=torch.float64)
    Case(any_kernels, torch.float32).run("add_squares", totals, grads)
    torch.testing.assert_close(totals, 1 + grads.double().square().sum(1), rtol=1e-6, atol=0)


def test_clip_factors(any_kernels):
    squared_norms = torch.tensor([0, 0.25, 16, math.inf, math.nan, -1, 1e80] * 19, dtype=torch.float64)
    factors = Case(any_kernels, torch.float32).run("clip_factors", squared_norms, 2.0, 1.25, torch.float32)
    assert factors.tolist() == pytest.approx([1, 1, 2 / 5.000001, 0, 0, 0, 0] * 19, rel=1e-7, abs=0)


@pytest.mark.parametrize(
    "inputs", [torch.ones(4, 3).double(), torch.ones(3, 4).T, torch.ones(3, 3), torch.ones(4, 3, device="meta")]
)
def test_the_binding_refuses_what_c_would_misread(inputs):
    with pytest.raises(ValueError, match="the kernel needs"):
        NativeKernels(build_cpu_library()).gram_norms(inputs, torch.ones(4, 2), torch.tensor([0, 4]))


def test_the_cpu_library_refuses_offsets_beyond_the_rows():
    with pytest.raises(RuntimeError, match="bad argument"):
        NativeKernels(build_cpu_library()).gram_norms(torch.ones(4, 3), torch.ones(4, 2), torch.tensor([0, 5]))
