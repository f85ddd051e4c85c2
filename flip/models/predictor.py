"""Applies an exported model to new text."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from flip.data.task import Split
from flip.engine.recipe import Recipe
from flip.errors import InputError
from flip.models.assembly import assemble
from flip.models.checkpoint import Checkpoint
from flip.models.export import ENCODER_FOLDER, HEAD_FILE, Usage
from flip.objectives import Classes, Prediction, Score


class Predictor:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.usage = usage = Usage.read(folder)
        self._checkpoint = Checkpoint(
            str(folder / ENCODER_FOLDER if usage.head == "mean" else folder), usage.max_length
        )
        assembly = assemble(
            self._checkpoint,
            Classes(usage.labels) if usage.labels else Score(),
            Recipe(head=usage.head),
            seed=0,
            device=device,
            token_budget=None,
        )
        self._learner = assembly.learner
        if usage.head == "mean":
            try:
                assembly.model.mean_head.load_state_dict(load_file(folder / HEAD_FILE))
            except (OSError, RuntimeError, SafetensorError) as error:
                raise InputError(f"{folder / HEAD_FILE} is missing or damaged: {error}") from None

    def __call__(self, columns: Sequence[Sequence[str]]) -> list[Prediction]:
        """`columns` is one list of texts, or two for pairs."""
        if self.usage.pairs not in (None, len(columns) > 1):
            raise InputError(
                "the model was trained on pairs: give a second text for each"
                if self.usage.pairs
                else "the model was trained on single texts, not on pairs"
            )
        if len(set(map(len, columns))) > 1:
            raise InputError(f"there are {len(columns[0])} texts and {len(columns[1])} to pair them with")
        if not columns[0]:
            return []
        split = Split(tuple(map(list, columns)), np.zeros(len(columns[0]), np.int64))
        logits = torch.from_numpy(self._learner.predict(self._checkpoint.tokenize(split)))
        return self._learner.objective.decode(logits)
