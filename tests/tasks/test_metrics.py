import math

import numpy as np
import pytest

from flip.tasks.metrics import score


def test_class_metrics_follow_from_the_confusion_matrix():
    labels = np.array([1, 1, 1, 1, 1, 0, 0, 0])
    logits = np.eye(2)[[1, 1, 1, 0, 0, 1, 0, 0]]  # 3 true and 1 false positives, 2 true and 2 false negatives
    assert score(["accuracy", "f1", "matthews_correlation"], logits, labels) == pytest.approx(
        {"accuracy": 5 / 8, "f1": 6 / 9, "matthews_correlation": 4 / math.sqrt(4 * 5 * 3 * 4)}
    )


def test_correlations():
    scores = score(["pearson", "spearman"], np.array([[0.0], [1], [4]]), np.array([0.0, 1, 2]))
    assert scores == pytest.approx({"pearson": 4 / math.sqrt(2 * 26 / 3), "spearman": 1})


def test_a_constant_prediction_scores_zero_not_nan():
    assert score(["pearson", "spearman"], np.ones((3, 1)), np.array([0.0, 1, 2])) == {"pearson": 0, "spearman": 0}
