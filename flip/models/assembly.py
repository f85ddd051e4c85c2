"""The one place where a checkpoint and a recipe become a model and its learner."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flip.engine.adaptation import adapt
from flip.engine.examples import Examples
from flip.engine.forward import ForwardLearner
from flip.engine.learner import BackpropLearner
from flip.engine.packing import PackedBatch, micro_batches
from flip.engine.recipe import Recipe
from flip.engine.tape import Tape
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
        return self.recipe.head == "mean" or (self.recipe.train != "full" and self.model.has_new_head)

    def use_centre(self, centre: tuple[float, ...]) -> None:
        if len(centre) != self.checkpoint.width:
            raise InputError(f"the centre has {len(centre)} values for a model of width {self.checkpoint.width}")
        self.recipe = replace(self.recipe, centre=centre)
        self.learner.encoder.centre.copy_(torch.tensor(centre))

    def centre_on(self, public: Examples) -> None:
        """Centre the head's input on public text, whose labels are not read. The recipe then holds the centre."""
        encoder, device = self.learner.encoder, self.learner.parameters.values.device
        with torch.no_grad():
            inputs = [
                encoder.head_inputs(PackedBatch(public.select(indices), device), Tape())
                for indices in micro_batches(public, self.learner.token_budget)
            ]
        self.use_centre(tuple(torch.cat(inputs).mean(0).tolist()))

    def export(self, weights: Mapping[str, Tensor], folder: Path, *, pairs: bool | None) -> None:
        self.learner.parameters.load(weights)
        export(self.checkpoint, self.model, self.recipe, folder, pairs=pairs)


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
