"""Finds, loads and exports pretrained checkpoints. No code from a checkpoint is ever run."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging as transformers_logging

from flip.data.task import Split
from flip.engine.examples import Examples
from flip.errors import InputError
from flip.models import hub
from flip.objectives import Objective

_HEAD_NAMES = ("classifier.", "pooler.", "score.")
_TOKENISED_AT_ONCE = 8192


class Checkpoint:
    """A model's configuration and tokenizer. Its weights are read only by `classifier`."""

    def __init__(self, name: str, max_length: int, revision: str | None = None) -> None:
        self._name = name
        self.max_length = max_length
        is_local = Path(name).expanduser().is_dir()
        self._folder = hub.model_folder(name, weights=True, revision=revision)
        self.reference = str(self._folder) if is_local else name
        self.revision = None if is_local else self._folder.name
        with self._reading():
            self._config: Any = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            self._tokenizer: Any = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        self._check_tokenizer()
        self.width: int = self._config.hidden_size

    def _check_tokenizer(self) -> None:
        config = self._config
        # Given no vocabulary file, transformers makes a tokenizer that reads every word as unknown.
        if not len(self._tokenizer.all_special_ids) < len(self._tokenizer) <= config.vocab_size:
            raise InputError(f"model {self._name!r} has no tokenizer that fits it: save its tokenizer beside it")
        reserved = config.pad_token_id + 1 if "roberta" in config.model_type else 0
        if self.max_length > (limit := config.max_position_embeddings - reserved):
            raise InputError(f"max_length is {self.max_length}: model {self._name!r} takes at most {limit} tokens")

    def tokenize(self, split: Split) -> Examples:
        """Each example's tokens depend on its own text alone."""
        starts = range(0, len(split), _TOKENISED_AT_ONCE)
        pieces = [self._tokenize(split, slice(start, start + _TOKENISED_AT_ONCE)) for start in starts or [0]]
        return replace(Examples.joined(pieces), template=self._template)

    def _tokenize(self, split: Split, rows: slice) -> Examples:
        tokens, token_types = self._encode([column[rows] for column in split.columns])
        # GPT-2's tokenizer adds no token of its own, and no example may be empty.
        tokens = [ids or [self._tokenizer.eos_token_id or 0] for ids in tokens]
        if token_types is None or getattr(self._config, "type_vocab_size", 1) <= 1:
            token_types = [[0] * len(ids) for ids in tokens]
        return Examples.from_lists(tokens, token_types, np.asarray(split.labels[rows]))

    def _encode(self, columns: list[list[str]]) -> tuple[list[list[int]], list[list[int]] | None]:
        """As calling the tokenizer would, less the offsets and the wrapping, which take half of its time."""
        tokenizer = self._tokenizer
        if not tokenizer.is_fast:
            encoded = tokenizer(*columns, truncation=True, max_length=self.max_length)
            return encoded["input_ids"], encoded.get("token_type_ids")
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.enable_truncation(self.max_length, direction=tokenizer.truncation_side)
        backend.encode_special_tokens = tokenizer.split_special_tokens
        encodings = backend.encode_batch_fast(columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)))
        has_types = "token_type_ids" in tokenizer.model_input_names
        return [each.ids for each in encodings], [each.type_ids for each in encodings] if has_types else None

    @cached_property
    def _template(self) -> str:
        digest = hashlib.sha256(str(self.max_length).encode())
        for path in (self._folder / name for name in hub.SMALL_FILES):
            digest.update(hashlib.sha256(path.read_bytes() if path.exists() else b"").digest())
        return digest.hexdigest()

    def classifier(self, objective: Objective, seed: int) -> Any:
        """The pretrained encoder under a head for these labels. The seed fixes whatever weights are new."""
        names = dict(enumerate(objective.output_names))
        with self._reading(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self._folder,
                id2label=names,
                label2id={name: number for number, name in names.items()},
                problem_type=objective.problem_type,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        new = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
        if lost := sorted(name for name in new if not any(head in name for head in _HEAD_NAMES)):
            raise InputError(f"model {self._name!r} has no weights that fit {lost[0]}: choose a whole checkpoint")
        model.has_new_head = bool(new)
        return model.eval()

    def save(self, model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Write a folder that stock transformers loads, and that truncates text as training did."""
        self._tokenizer.model_max_length = self.max_length
        with _quietly():
            model.save_pretrained(folder, state_dict=dict(weights))
            self._tokenizer.save_pretrained(folder)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with _quietly():
                yield
        except InputError:
            raise
        except Exception as error:  # each file's parser has errors of its own
            cause = str(error).partition("\n")[0]
            raise InputError(f"model {self._name!r} cannot be read as a transformers checkpoint: {cause}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers reports a new head at length, and draws bars for work that takes an instant."""
    verbosity, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()
