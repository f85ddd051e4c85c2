"""Runs the frozen lower layers once for each example, and keeps their output on the client's disk.

The files are as private as the text: they have no noise, and only their owner can read them.
"""

import hashlib
import logging
import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from flip.engine.backbone import Backbone
from flip.engine.examples import Examples, offsets_of
from flip.engine.packing import PackedBatch, micro_batches
from flip.storage import cache_home, is_locked, replacing

MAX_CACHE_BYTES = 50 * 10**9
_SECONDS_BETWEEN_NOTICES = 60

logger = logging.getLogger(__name__)


def with_cached_features(encoder: Backbone, examples: Examples, token_budget: int) -> Examples:
    """The examples as rows of the frozen layers' output; as they are if none is frozen or there is no room."""
    if examples.features is not None or not encoder.frozen_blocks:
        return examples
    layout = feature_layout(encoder, examples)
    rows = layout.tokens
    # With the template, or else a quick second run would tell the server that two settings tokenise the rows alike.
    key = hashlib.sha256(
        f"{encoder.frozen_fingerprint} {examples.template} {examples.fingerprint()}".encode()
    ).hexdigest()
    path = cache_home() / "features" / f"{key}.npy"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            if (features := _read(path, (len(rows), encoder.width))) is None:
                _make_room(path, 4 * len(rows) * encoder.width)
                _write(path, encoder, examples, layout, token_budget)
                features = np.load(path, mmap_mode="r")
    except OSError as error:
        logger.warning("The frozen layers run on every step, which is slower: no cache in %s: %s", path.parent, error)
        return examples
    return replace(layout, features=features)


def feature_layout(encoder: Backbone, examples: Examples) -> Examples:
    """The examples with row numbers for tokens. Where every token has a row, a token type of 1 marks the mask."""
    if encoder.trains_head_only:
        offsets, marks = offsets_of(np.ones(len(examples), np.int64)), np.zeros(len(examples), bool)
    else:
        offsets, marks = examples.offsets, examples.tokens == encoder.mask_id
    return Examples(np.arange(offsets[-1], dtype=np.int32), marks.astype(np.int8), offsets, examples.labels)


def _read(path: Path, shape: tuple[int, int]) -> NDArray[np.float32] | None:
    with suppress(OSError, ValueError, EOFError):
        features: NDArray[np.float32] = np.load(path, mmap_mode="r")
        if features.shape == shape and features.dtype == np.float32:
            path.touch()
            return features
    return None


def _make_room(path: Path, needed: int) -> None:
    """Deletes the files that were used longest ago, and what a killed process left half written."""
    others = [file for file in path.parent.glob("*.npy*") if not is_locked(file.with_name(file.name[:64] + ".lock"))]
    held = needed
    for file in sorted(others, key=lambda file: -file.stat().st_mtime):
        if file.suffix == ".npy" and held + file.stat().st_size <= max(needed, MAX_CACHE_BYTES):
            held += file.stat().st_size
        else:
            file.unlink(missing_ok=True)
    # Half is left for the ledger and the checkpoint, which cannot be done without.
    if needed > shutil.disk_usage(path.parent).free / 2:
        raise OSError(f"it needs {needed / 1e9:.1f} GB, over half of the free space")


def _write(path: Path, encoder: Backbone, examples: Examples, layout: Examples, token_budget: int) -> None:
    """Not through a memory map, where a full disk would kill the process."""
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (len(layout.tokens), encoder.width)}
    with replacing(path) as draft, open(draft, "wb", opener=partial(os.open, mode=0o600)) as file, torch.no_grad():
        np.lib.format.write_array_header_1_0(file, header)
        start, done, noticed = file.tell(), 0, time.monotonic()
        for indices in micro_batches(examples, token_budget):
            batch = PackedBatch(examples.select(indices), encoder.parameters.values.device)
            features = encoder.frozen_features(batch).float().cpu().contiguous()
            lengths = layout.offsets[indices + 1] - layout.offsets[indices]
            for first_row, rows in zip(layout.offsets[indices], features.split(lengths.tolist()), strict=True):
                file.seek(start + 4 * encoder.width * first_row)
                file.write(rows.numpy().data)
            done += len(batch.tokens)
            if time.monotonic() - noticed > _SECONDS_BETWEEN_NOTICES:
                logger.info("Running the frozen layers once: %.0f%% of a data set", 100 * done / len(examples.tokens))
                noticed = time.monotonic()
