"""Estimates a run's time from one micro-batch of made-up tokens, before any training."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from flip.engine.examples import Examples
from flip.engine.features import feature_layout
from flip.engine.learner import BackpropLearner
from flip.engine.packing import PackedBatch
from flip.kernels.interface import Noise, Update

_UPDATED_VALUES = 1 << 22
_FORWARD_SHARE = 1 / 3  # the backward pass makes two matrix products for each one of the forward pass


def estimate_seconds(
    learner: BackpropLearner, *, like: Examples, steps: int, batch_size: int, evaluated_tokens: int
) -> float:
    """For `steps` private steps on batches of examples as long as `like`, and the evaluations between them."""
    probe, device = _probe(learner, like, batch_size), learner.parameters.values.device
    tokens = len(probe.tokens)
    if (encoder := learner.encoder).frozen_blocks:
        layout = feature_layout(encoder, probe)
        probe = replace(layout, features=np.ones((len(layout.tokens), encoder.width), np.float32))
    a_token = _seconds(lambda: learner.add_clipped_gradients(probe, clip_norm=1.0), device) / tokens
    learner.parameters.gradient.zero_()

    weights, gradient, *moments = learner.parameters.values.new_ones(4, _UPDATED_VALUES)
    still, noise = Update(gradient_scale=1, weight_scale=1, step_size=0), Noise(std=1, key=bytes(32))
    a_value = _seconds(lambda: learner.kernels.update(weights, gradient, moments, still, noise), device) / len(weights)

    a_step = batch_size * like.lengths.mean() * a_token + len(learner.parameters.values) * a_value
    return float(steps * a_step + evaluated_tokens * a_token * _FORWARD_SHARE)


def frozen_seconds(learner: BackpropLearner, examples: Examples) -> float:
    """For running the frozen layers once over these examples, if their output is not cached yet."""
    if not (encoder := learner.encoder).frozen_blocks:
        return 0
    device = learner.parameters.values.device
    batch = PackedBatch(_probe(learner, examples, len(examples)), device)
    with torch.no_grad():
        return _seconds(lambda: encoder.frozen_features(batch), device) * len(examples.tokens) / len(batch.tokens)


def _probe(learner: BackpropLearner, like: Examples, most: int) -> Examples:
    length = max(1, round(like.lengths.mean()))
    zeros = [[0] * length] * max(1, min(most, learner.token_budget // length))
    return Examples.from_lists(zeros, zeros, np.zeros(len(zeros), like.labels.dtype))


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The quickest of three tries, or of fewer when they are slow."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 2:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
