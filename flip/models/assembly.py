"""The one place where a checkpoint and a recipe become a model and its learner."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flip.data.task import Split
from flip.engine.adaptation import adapt
from flip.engine.examples import Examples
from flip.engine.forward import ForwardLearner
from flip.engine.head import head_of, normalised
from flip.engine.learner import BackpropLearner
from flip.engine.recipe import Recipe
from flip.errors import InputError
from flip.models.checkpoint import Checkpoint
from flip.models.export import export
from flip.objectives import Objective


@dataclass
class Assembly:
    checkpoint: Checkpoint
    recipe: Recipe
    model: Any
    learner: BackpropLearner

    @property
    def wants_centre(self) -> bool:
        """Full training gains no more by it than trials differ, and it would shift a head that is trained already."""
        return self.recipe.head != "classifier" or (self.recipe.train != "full" and self.model.has_new_head)

    def use_centre(self, centre: tuple[float, ...]) -> None:
        if len(centre) != self.checkpoint.width:
            raise InputError(f"the centre has {len(centre)} values for a model of width {self.checkpoint.width}")
        self.recipe = replace(self.recipe, centre=centre)
        self.learner.encoder.centre.copy_(torch.tensor(centre))

    def centre_on(self, public: Examples) -> None:
        """Centre the head's input on public text, whose labels are not read. The recipe then holds the centre."""
        self.use_centre(tuple(self.learner.head_inputs(public).mean(0).tolist()))

    def start_head(self, scale: float = 10) -> None:
        """Start a new normalised head at the features of the class names, which are public. Set the centre first."""
        head, names = head_of(self.model), self.learner.objective.label_names
        if head and head.normalise and names:
            texts = Split(([_as_words(name) for name in names],), np.zeros(len(names), np.int64))
            inputs = self.learner.head_inputs(self.checkpoint.tokenize(texts))
            head.weight.data.copy_(scale * normalised(inputs - self.learner.encoder.centre.cpu()))

    def export(
        self, weights: Mapping[str, Tensor], folder: Path, *, pairs: bool | None, facts: Sequence[str] = ()
    ) -> None:
        """`facts` are sentences about the training and its privacy, for the model card."""
        self.learner.parameters.load(weights)
        recipe = replace(self.recipe, centre=tuple(self.learner.encoder.centre.tolist()))
        export(self.checkpoint, self.model, recipe, folder, pairs=pairs)


def _as_words(name: str) -> str:
    return re.sub(r"_+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).strip()


def assemble(
    checkpoint: Checkpoint,
    objective: Objective,
    recipe: Recipe,
    *,
    seed: int,
    device: torch.device,
    token_budget: int | None,
) -> Assembly:
    """The seed fixes the new weights. Those that matter are all trained, so a client needs no seed of the server's."""
    model = checkpoint.classifier(objective, seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        adapt(model, recipe)
    kind = partial(ForwardLearner, repeats=recipe.repeats) if recipe.learner == "forward" else BackpropLearner
    learner = kind(
        model, device, token_budget, clipping=recipe.clipping, precision=recipe.precision, objective=objective
    )
    assembly = Assembly(checkpoint, recipe, model, learner)
    if recipe.centre:
        assembly.use_centre(recipe.centre)
    return assembly
