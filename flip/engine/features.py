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
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from flip.engine.encoder import PackedEncoder
from flip.engine.examples import Examples, offsets_of
from flip.engine.packing import PackedBatch, micro_batches
from flip.storage import cache_home, is_locked, replacing

MAX_CACHE_BYTES = 50 * 10**9
_SECONDS_BETWEEN_NOTICES = 60

logger = logging.getLogger(__name__)


def with_cached_features(encoder: PackedEncoder, examples: Examples, token_budget: int) -> Examples:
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


def feature_layout(encoder: PackedEncoder, examples: Examples) -> Examples:
    """The examples with row numbers for tokens."""
    offsets = offsets_of(np.ones(len(examples), np.int64)) if encoder.trains_head_only else examples.offsets
    return Examples(np.arange(offsets[-1], dtype=np.int32), np.zeros(offsets[-1], np.int8), offsets, examples.labels)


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


def _write(path: Path, encoder: PackedEncoder, examples: Examples, layout: Examples, token_budget: int) -> None:
    with replacing(path) as draft, torch.no_grad():
        draft.touch(mode=0o600)
        features = np.lib.format.open_memmap(draft, "w+", np.float32, (len(layout.tokens), encoder.width))
        with draft.open("r+b") as file:  # writing to a map of a full disk would kill the process
            os.posix_fallocate(file.fileno(), 0, draft.stat().st_size)
        done, noticed = 0, time.monotonic()
        for indices in micro_batches(examples, token_budget):
            batch = PackedBatch(examples.select(indices), encoder.parameters.values.device)
            features[layout.select(indices).tokens] = encoder.frozen_features(batch).float().cpu().numpy()
            done += len(batch.tokens)
            if time.monotonic() - noticed > _SECONDS_BETWEEN_NOTICES:
                logger.info("Running the frozen layers once: %.0f%% of a data set", 100 * done / len(examples.tokens))
                noticed = time.monotonic()
        features.flush()
