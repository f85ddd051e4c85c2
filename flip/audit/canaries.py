"""Trains on canaries with the engine that clients use, and records every noisy gradient.

The model is a linear head on a frozen encoder that has no blocks. A canary's features are a unit vector of its own, so
its gradient lies on one weight that no other example touches.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from transformers import BertConfig, BertModel, BertTokenizer

from flip.engine.examples import Examples
from flip.engine.learner import Learner
from flip.engine.recipe import Recipe
from flip.engine.settings import OptimizerSettings
from flip.engine.trainer import Trainer
from flip.mechanism import PrivacyPlan
from flip.models.assembly import assemble
from flip.models.checkpoint import Checkpoint
from flip.objectives import Score

# In clip norms. Clipping brings it down to 1; a canary that began at 1 could not show that clipping is missing.
AMPLITUDE = 100
SPARE_WEIGHTS = 1000
_TOKEN_BUDGET = 128  # wide rows, which then stay in the processor's cache
_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]


@dataclass(frozen=True)
class Observation:
    """Noisy sums of gradients in clip norms, a row for each step."""

    included: NDArray[np.bool_]
    canaries: NDArray[np.float32]  # a column for each canary
    spare: NDArray[np.float32]  # a column for each weight that gets noise alone


def random_checkpoint(folder: str, *, width: int, layers: int) -> Checkpoint:
    config = BertConfig(
        vocab_size=len(_VOCABULARY),
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=1,
        intermediate_size=2 * width,
        max_position_embeddings=64,
    )
    config.save_pretrained(folder)
    save_file(BertModel(config, add_pooling_layer=False).state_dict(), f"{folder}/model.safetensors")
    BertTokenizer(vocab={word: number for number, word in enumerate(_VOCABULARY)}).save_pretrained(folder)
    return Checkpoint(folder, config.max_position_embeddings)


def canary_learner(canaries: int, recipe: Recipe, device: torch.device) -> Learner:
    """With the recipe's learner, clipping and precision. Its last weight is for the ordinary examples."""
    recipe = replace(recipe, train="head", head="mean", layers=None, centre=())
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = random_checkpoint(folder, width=canaries + SPARE_WEIGHTS + 1, layers=0)
        return assemble(checkpoint, Score(), recipe, seed=0, device=device, token_budget=_TOKEN_BUDGET).learner


def observe(
    learner: Learner, plan: PrivacyPlan, optimizer: OptimizerSettings, *, rounds: int, on_step: Callable[[], None]
) -> Observation:
    """All the plan's steps. Each round has a new trainer that takes over the last one's state, as at a client.

    Every step starts from weights of zero, where the canaries' gradients are known.
    """
    parameters = learner.parameters
    [weights] = (tensor[0] for tensor in parameters.named.values() if tensor.dim() == 2)
    place = slice(start := int(weights.storage_offset()), start + len(weights))
    included = np.random.default_rng().random(len(weights) - SPARE_WEIGHTS - 1) < 0.5
    examples = _examples(plan, included, len(weights))
    settings = replace(optimizer, learning_rate=1.0, keep_moments=True)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in parameters.named.items()}
    directions, state = np.empty((plan.steps, len(weights)), np.float32), None
    for steps in np.array_split(np.arange(plan.steps), rounds):
        trainer = Trainer(learner, examples, plan, settings, steps_taken=int(steps[0]), state=state)
        for step in steps:
            parameters.load(zeros)
            trainer.step()
            state = trainer.state()
            moments = state["optimizer.moments"]
            directions[step] = moments[0, place] if len(moments) else -weights.cpu()
            on_step()
    sums = _without_momentum(directions, settings) * (plan.batch_size / plan.clip_norm)
    return Observation(included, sums[:, : len(included)], sums[:, len(included) : -1])


def _without_momentum(directions: NDArray[np.float32], settings: OptimizerSettings) -> NDArray[np.float32]:
    """The noisy gradients, from their running average. Noise is added inside the optimiser's kernel, out of sight."""
    directions[1:] -= settings.momentum * directions[:-1]
    return directions / (1 - settings.momentum) if settings.name == "adam" else directions


def _examples(plan: PrivacyPlan, included: NDArray[np.bool_], width: int) -> Examples:
    """The plan's size cannot follow the coins, so an excluded canary's place holds an example with no gradient.

    Where the adjacency replaces an example, it holds the canary's opposite instead.
    """
    canaries = len(included)
    features = np.eye(canaries + 1, width, dtype=np.float32)
    features[-1] = np.arange(width) == width - 1
    features *= AMPLITUDE * max(1, plan.clip_norm)  # far above the bias's input of 1 too
    signs = np.random.default_rng().choice([-1.0, 1.0], plan.examples)
    signs[:canaries] = np.where(included, 1, -1 if plan.mechanism.adjacency == "replace-one" else 0)
    rows = np.minimum(np.arange(plan.examples), canaries).astype(np.int32)
    # At an output of zero, the squared error's derivative is -2 times the target.
    return Examples(rows, np.zeros(plan.examples, np.int8), np.arange(plan.examples + 1), -signs / 2, features)
