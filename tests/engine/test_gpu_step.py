"""The step as a GPU takes it, through the real bindings: on the emulated kernels, and on a card if there is one."""

import copy
import ctypes
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flip.engine.collectors import ClippedSum
from flip.engine.learner import BackpropLearner
from flip.engine.packing import Rows
from flip.engine.parameters import Slot
from flip.engine.rules import Linear, linear_gradients
from flip.engine.settings import OptimizerSettings
from flip.engine.trainer import Trainer
from flip.errors import RunError
from flip.kernels.cuda import CudaKernels
from flip.kernels.ops import SCHEMAS
from tests.models import (
    CPU,
    clipped_sum,
    flatten,
    loop_over_stock_model,
    private_plan,
    random_examples,
    relative_error,
    small_decoder,
    small_model,
    take_gradient,
)

LENGTHS = [5, 1, 40, 13, 5, 17, 2, 12, 9, 30]
ADAM = OptimizerSettings(name="adam", learning_rate=0.01, momentum=0.9, weight_decay=0.1)
MODELS = {
    "bert": small_model,
    "roberta": lambda: small_model("roberta"),
    "gpt2": lambda: small_decoder("gpt2", next_token=True),
    "llama": lambda: small_decoder("llama", pad_token_id=0),
}


def learner_on(kernels, model, token_budget=150, **options):
    return BackpropLearner(copy.deepcopy(model), kernels.device, token_budget, kernels, **options)


def trainer_for(learner, examples):
    plan = private_plan(examples=len(examples), batch_size=len(examples), noise_multiplier=0.01)
    return Trainer(learner, examples, plan, ADAM, steps_taken=0)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if not op.is_view:
            self.counts[op.name()] += 1
        return op(*arguments, **options or {})


@pytest.mark.parametrize("clipping", ["global", "per-layer"])
def test_whole_steps_agree_with_the_cpu_engine(clipping, cuda_kernels, monkeypatch):
    model, examples = small_model(), random_examples(LENGTHS)
    monkeypatch.setattr("flip.engine.trainer.new_key", lambda: bytes(range(32)))
    # A last bit would tip a few values over to the grid's next step.
    monkeypatch.setattr("flip.engine.trainer.grid_for", lambda _: 0.0)
    moves = []
    for learner in (
        BackpropLearner(copy.deepcopy(model), CPU, clipping=clipping),
        learner_on(cuda_kernels, model, clipping=clipping),
    ):
        trainer = trainer_for(learner, examples)
        with Ops() as ops:
            trainer.step()
            trainer.step()
        moves.append(flatten(learner.parameters.snapshot()) - flatten(dict(model.named_parameters())).detach())
    assert relative_error(*moves) < 1e-4
    assert {name for name in ops.counts if name.startswith("flip::")} == {f"flip::{name}" for name in SCHEMAS}


@pytest.mark.parametrize("family", MODELS)
def test_the_clipped_sum_equals_a_loop_over_the_stock_model(family, cuda_kernels):
    model, examples = MODELS[family](), random_examples(LENGTHS[2:])
    expected, clip_norm = loop_over_stock_model(model, examples)
    assert relative_error(clipped_sum(learner_on(cuda_kernels, model), examples, clip_norm), expected) < 2e-5


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_bfloat16_stays_near_the_true_sums(family, cuda_kernels):
    model, examples = MODELS[family](), random_examples(LENGTHS[2:])
    expected, clip_norm = loop_over_stock_model(model, examples)
    reduced, full = (learner_on(cuda_kernels, model, precision=each) for each in ("bf16", "fp32"))
    assert 1e-4 < relative_error(clipped_sum(reduced, examples, clip_norm), expected) < 0.08
    for learner in (reduced, full):
        learner.add_gradients(examples)
    assert 1e-4 < relative_error(take_gradient(reduced), take_gradient(full)) < 0.08


@pytest.mark.parametrize("clipping", ["global", "per-layer"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_in_bfloat16_no_example_exceeds_the_clip_norm(family, clipping, cuda_kernels):
    learner = learner_on(cuda_kernels, MODELS[family](), precision="bf16", clipping=clipping)
    for length in (2, 7, 16, 45):
        assert 0.9e-2 < clipped_sum(learner, random_examples([length], seed=length), 1e-2).norm() <= 1e-2


@pytest.mark.parametrize("added", [26, 60], ids=["a new length", "a new longest"])
def test_in_bfloat16_adding_an_example_leaves_the_others_terms_alone(added, cuda_kernels):
    """Labels close to the predictions make the gradients' very directions depend on rounding."""
    model, examples = small_model(labels=1), random_examples([9, 13, 20, 31] * 4 + [added], labels=1)
    learner = learner_on(cuda_kernels, model, precision="bf16", token_budget=400)
    examples.labels[:-1] = learner.predict(examples)[:-1, 0] + 0.02
    whole, others, own = (
        clipped_sum(learner, examples.select(np.arange(17)[part]), 0.1) for part in np.s_[:, :16, 16:]
    )
    assert (whole - others - own).norm() < 1e-4 * 0.1
    assert learner.precision_in_use(private=True) == "bf16"


def test_where_neighbours_change_an_examples_rounding_private_steps_run_in_float32(monkeypatch, caplog):
    linear = torch.nn.functional.linear

    def split_for_few_rows(inputs, weight, bias):
        if len(inputs) > 40:
            return linear(inputs, weight, bias)
        return linear(inputs[:, :8], weight[:, :8], bias) + linear(inputs[:, 8:], weight[:, 8:])

    model, examples = small_model(), random_examples(LENGTHS)
    expected, clip_norm = loop_over_stock_model(model, examples)
    monkeypatch.setattr(torch.nn.functional, "linear", split_for_few_rows)
    learner = BackpropLearner(model, CPU, token_budget=200, precision="bf16")
    assert relative_error(clipped_sum(learner, examples, clip_norm), expected) < 1e-5
    assert "Private steps run in fp32" in caplog.text
    assert [learner.precision_in_use(private) for private in (True, False)] == ["fp32", "bf16"]


@pytest.mark.parametrize(("capability", "notices"), [((7, 5), 0), ((8, 0), 1)])
def test_an_fp32_run_on_a_card_with_bfloat16_says_so_once(capability, notices, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "the card")
    learner, nothing = BackpropLearner(small_model(), CPU), random_examples([])
    learner._device = torch.device("cuda", 50 + notices)  # an empty batch never reaches it
    for _ in range(2):
        learner.add_clipped_gradients(nothing, clip_norm=1.0)
    assert caplog.text.count("--precision bf16") == notices
    assert learner.precision_in_use(private=True) == "fp32"


def zero_layer(kernels, input_width, output_width):
    shapes = [(output_width, input_width), (output_width,)]
    return Linear(*(Slot(*torch.zeros(2, *shape, device=kernels.device)) for shape in shapes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("length", [1, 8, 60], ids=["one row", "gram", "product"])
def test_scaled_rows_that_round_upwards_or_cancel_stay_within_the_clip_norm(length, dtype, cuda_kernels):
    """Equal values all round the same way, and huge rows that sum to nothing leave little but their rounding."""
    rows = Rows(np.array([length]), cuda_kernels.device, on_gpu=True)
    for number in range(24):
        inputs, grads = torch.ones(length, 96), torch.full((length, 96), 1 + number / 32)
        if number % 2:
            noise = torch.randn(length, 96)
            inputs, grads = torch.randn(96) + noise / 3**number, grads + 2**number * (noise - noise.mean(0))
        layer, collector = (
            zero_layer(cuda_kernels, 96, 96),
            ClippedSum(rows, cuda_kernels, clip_norm=1.0, dtype=torch.float32),
        )
        collector.linear(layer, rows, grads.to(rows.device, dtype), inputs.to(rows.device, dtype))
        collector.accumulate()
        assert 0 < torch.cat([layer.weight.grad.flatten(), layer.bias.grad]).double().norm() <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("gap", [1, 0.1, 3e-2, 1e-3, 1e-6])
def test_a_norm_is_not_too_low_when_rows_cancel(gap, dtype, cuda_kernels):
    inputs, grads = torch.randn(10, 1, 96) + gap * torch.randn(10, 16, 96), torch.randn(10, 16, 96)
    inputs, grads = (each.to(cuda_kernels.device, dtype) for each in (inputs, grads - grads.mean(1, keepdim=True)))
    rows = Rows(np.full(10, 16), cuda_kernels.device, on_gpu=True)
    norms = torch.zeros(10, dtype=torch.float64, device=rows.device)
    [gradients] = linear_gradients(
        zero_layer(cuda_kernels, 96, 96), inputs.flatten(0, 1), grads.flatten(0, 1), rows, cuda_kernels
    )
    gradients.add_squared_norms(norms)
    inputs, grads = inputs.double(), grads.double()
    assert (norms >= (grads.mT @ inputs).square().sum((1, 2)) + grads.sum(1).square().sum(1)).all()


@pytest.mark.parametrize("clipping", ["global", "per-layer"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_an_example_with_no_finite_norm_adds_zero(family, clipping, cuda_kernels):
    """Only the longest example reaches the poisoned position."""
    model, examples = MODELS[family](), random_examples([1, 2, 3, 5, 22, 23, 40])
    positions = model.bert.embeddings.position_embeddings if family == "bert" else model.transformer.wpe
    positions.weight.data[30] = float("nan")
    learner, others = learner_on(cuda_kernels, model, clipping=clipping), examples.select(np.arange(6))
    assert relative_error(clipped_sum(learner, examples, 1.0), clipped_sum(learner, others, 1.0)) < 1e-5


@pytest.mark.parametrize("options", [{}, {"clipping": "per-layer", "precision": "bf16"}], ids=["global", "per-layer"])
@pytest.mark.parametrize("family", MODELS)
def test_a_step_reads_nothing_from_the_device(family, options, emulated, monkeypatch):
    """Meta tensors have no values, so anything that would wait for a GPU's fails on them."""
    meta = torch.device("meta")
    monkeypatch.setattr("flip.engine.learner.norms_ignore_neighbours", lambda *_: True)  # done once, not in every step
    learner = BackpropLearner(MODELS[family]().to(meta), meta, kernels=CudaKernels(emulated.library, meta), **options)
    with Ops() as ops:
        trainer_for(learner, random_examples(LENGTHS)).step()
    assert ops.counts["flip::add_linear_norms"] >= 9


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_step_never_waits_for_the_gpu(gpu):
    for model, precision in product(MODELS.values(), ["fp32", "bf16"]):
        trainer = trainer_for(learner_on(gpu, model(), precision=precision), random_examples(LENGTHS))
        trainer.step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_launches_do_not_grow_with_the_number_of_distinct_lengths(family, emulated):
    learner = learner_on(emulated, MODELS[family](), token_budget=1000)
    launches = ctypes.c_long.in_dll(ctypes.CDLL(emulated.library), "emulated_launches")
    counts = []
    for lengths in ([9, 20, 45] * 2, range(1, 46, 2)):
        before = launches.value
        with Ops() as ops:
            learner.add_clipped_gradients(random_examples(lengths), clip_norm=1.0)
        counts.append((ops.counts, launches.value - before))
    assert counts[0] == counts[1]
    assert counts[0][1] > 0


def run_out_of_memory(learner, monkeypatch, when):
    """Fails among a micro-batch's sums, so that part of it is already in the gradient."""
    add_embedding_grads, calls = learner.kernels.add_embedding_grads, []

    def failing(table, ids, *others):
        add_embedding_grads(table, ids, *others)
        calls.append(len(ids))
        if when(calls):
            assert learner.parameters.gradient.any()
            raise torch.OutOfMemoryError

    monkeypatch.setattr(learner.kernels, "add_embedding_grads", failing)


@pytest.mark.parametrize("clipping", ["global", "per-layer"])
def test_running_out_of_memory_in_mid_batch_counts_no_example_twice(clipping, cuda_kernels, monkeypatch, caplog):
    learner = learner_on(cuda_kernels, small_model(), clipping=clipping, token_budget=100)
    examples = random_examples(LENGTHS)
    expected = clipped_sum(learner, examples, 1.0)
    run_out_of_memory(learner, monkeypatch, when=lambda calls: len(calls) == 5)  # in the second micro-batch
    assert relative_error(clipped_sum(learner, examples, 1.0), expected) < 1e-5
    assert learner.token_budget == 50
    assert "token budget of 50" in caplog.text


def test_an_example_that_cannot_fit_is_an_error_and_leaves_nothing(kernels, monkeypatch):
    learner = BackpropLearner(small_model(), CPU, kernels=kernels)
    run_out_of_memory(learner, monkeypatch, when=lambda calls: calls[-1] >= 40)
    with pytest.raises(RunError, match="too little memory for one example"):
        learner.add_clipped_gradients(random_examples(LENGTHS), clip_norm=1.0)
    assert not learner.parameters.gradient.any()
