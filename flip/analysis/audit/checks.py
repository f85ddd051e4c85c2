"""Direct measurements of the clipping and the noise. They notice far smaller faults than the attack does."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from flip.analysis.audit.attack import whiten
from flip.analysis.audit.record import Check
from flip.engine.examples import Examples
from flip.engine.recipe import Recipe
from flip.mechanism import PrivacyPlan
from flip.tasks.assembly import assemble
from flip.tasks.models import Checkpoint
from flip.tasks.task import Split

_STANDARD_ERRORS = 6  # a sound engine fails a check about once in a hundred million audits
_WORDS = (1, 2, 3, 5, 8, 13, 34, 89, 233)
_LOW_CLIP_NORM = 1e-3  # gradients may never reach the plan's, and then nothing would be clipped
_LABELS = ("a", "b", "c")


def check_noise(plan: PrivacyPlan, spare: NDArray[np.float32]) -> list[Check]:
    """A draw that is used twice leaves the first check as it is, and shows in the second."""
    draws = whiten(plan, spare) / plan.noise_multiplier
    return [
        _deviation("Noise on a step", draws),
        _deviation("Noise over all steps", draws.sum(0) / math.sqrt(plan.steps)),
    ]


def check_clipping(checkpoint: Checkpoint, recipe: Recipe, *, clip_norm: float, device: torch.device) -> Check:
    """On the model itself, with random texts of many lengths, one at a time."""
    learner = assemble(checkpoint, _LABELS, recipe, seed=0, device=device, token_budget=None).learner
    parameters = learner.parameters
    # A new head or adapter is zero, and would pass no gradient to the layers below it.
    parameters.load({name: each + 0.01 * torch.randn_like(each) for name, each in parameters.named.items()})
    examples, shares = _random_texts(checkpoint), []
    for index in range(len(examples)):
        for limit in {clip_norm, min(clip_norm, _LOW_CLIP_NORM)}:
            learner.add_clipped_gradients(examples.select(np.array([index])), clip_norm=limit)
            squares = (piece.double().square().sum() for piece in parameters.gradient.split(1 << 20))
            shares.append(math.sqrt(sum(map(float, squares))) / limit)
            parameters.gradient.zero_()
    return Check(name="Largest clipped norm", measured=_finite(np.max(shares)), low=0, high=1)


def _random_texts(checkpoint: Checkpoint) -> Examples:
    generator = np.random.default_rng()
    texts = [" ".join(generator.choice(list("abcdefghijklmnopqrstuvwxyz"), count)) for count in _WORDS]
    return checkpoint.tokenize(Split((texts,), generator.integers(len(_LABELS), size=len(texts))))


def _deviation(name: str, normals: NDArray[np.float64]) -> Check:
    margin = _STANDARD_ERRORS / math.sqrt(2 * normals.size)
    return Check(name=name, measured=_finite(np.sqrt(np.mean(normals**2))), low=1 - margin, high=1 + margin)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
