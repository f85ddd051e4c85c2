"""The benchmark is fair only if its contenders compute the same thing."""

import copy
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from experiments import bench_step, gpu_check
from experiments.contenders import CLIP_NORM, opacus_step
from flip.engine.learner import BackpropLearner
from tests.models import CPU, flatten, random_examples, relative_error, small_model, take_gradient


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_in_micro_batches_forms_flips_clipped_sum(monkeypatch):
    pytest.importorskip("opacus")
    model, batch = small_model(), random_examples([4, 9, 9, 15, 30, 31])
    batch.tokens[batch.tokens == 0] = 1  # Opacus counts the padding row in its norms
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    learner = BackpropLearner(copy.deepcopy(model), CPU)
    learner.add_clipped_gradients(batch, clip_norm=CLIP_NORM)

    seen = []
    monkeypatch.setattr(
        torch.optim.Adam,
        "step",
        lambda *_: seen.append(flatten({name: each.grad for name, each in model.named_parameters()})),
    )
    opacus_step(model, batch, CPU, "fp32", noise_multiplier=0)(64)
    [gradient] = seen
    assert relative_error(gradient * len(batch), take_gradient(learner)) < 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_gpu_check_says_that_there_is_no_gpu_and_fails():
    command = ["make", "gpu-check", f"PYTHON={sys.executable}"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert result.returncode
    assert "needs a GPU" in result.stderr


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_gpu_checks_table_has_a_row_for_every_step(monkeypatch, capsys):
    pytest.importorskip("opacus")
    for name, size in bench_step.MODELS.items():
        tiny = replace(
            size, layers=1, width=64, vocabulary=100, batches={"short": (2, 2), "long": (2, 2)}, long_length=(5, 5)
        )
        monkeypatch.setitem(bench_step.MODELS, name, tiny)
    monkeypatch.setattr(gpu_check, "REPEATS", 1)
    monkeypatch.setattr(bench_step, "fastest_budget", lambda *_: 8)
    monkeypatch.setattr(bench_step, "peaks_of", lambda _, names, __: dict.fromkeys(names, 1.0))
    assert gpu_check.benchmark("cpu")
    rows = re.findall(r"^\| (bert-base|gpt2), .*?\| ([^(|]+)", capsys.readouterr().out, re.MULTILINE)
    assert [step.strip() for model, step in rows if model == "bert-base"] == 3 * list(bench_step.CONTENDERS)
    assert sum(model == "gpt2" for model, _ in rows) == len(bench_step.CONTENDERS) - 1
