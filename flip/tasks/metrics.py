"""GLUE's metrics, as fractions."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from sklearn import metrics

_METRICS: dict[str, Callable[[NDArray[Any], NDArray[Any]], float]] = {
    "accuracy": metrics.accuracy_score,
    "f1": partial(metrics.f1_score, zero_division=0),
    "matthews_correlation": metrics.matthews_corrcoef,
    "pearson": lambda labels, predictions: np.corrcoef(labels, predictions)[0, 1],
    "spearman": lambda labels, predictions: stats.spearmanr(labels, predictions).statistic,
}


def score(names: Iterable[str], logits: NDArray[np.float32], labels: NDArray[Any]) -> dict[str, float]:
    """A single column of logits is a regression. A correlation with a constant is undefined, and counts as 0."""
    predictions = logits[:, 0] if logits.shape[1] == 1 else logits.argmax(1)
    with warnings.catch_warnings(action="ignore"):
        return {name: float(np.nan_to_num(_METRICS[name](labels, predictions))) for name in names}


def class_accuracy(label_names: Iterable[str], logits: NDArray[np.float32], labels: NDArray[Any]) -> dict[str, float]:
    """For each class that occurs. Clipping and noise tend to cost rare classes the most."""
    right = logits.argmax(1) == labels
    return {name: float(right[labels == label].mean()) for label, name in enumerate(label_names) if label in labels}
