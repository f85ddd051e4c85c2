"""Repeated whole runs of the 2-layer BERT on SST-2: four clients, five rounds, batches of 550, epsilon 6."""

from pathlib import Path
from typing import Any

import flip
from flip.config import DEMO_MODEL

SEEDS = range(3)


def accuracies(folder: Path, **settings: Any) -> list[float]:
    """On the dev set, in percent, for each seed. A run that was begun is finished, and one that is done is read."""
    config = flip.RunConfig(task="sst2", model=DEMO_MODEL, batch_size=550, epsilon=6, **settings)
    runs = [config.replace(seed=seed, out=folder / f"seed-{seed}") for seed in SEEDS]
    summaries = [flip.resume(run.out) if run.out and run.out.exists() else flip.simulate(run) for run in runs]
    return [100 * summary.metrics["accuracy"] for summary in summaries]
