"""Splits a training set into disjoint shards, one for each client."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flip.config import Partition, RunConfig
from flip.data.secret import shuffle_seed
from flip.data.task import Task
from flip.engine.examples import Indices
from flip.errors import InputError

DIRICHLET_MIN_EXAMPLES = 10
DIRICHLET_TRIES = 100


def shards_of(config: RunConfig, task: Task) -> list[Indices]:
    """Each client's rows of the training set. All of a person's rows go to one client."""
    if config.alone:
        client, among = config.alone
        return [shards_of(config.replace(alone=None, clients=among), task)[client - 1]]
    if (clients := task.train.clients) is None:
        units, alpha = task.train.units(), config.dirichlet_alpha
        labels = task.train.labels[units.first_rows()]
        seeds = {"seed": config.seed, "order_seed": shuffle_seed(config, "shards")}
        shards = partition(labels, kind=config.partition, clients=config.clients, alpha=alpha, **seeds)
        return [units.select(shard).all_rows() for shard in shards]
    sizes = np.bincount(clients, minlength=len(config.data_files) + config.tables)
    if config.is_set("clients") and config.clients != len(sizes):
        raise InputError(f"clients is {config.clients}, but the data has {len(sizes)}: leave clients out")
    if not sizes.all():
        raise InputError(f"max_examples is {config.max_examples}, which leaves a client with none: raise it")
    return np.split(np.argsort(clients, kind="stable"), sizes.cumsum()[:-1])


def partition(
    labels: NDArray[Any], *, kind: Partition, clients: int, alpha: float, seed: int, order_seed: int | None = None
) -> list[Indices]:
    """Shuffled first, by `order_seed` if given, which changes no size. Only `dirichlet` reads the labels."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(labels))
    if order_seed is not None:
        order = np.random.default_rng(order_seed).permutation(len(labels))
    if kind == "dirichlet":
        return _skew_labels(order, labels, clients, alpha, generator)
    sizes = shard_sizes(len(labels), kind, clients)
    if min(sizes) < 1:
        raise InputError(
            f"partition {kind!r} of {len(labels)} examples among {clients} clients leaves client "
            f"{sizes.index(0) + 1} with none: use fewer clients or more examples"
        )
    return np.split(order, np.cumsum(sizes)[:-1])


def shard_sizes(examples: int, kind: Partition, clients: int) -> list[int]:
    """Client i has weight i, i^2 or e^i. Sizes round down and the last client takes what is left."""
    if kind == "iid":
        return [examples // clients + (client < examples % clients) for client in range(clients)]
    ranks = np.arange(1.0, clients + 1)
    weights = {"linear": ranks, "square": ranks**2, "exponential": np.exp(ranks - clients)}[kind]
    sizes: list[int] = (examples * weights[:-1] // weights.sum()).astype(int).tolist()
    return [*sizes, examples - sum(sizes)]


def _skew_labels(
    order: Indices, labels: NDArray[Any], clients: int, alpha: float, generator: np.random.Generator
) -> list[Indices]:
    """Each class is shared out by its own Dirichlet draw; a smaller alpha gives more skew."""
    if labels.dtype.kind == "f" or labels.ndim > 1:
        raise InputError("partition 'dirichlet' needs one class for each example: choose another partition")
    classes = [order[labels[order] == label] for label in np.unique(labels)]
    for _ in range(DIRICHLET_TRIES):
        pieces = [
            np.split(members, (generator.dirichlet([alpha] * clients).cumsum()[:-1] * len(members)).astype(int))
            for members in classes
        ]
        shards = [np.concatenate(own) for own in zip(*pieces, strict=True)]
        if min(map(len, shards)) >= DIRICHLET_MIN_EXAMPLES:
            return shards
    raise InputError(
        f"partition 'dirichlet' with dirichlet_alpha {alpha:g} keeps leaving one of {clients} clients under "
        f"{DIRICHLET_MIN_EXAMPLES} examples: raise dirichlet_alpha, or use fewer clients"
    )
