"""The server's model: it scores weights on the public evaluation set, and exports them."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from flip.data.task import Task
from flip.engine.learner import Learner
from flip.engine.recipe import Recipe
from flip.errors import Divergence
from flip.models.assembly import assemble
from flip.models.checkpoint import Checkpoint
from flip.protocol.messages import Weights


class GlobalModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        task: Task,
        recipe: Recipe,
        *,
        seed: int,
        device: torch.device,
        token_budget: int | None,
    ) -> None:
        self._task = task
        self._assemble = partial(
            assemble, checkpoint, task.objective, seed=seed, device=device, token_budget=token_budget
        )
        self._assembly = self._assemble(recipe)
        self.learner = self._assembly.learner
        self.evaluation = {suffix: checkpoint.tokenize(split) for suffix, split in task.evaluation.items()}
        if self._assembly.wants_centre and self.evaluation:
            self._assembly.centre_on(self.learner.prepare(self.evaluation[""]))

    @property
    def recipe(self) -> Recipe:
        """What a client needs to build the same model."""
        return self._assembly.recipe

    def another_learner(self) -> Learner:
        return self._assemble(self.recipe).learner

    def use_centre(self, centre: tuple[float, ...]) -> None:
        """A resumed run goes on with the centre that it began with, whatever the evaluation set gives now."""
        self._assembly.use_centre(centre)

    def evaluate(self, weights: Weights) -> tuple[dict[str, float], dict[str, float]]:
        """The task's metrics, and the accuracy of each class of the main evaluation set."""
        self.learner.parameters.load(weights)
        objective = self._task.objective
        metrics: dict[str, float] = {}
        by_class: dict[str, float] = {}
        for suffix, examples in self.evaluation.items():
            logits = self.learner.predict(self.learner.prepare(examples))
            if not np.isfinite(logits).all():
                raise Divergence("the model's outputs are")
            metrics |= {
                name + suffix: value for name, value in objective.measure_exactly(logits, examples.labels).items()
            }
            by_class = by_class or {
                name: recall
                for name, (_, recall, count) in objective.by_class(objective.totals(logits, examples.labels)).items()
                if count
            }
        return metrics, by_class

    def export(self, weights: Weights, folder: Path) -> None:
        main = self._task.evaluation.get("")
        self._assembly.export(weights, folder, pairs=None if main is None else len(main.columns) > 1)
