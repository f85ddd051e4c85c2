"""Rough costs of a run, from its sizes and the model's configuration. No weights are loaded."""

import json
import time
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from pydantic import PositiveInt

from flip.config import RunConfig
from flip.config.record import Record
from flip.data.task import Split, Task
from flip.engine.learner import DEFAULT_TOKEN_BUDGET
from flip.engine.recipe import Recipe
from flip.errors import InputError
from flip.models import hub
from flip.runs.summary import Summary

# Fitted to runs of the 2-layer BERT and bert-base on two cores.
_OPERATIONS_AN_ACTIVATION = 3000  # all but the matrix products, for one unit of width of one token in one block's pass
_OPERATIONS_A_WEIGHT = 270  # noise and Adam
_START_SECONDS = 12
_SECONDS_A_STEP = 0.002
_LIBRARY_BYTES = 850e6
_TRAINED_COPIES = 7.5  # beside the weights: gradient and two moments; the server's weights and sum; the messages
_ACTIVATIONS_A_LAYER = 20  # in widths, for one token
_TOKENS_A_WORD = 1.2
_LAYERS_A_BLOCK = 6
_CLASSES = 2  # the head is too small for their number to matter


@dataclass(frozen=True)
class Forecast:
    flops: float  # of training's matrix products: 6 x weights x tokens where all is trained. The same on any machine
    seconds: float  # on this machine's processor
    peak_bytes: float
    bytes_a_round: float  # the weights to each chosen client, and its update back


@dataclass(frozen=True, kw_only=True)
class Work:
    """Of all clients together."""

    examples: int
    steps: float
    batch_size: int
    length: float  # tokens in an example, on average
    evaluated_tokens: float = 0  # in one round


class Shape(Record):
    layers: PositiveInt
    width: PositiveInt
    inner_width: PositiveInt
    embedding_rows: PositiveInt

    @property
    def block_weights(self) -> int:
        return 4 * self.width**2 + 2 * self.width * self.inner_width

    @property
    def weights(self) -> int:
        return self.layers * (self.block_weights + 13 * self.width) + (self.embedding_rows + self.width) * self.width

    def trained_blocks(self, recipe: Recipe) -> int:
        return 0 if recipe.train == "head" else min(recipe.layers or self.layers, self.layers)

    def trained_weights(self, recipe: Recipe) -> int:
        sides = 9 * self.width + self.inner_width
        a_block = {
            "full": self.block_weights + sides,
            "lora": recipe.lora_rank * (sides + self.width + self.inner_width),
            "bias": sides - 2 * self.width,
            "head": 0,
        }[recipe.train]
        embeddings = self.embedding_rows * self.width * (recipe.train == "full" and recipe.layers is None)
        return embeddings + self.trained_blocks(recipe) * a_block + self.head_weights(recipe)

    def head_weights(self, recipe: Recipe) -> int:
        return self.width * (_CLASSES + self.width * (recipe.head == "classifier"))


def forecast(config: RunConfig, task: Task, planned: Summary) -> Forecast:
    work = Work(
        examples=sum(client.examples for client in planned.clients),
        steps=config.fraction * sum(client.planned_steps for client in planned.clients),
        batch_size=planned.batch_size,
        length=_mean_length(task.train, config.max_length),
        evaluated_tokens=sum(len(each) * _mean_length(each, config.max_length) for each in task.evaluation.values()),
    )
    return forecast_work(config, read_shape(planned.model), work)


def forecast_work(config: RunConfig, shape: Shape, work: Work) -> Forecast:
    """From public numbers alone. Frozen lower blocks run once for each example, and forwards only."""
    recipe = config.recipe()
    blocks, weights = shape.trained_blocks(recipe), shape.trained_weights(recipe)
    drawn, frozen_tokens = work.steps * work.batch_size, (shape.layers - blocks) * work.examples * work.length
    passes = _passes(recipe, blocks)
    flops = 2 * (
        shape.block_weights * (passes * blocks * drawn * work.length + frozen_tokens)
        + passes * shape.head_weights(recipe) * drawn
    )

    # Under the stock head, the last block computes only keys and values for all tokens.
    whole_blocks = max(0, blocks - 5 / 6 * (recipe.head == "classifier"))
    tokens = whole_blocks * (passes * drawn * work.length + config.rounds * work.evaluated_tokens) + frozen_tokens
    a_token = 2 * shape.block_weights + _OPERATIONS_AN_ACTIVATION * shape.width
    operations = tokens * a_token + work.steps * weights * _OPERATIONS_A_WEIGHT
    buffers = 2 * ((config.bands or 1) - 1) * (config.noise == "bsr")  # twice, while they are saved
    held_tokens = min(work.batch_size * work.length, config.token_budget or DEFAULT_TOKEN_BUDGET)
    activations = held_tokens * max(1, blocks) * _ACTIVATIONS_A_LAYER * shape.width
    return Forecast(
        flops=flops,
        seconds=_START_SECONDS + work.steps * _SECONDS_A_STEP + operations / _operations_a_second(),
        peak_bytes=_LIBRARY_BYTES + 4 * (shape.weights + (_TRAINED_COPIES + buffers) * weights + activations),
        bytes_a_round=2 * 4 * weights * config.clients_a_round,
    )


def _passes(recipe: Recipe, blocks: int) -> int:
    """A step's work, in forward passes over the trained part. A frozen matrix needs no gradient of its own."""
    if recipe.learner == "forward":
        return 1 + 2 * recipe.repeats * (_LAYERS_A_BLOCK * blocks + 1)
    return 3 if recipe.train in ("full", "head") else 2


def read_shape(model: str) -> Shape:
    file = hub.model_folder(model, weights=False) / "config.json"
    try:
        config = json.loads(file.read_bytes())
        width = int(config.get("hidden_size") or config.get("dim") or config["n_embd"])
        inner_width = config.get("intermediate_size") or config.get("hidden_dim") or config.get("n_inner") or 4 * width
        # Llama has three feed-forward matrices where the others have two, and no table of positions.
        is_llama = config.get("model_type") == "llama"
        positions = 0 if is_llama else config.get("max_position_embeddings") or config["n_positions"]
        return Shape(
            layers=int(config.get("num_hidden_layers") or config.get("n_layers") or config["n_layer"]),
            width=width,
            inner_width=int(inner_width * (1.5 if is_llama else 1)),
            embedding_rows=int(config["vocab_size"] + positions),
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"model {model!r} has no config.json of a family that flip trains") from None


def _mean_length(split: Split, max_length: int) -> float:
    sample = split.at_most(1000, seed=0)
    words = np.sum([[len(text.split()) for text in column] for column in sample.columns], axis=0)
    return float(np.minimum(_TOKENS_A_WORD * words + 1 + len(sample.columns), max_length).mean())


@cache
def _operations_a_second() -> float:
    matrix, times = torch.ones(768, 768), []
    for _ in range(10):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times)
