"""All that is known of a run before a model is loaded: its data, its shards and each client's plan."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from flip.accounting import delta_warning
from flip.config import DEFAULT_BATCH_SIZE, DEFAULT_EPSILON, DEMO_MODEL, GLUE_MODEL, RunConfig
from flip.data.partitions import partition
from flip.data.task import Task
from flip.engine.devices import choose_device
from flip.engine.examples import Indices
from flip.errors import InputError
from flip.federation.correlation import settle_noise
from flip.kernels import load_kernels
from flip.protocol.training_request import Terms
from flip.runs.summary import ClientSummary, Summary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preview:
    config: RunConfig  # with every default filled in that does not depend on the model
    task: Task
    shards: list[Indices]
    device: torch.device
    planned: Summary  # clients calibrate for themselves; nothing here is sent to them

    def unstarted(self, run: Path) -> Summary:
        nothing = {"steps": 0, "epsilon": None if self.config.no_privacy else 0.0}
        clients = tuple(client.model_copy(update=nothing) for client in self.planned.clients)
        return self.planned.changed(run=run, rounds=0, clients=clients)


def preview(config: RunConfig, task: Task, sizes: list[int] | None = None) -> Preview:
    """A deployment gives its sites' declared `sizes`, and has no shards."""
    device = choose_device(config.device)
    shards = [] if sizes else shards_of(config, task)
    sizes = sizes or [len(shard) for shard in shards]
    model = config.model or (DEMO_MODEL if config.task == "demo" and not config.data else GLUE_MODEL)
    batch_size = config.batch_size or min(DEFAULT_BATCH_SIZE, *sizes)
    if batch_size > min(sizes):
        raise InputError(
            f"batch_size is {batch_size}, but client {sizes.index(min(sizes)) + 1} has only {min(sizes)} examples: "
            "lower batch_size, or use fewer clients"
        )
    private, mechanism = not config.no_privacy, config.mechanism()
    config = config.replace(
        model=model,
        head=config.recipe().head,
        clients=len(sizes),
        batch_size=batch_size,
        sampler=mechanism.sampler,
        epsilon=(config.epsilon or DEFAULT_EPSILON) if private else None,
        local_epochs=None if config.local_steps else config.local_epochs or 1,
    )
    config, correlation = settle_noise(config, sizes, labels=len(task.label_names), device=device if shards else None)
    warnings = (*task.warnings, *_weaknesses(config, sizes)) if private else ()
    for warning in warnings:
        logger.warning(warning)
    planned = Summary(
        run=None,
        status="planned",
        task=task.title,
        model=model,
        rounds=config.rounds,
        planned_rounds=config.rounds,
        batch_size=batch_size,
        metrics={},
        delta=config.delta if private else None,
        adjacency=mechanism.adjacency if private else None,
        accountant=mechanism.accountant if private else None,
        sampler=mechanism.sampler if private else None,
        backend=load_kernels(device, torch.bfloat16 if config.precision == "bf16" else torch.float32).backend,
        clients=tuple(_planned_client(config, client, size) for client, size in enumerate(sizes, start=1)),
        correlation=correlation,
        warnings=warnings,
    )
    return Preview(config, task, shards, device, planned)


def shards_of(config: RunConfig, task: Task) -> list[Indices]:
    """Each client's rows of the training set."""
    if (owners := task.train.clients) is None:
        labels, alpha = task.train.labels, config.dirichlet_alpha
        return partition(labels, kind=config.partition, clients=config.clients, alpha=alpha, seed=config.seed)
    sizes = np.bincount(owners, minlength=len(config.data_files))
    if "clients" in config.model_fields_set and config.clients != len(sizes):
        raise InputError(f"clients is {config.clients}, but the data has {len(sizes)}: leave clients out")
    if not sizes.all():
        raise InputError(f"max_examples is {config.max_examples}, which leaves a client with none: raise it")
    return np.split(np.argsort(owners, kind="stable"), sizes.cumsum()[:-1])


def _planned_client(config: RunConfig, client: int, examples: int) -> ClientSummary:
    terms = Terms.from_config(config, client)
    plan = terms.plan(examples)
    return ClientSummary.of(terms.receipt(plan, client=client, round=config.rounds, steps=plan.steps))


def _weaknesses(config: RunConfig, sizes: list[int]) -> Iterator[str]:
    if warning := delta_warning(delta=config.delta, examples=max(sizes)):
        yield warning
    if config.partition == "dirichlet":
        yield "Dirichlet shards depend on the labels, so their sizes reveal something that epsilon does not cover"
