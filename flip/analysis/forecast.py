"""Rough costs of a run, from its sizes and the model's configuration. No weights are loaded."""

import json
import time
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from flip.config import RunConfig
from flip.engine.learner import DEFAULT_TOKEN_BUDGET
from flip.errors import InputError
from flip.summary import Summary
from flip.tasks import hub
from flip.tasks.task import Split, Task

# Fitted to runs of the 2-layer BERT and bert-base on two cores.
_OPERATIONS_AN_ACTIVATION = 9000  # all but the matrix products, for one unit of width of one token in one layer
_OPERATIONS_A_WEIGHT = 270  # noise and Adam
_START_SECONDS = 12
_LIBRARY_BYTES = 850e6
_MODEL_COPIES = 8.5  # weights, gradient and two moments; the server's weights and sum; the messages
_ACTIVATIONS_A_LAYER = 20  # in widths, for one token
_TOKENS_A_WORD = 1.2


@dataclass(frozen=True)
class Forecast:
    seconds: float  # on this machine's processor
    peak_bytes: float
    bytes_a_round: float  # the weights to each chosen client, and its update back


@dataclass(frozen=True)
class _Shape:
    layers: int
    width: int
    inner_width: int
    embedding_rows: int

    @property
    def block_weights(self) -> int:
        return 4 * self.width**2 + 2 * self.width * self.inner_width

    @property
    def weights(self) -> int:
        return self.layers * (self.block_weights + 13 * self.width) + (self.embedding_rows + self.width) * self.width


def forecast(config: RunConfig, task: Task, planned: Summary) -> Forecast:
    shape = _read_shape(planned.model)
    steps = config.fraction * sum(client.planned_steps for client in planned.clients)
    batch_tokens = planned.batch_size * _mean_length(task.train, config.max_length)
    evaluated = config.rounds * sum(
        len(each) * _mean_length(each, config.max_length) for each in task.evaluation.values()
    )

    whole_layers = shape.layers - 5 / 6  # the last one computes only keys and values for all tokens
    a_token = whole_layers * (6 * shape.block_weights + _OPERATIONS_AN_ACTIVATION * shape.width)
    operations = a_token * (steps * batch_tokens + evaluated / 3) + steps * shape.weights * _OPERATIONS_A_WEIGHT
    held_tokens = min(batch_tokens, config.token_budget or DEFAULT_TOKEN_BUDGET)
    activations = held_tokens * shape.layers * _ACTIVATIONS_A_LAYER * shape.width
    return Forecast(
        seconds=_START_SECONDS + operations / _operations_a_second(),
        peak_bytes=_LIBRARY_BYTES + 4 * (_MODEL_COPIES * shape.weights + activations),
        bytes_a_round=2 * 4 * shape.weights * config.clients_a_round,
    )


def _read_shape(model: str) -> _Shape:
    file = hub.model_folder(model, weights=False) / "config.json"
    try:
        config = json.loads(file.read_bytes())
        return _Shape(
            layers=int(config.get("num_hidden_layers") or config["n_layers"]),
            width=int(config.get("hidden_size") or config["dim"]),
            inner_width=int(config.get("intermediate_size") or config["hidden_dim"]),
            embedding_rows=int(config["vocab_size"] + config["max_position_embeddings"]),
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"model {model!r} has no config.json of a BERT, RoBERTa or DistilBERT") from None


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
