"""The trials behind the default settings, and the levers that were tried. Start it again to continue.

python -m experiments.tune_defaults runs/tuning

It never reads the dev set: long rows are held out of SST-2's training set, as dev holds whole sentences. Four
clients train at the noise of epsilon 6, but to save time each draws only a share of its batch, with the noise scaled to
match. So these trials have more sampling noise than a real run, and no guarantee.
"""

import argparse
import statistics
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from experiments.results import Notebook, mean_and_spread, table
from flip.config import DEMO_MODEL, RunConfig
from flip.data.loading import load_task, with_absolute_paths
from flip.engine.devices import choose_device
from flip.engine.examples import Examples
from flip.engine.optimizer import ADAM_SECOND_DECAY, State
from flip.engine.settings import OptimizerSettings
from flip.engine.trainer import Trainer
from flip.mechanism import PrivacyPlan
from flip.models.assembly import Assembly, assemble
from flip.models.checkpoint import Checkpoint
from flip.objectives import Classes
from flip.protocol.training_request import Terms

CLIENTS, CLIENT_EXAMPLES = 4, 16_837
DRAWN_SHARE = 0.25
HELD_OUT, LONG, PUBLIC = 3000, 20, 872

Lever = Literal["none", "reset moments", "centred", "not centred", "server momentum", "noise correction", "head first"]


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any] = field(default_factory=dict)
    lever: Lever = "none"

    def __str__(self) -> str:
        words = [f"--{name.replace('_', '-')} {value}" for name, value in self.settings.items()]
        return " ".join(words) + ("" if self.lever == "none" else f", {self.lever}")


def _rates(rates: list[float], **settings: Any) -> list[Trial]:
    return [Trial(settings | {"learning_rate": rate}) for rate in rates]


_FULL = {"learning_rate": 3e-3}
TRIALS = [
    Trial(_FULL),
    Trial(_FULL, "centred"),
    Trial({"learning_rate": 5e-3}, "centred"),
    *_rates([1e-2, 3e-2], train="head"),
    *_rates([1e-2], train="head", head="classifier"),
    Trial({"train": "head", "learning_rate": 1e-2}, "not centred"),
    *_rates([5e-3, 1.5e-2], train="lora"),
    *_rates([5e-3], train="lora", head="classifier"),
    *_rates([1e-2, 3e-2], train="bias"),
    Trial(_FULL, "reset moments"),
    Trial(_FULL | {"head": "mean"}),
    Trial({"learning_rate": 2e-3}, "server momentum"),
    Trial({"learning_rate": 4e-4}, "noise correction"),
    Trial(_FULL, "head first"),
    Trial(_FULL | {"layers": 2}),
    Trial({"learning_rate": 5e-3, "batch_size": 1400}),
    Trial(_FULL | {"clip_norm": 10}),
]


@cache
def _data(model: str) -> tuple[Checkpoint, Examples, Examples]:
    checkpoint = Checkpoint(model, 128)
    examples = checkpoint.tokenize(load_task(with_absolute_paths(RunConfig(task="sst2"))).train)
    order = np.random.default_rng(1).permutation(len(examples))
    held_out = order[examples.lengths[order] >= LONG][:HELD_OUT]
    return checkpoint, examples.select(order[~np.isin(order, held_out)]), examples.select(held_out)


def run(trial: Trial, model: str, seed: int) -> dict[str, float]:
    """Mean accuracy over the last three rounds: of the round's model, and of its average with the one before."""
    config = RunConfig(**{"model": model, "batch_size": 550} | trial.settings)
    checkpoint, train, held_out = _data(model)
    device = choose_device("auto")
    assembly = assemble(checkpoint, Classes(("0", "1")), config.recipe(), seed=seed, device=device, token_budget=None)
    learner, held_out = assembly.learner, assembly.learner.prepare(held_out)
    if assembly.wants_centre != (trial.lever in ("centred", "not centred")):
        assembly.centre_on(held_out.select(np.arange(PUBLIC)))
    plan = Terms.from_config(config, 1).plan(CLIENT_EXAMPLES)
    assert isinstance(plan, PrivacyPlan)
    drawn = round(plan.batch_size * DRAWN_SHARE)
    noise_multiplier = plan.noise_multiplier * drawn / plan.batch_size
    plan = replace(plan, examples=len(train), batch_size=drawn, noise_multiplier=noise_multiplier)
    settings = replace(config.optimizer_settings(width=checkpoint.width), keep_moments=trial.lever != "reset moments")

    def accuracy(weights: torch.Tensor) -> float:
        learner.parameters.values.copy_(weights)
        return 100 * float(np.mean(learner.predict(held_out).argmax(1) == held_out.labels))

    models = _models_by_round(assembly, train, plan, settings, trial.lever, config.rounds)
    return {
        "last": statistics.mean(accuracy(models[-back]) for back in (1, 2, 3)),
        "averaged": statistics.mean(accuracy((models[-back] + models[-back - 1]) / 2) for back in (1, 2, 3)),
    }


def _models_by_round(
    assembly: Assembly, train: Examples, plan: PrivacyPlan, settings: OptimizerSettings, lever: Lever, rounds: int
) -> list[torch.Tensor]:
    learner, weights = assembly.learner, assembly.learner.parameters.values
    steps = plan.steps // rounds
    models, velocity = [weights.clone()], torch.zeros_like(weights)
    states: list[State] = [{} for _ in range(CLIENTS)]
    corrected = [_CorrectedAdam(weights, plan, settings) for _ in range(CLIENTS) if lever == "noise correction"]
    body = {name: tensor.clone() for name, tensor in learner.parameters.named.items() if not _is_head(name)}
    for round in range(rounds):
        velocity *= 0.5 if lever == "server momentum" else 0
        for client in range(CLIENTS):
            weights.copy_(models[-1])
            optimizer = _REVEALING if corrected else settings
            trainer = Trainer(learner, train, plan, optimizer, steps_taken=0, state=states[client])
            for step in range(steps):
                corrected[client].step(trainer) if corrected else trainer.step()
                if lever == "head first" and round == 0 and step < steps // 2:
                    learner.parameters.load(learner.parameters.named | body)
            states[client] = trainer.state()
            velocity += (weights - models[-1]) / CLIENTS
        models.append(models[-1] + velocity)
    return models


def _is_head(name: str) -> bool:
    return "pooler" in name or "classifier" in name


# A step of this optimiser is the noisy gradient itself.
_REVEALING = OptimizerSettings(name="sgd", learning_rate=1, momentum=0, weight_decay=0)


class _CorrectedAdam:
    """Adam with the noise's known variance taken off its second moment (Tang et al. 2024), floored at 1% of it."""

    def __init__(self, weights: torch.Tensor, plan: PrivacyPlan, settings: OptimizerSettings) -> None:
        self._weights, self._settings, self._steps = weights, settings, 0
        self._first, self._second = torch.zeros_like(weights), torch.zeros_like(weights)
        self._variance = (plan.noise_std / plan.batch_size) ** 2

    def step(self, trainer: Trainer) -> None:
        before, momentum = self._weights.clone(), self._settings.momentum
        trainer.step()
        gradient = before - self._weights
        self._steps += 1
        first = self._first.lerp_(gradient, 1 - momentum) / (1 - momentum**self._steps)
        second = self._second.lerp_(gradient.square(), 1 - ADAM_SECOND_DECAY) / (1 - ADAM_SECOND_DECAY**self._steps)
        scale = (second - self._variance).clamp_(min=0.01 * self._variance).sqrt_()
        self._weights.copy_(before.addcdiv_(first, scale, value=-self._settings.learning_rate))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="gets tuning.md")
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    notebook, rows = Notebook(arguments.out / "tuning.json"), []
    for trial in TRIALS:
        runs = [
            notebook.measured(f"{arguments.model} {trial} {seed}", partial(run, trial, arguments.model, seed))
            for seed in range(arguments.seeds)
        ]
        rows.append([trial, *(mean_and_spread([each[kind] for each in runs]) for kind in ("last", "averaged"))])
        print(*rows[-1], flush=True)
    (arguments.out / "tuning.md").write_text(table(["Trial", "Accuracy", "With two rounds averaged"], rows))


if __name__ == "__main__":
    main()
