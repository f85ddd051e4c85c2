"""The server's model: it scores weights on the public evaluation set, and exports them."""

from pathlib import Path

import numpy as np
import torch

from flip.engine.recipe import Recipe
from flip.errors import Divergence
from flip.tasks.assembly import assemble
from flip.tasks.metrics import class_accuracy, score
from flip.tasks.models import Checkpoint
from flip.tasks.task import Task
from flip.wire import Weights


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
        self._assembly = assemble(
            checkpoint, task.label_names, recipe, seed=seed, device=device, token_budget=token_budget
        )
        self.learner = self._assembly.learner
        self.evaluation = {suffix: checkpoint.tokenize(split) for suffix, split in task.evaluation.items()}
        if recipe.head == "mean":
            self._assembly.centre_on(self.learner.prepare(self.evaluation[""]))
        self.recipe = self._assembly.recipe  # what a client needs to build the same model

    def evaluate(self, weights: Weights) -> tuple[dict[str, float], dict[str, float]]:
        """The task's metrics, and the accuracy of each class of the main evaluation set."""
        self.learner.parameters.load(weights)
        metrics: dict[str, float] = {}
        by_class: dict[str, float] = {}
        for suffix, examples in self.evaluation.items():
            logits = self.learner.predict(self.learner.prepare(examples))
            if not np.isfinite(logits).all():
                raise Divergence("the model's outputs are")
            metrics |= {
                name + suffix: value for name, value in score(self._task.metrics, logits, examples.labels).items()
            }
            by_class = by_class or class_accuracy(self._task.label_names, logits, examples.labels)
        return metrics, by_class

    def export(self, weights: Weights, folder: Path) -> None:
        self._assembly.export(weights, folder, pairs=len(self._task.evaluation[""].columns) > 1)
