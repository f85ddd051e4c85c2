"""Trains a grid of pilots on public data, with the noise set directly. They have no guarantee, and need none."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

import flip
from flip.clients.algorithms import weight_change
from flip.config import RunConfig
from flip.data.partitions import partition
from flip.data.task import Task
from flip.engine.examples import Examples
from flip.engine.optimizer import State
from flip.engine.trainer import Trainer
from flip.errors import Divergence, InputError, RunError
from flip.mechanism import PrivacyPlan, Schedule, check_positive
from flip.models.checkpoint import Checkpoint
from flip.planner.costs import read_shape
from flip.planner.fit import (
    FEWEST_RATIOS,
    FEWEST_ROUNDS,
    Fit,
    Outcome,
    Pilot,
    Setup,
    Variant,
    learning_settings,
)
from flip.protocol.messages import Weights
from flip.server.algorithms import FedAvg, NotFinite
from flip.server.global_model import GlobalModel
from flip.storage import replace_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Grid:
    configs: Sequence[RunConfig]  # one for each variant; they share the data and the schedule
    ratios: Sequence[float]
    seeds: int

    def __post_init__(self) -> None:
        for ratio in self.ratios:
            check_positive("ratios", ratio)
        if len(set(self.ratios)) < FEWEST_RATIOS:
            raise InputError(f"ratios has one value: give at least {FEWEST_RATIOS}, and 5 for a useful fit")
        if (rounds := self.configs[0].rounds) < FEWEST_ROUNDS:
            raise InputError(f"rounds is {rounds}: each gives one point of a curve, so give at least {FEWEST_ROUNDS}")
        if self.seeds < 1:
            raise InputError(f"seeds is {self.seeds}: it must be at least 1")


class Bench:
    """One variant's model and clients. Training is a run's, less the messages, the ledgers and the calibration."""

    def __init__(self, config: RunConfig, task: Task, device: torch.device) -> None:
        self._config, self._task = config, task
        self._checkpoint = Checkpoint(str(config.model), config.max_length)
        self._model = GlobalModel(
            self._checkpoint, task, config.recipe(), seed=config.seed, device=device, token_budget=config.token_budget
        )
        if self._model.wants_centre:
            self._model.centre_on_public_rows()
        self._start = self._model.learner.parameters.snapshot()

    @cached_property
    def _shards(self) -> list[Examples]:
        config, train = self._config, self._checkpoint.tokenize(self._task.train)
        shards = partition(train.labels, kind="iid", clients=config.clients, alpha=1, seed=config.seed)
        return [self._model.learner.prepare(train.select(shard)) for shard in shards]

    def mean_length(self) -> float:
        return round(float(self._checkpoint.tokenize(self._task.train.at_most(5000, seed=0)).lengths.mean()), 1)

    def evaluate(self, weights: Weights) -> Outcome:
        score = self._model.evaluate(weights)[0][self._task.objective.metrics[0]]
        learner, examples = self._model.learner, self._model.evaluation[""]
        loss = learner.objective.losses(
            torch.tensor(learner.predict(learner.prepare(examples))), torch.tensor(examples.labels)
        ).sum()
        return Outcome(loss=max(float(loss) / len(examples), 1e-9), score=score)

    def pilot(self, setup: Setup, ratio: float, on_round: Callable[[], None]) -> Pilot:
        config, learner = self._config, self._model.learner
        optimizer = config.optimizer_settings(width=self._checkpoint.width)
        # Averaging the clients divides their noise by the root of their number.
        noise_multiplier = ratio * setup.batch_size * math.sqrt(setup.clients)
        weights, outcomes = self._start, []
        states: list[State | None] = [None] * setup.clients
        for taken in range(0, int(setup.steps[-1]), setup.local_steps):
            average = FedAvg(weights, {}, learner, optimizer)
            for client, examples in enumerate(self._shards):
                schedule = Schedule(examples=len(examples), batch_size=setup.batch_size, steps=int(setup.steps[-1]))
                plan = PrivacyPlan.of(
                    schedule, config.mechanism(), clip_norm=config.clip_norm, noise_multiplier=noise_multiplier
                )
                learner.parameters.load(weights)
                trainer = Trainer(learner, examples, plan, optimizer, steps_taken=taken, state=states[client])
                average.add(weight_change(trainer, learner.parameters, weights, setup.local_steps, lambda: None), plan)
                states[client] = trainer.state()
            weights, _ = average.result()
            outcomes.append(self.evaluate(weights))
            on_round()
        losses, scores = (tuple(round(getattr(each, name), 5) for each in outcomes) for name in ("loss", "score"))
        return Pilot(ratio=ratio, seed=config.seed, losses=losses, scores=scores)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        (folder / "pilots").mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise RunError(f"another process is fitting in {folder}: wait for it, or stop it first") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another folder") from None
    try:
        yield
    finally:
        lock.release()


def run_pilots(
    grid: Grid,
    task: Task,
    folder: Path,
    *,
    device: torch.device,
    monotone_loss: bool,
    on_round: Callable[[int, int], None] = lambda done, rounds: None,
) -> Fit:
    """A pilot that the folder holds already is not trained again, so the same call resumes or widens a grid."""
    setup = _setup(grid.configs[0], task)
    shapes = [read_shape(str(config.model)) for config in grid.configs]  # a wrong name fails before any training
    in_all, done = len(grid.configs) * grid.seeds * len(set(grid.ratios)) * setup.rounds, count(1)
    variants = []
    for config, shape in zip(grid.configs, shapes, strict=True):
        settings, pilots = learning_settings(config, width=shape.width), []
        for seed in range(grid.seeds):
            bench = Bench(config.replace(seed=seed), task, device)
            for ratio in sorted(set(grid.ratios)):
                identity = json.dumps([setup.model_dump(), settings, seed, ratio], sort_keys=True)
                file = folder / "pilots" / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"
                pilots.append(_kept_or_trained(file, bench, setup, ratio, lambda: on_round(next(done), in_all)))
                _announce(settings, pilots[-1], setup.metric)
        variants.append(Variant(settings=settings, shape=shape, length=bench.mean_length(), pilots=tuple(pilots)))
    return Fit(version=flip.__version__, setup=setup, monotone_loss=monotone_loss, variants=tuple(variants))


def _kept_or_trained(file: Path, bench: Bench, setup: Setup, ratio: float, on_round: Callable[[], None]) -> Pilot:
    with suppress(FileNotFoundError, ValueError):  # a damaged one is trained again
        pilot = Pilot.model_validate_json(file.read_bytes())
        for _ in pilot.losses:
            on_round()
        return pilot
    try:
        pilot = bench.pilot(setup, ratio, on_round)
    except (NotFinite, Divergence):
        raise RunError(f"the pilot at ratio {ratio:g} diverged: give lower learning_rates") from None
    replace_text(file, pilot.model_dump_json())
    return pilot


def _announce(settings: dict[str, Any], pilot: Pilot, metric: str) -> None:
    name = "{model}, train {train}, rate {learning_rate:g}".format(**settings)
    logger.info("%s, ratio %g: loss %.4f, %s %.4f", name, pilot.ratio, pilot.losses[-1], metric, pilot.scores[-1])


def _setup(config: RunConfig, task: Task) -> Setup:
    train, evaluation = task.train, task.evaluation[""]
    if config.batch_size is None or config.local_steps is None:
        raise ValueError("the batch size and the steps of a round are not filled in")
    if config.batch_size > len(train) // config.clients:
        raise InputError(
            f"batch_size is {config.batch_size}, but a client has only {len(train) // config.clients} examples: "
            "lower batch_size, or use fewer clients"
        )
    content = json.dumps([[split.columns, split.labels.tolist()] for split in (train, evaluation)])
    return Setup(
        task=None if config.data else config.task,
        title=task.title,
        fingerprint=hashlib.sha256(content.encode()).hexdigest(),
        metric=task.objective.metrics[0],
        evaluated=len(evaluation),
        clients=config.clients,
        examples=len(train),
        batch_size=config.batch_size,
        rounds=config.rounds,
        local_steps=config.local_steps,
    )
