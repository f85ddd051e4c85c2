"""The benchmark is fair only if its contenders compute the same thing."""

import copy

import pytest
import torch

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
    opacus_step(model, batch, CPU, noise_multiplier=0)(64)
    [gradient] = seen
    assert relative_error(gradient * len(batch), take_gradient(learner)) < 1e-4
