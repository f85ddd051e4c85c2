import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from flip.objectives import Classes, NextToken, Score

GLUE_METRICS = ("accuracy", "f1", "matthews_correlation", "macro_f1")


@pytest.mark.parametrize("classes", [2, 5])
def test_class_metrics_are_those_of_scikit_learn(classes):
    generator = np.random.default_rng(0)
    labels = generator.integers(classes, size=200)
    logits = generator.normal(size=(200, classes)) + np.eye(classes)[labels]
    objective, answers = Classes(tuple("abcde"[:classes]), GLUE_METRICS), logits.argmax(1)
    assert objective.measure_exactly(logits, labels) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, answers),
            "f1": metrics.f1_score(labels, answers, average=None)[-1],
            "matthews_correlation": metrics.matthews_corrcoef(labels, answers),
            "macro_f1": metrics.f1_score(labels, answers, average="macro"),
        }
    )
    precision, recall, _, count = metrics.precision_recall_fscore_support(labels, answers)
    totals = objective.totals(logits, labels)
    np.testing.assert_allclose(list(objective.by_class(totals).values()), np.transpose([precision, recall, count]))
    assert objective.baseline(totals) == pytest.approx(np.bincount(labels).max() / 200)


def test_correlations_are_those_of_scipy():
    outputs, labels, objective = np.array([[0.0], [1], [4]]), np.array([0.0, 1, 2]), Score((0, 5))
    pearson = stats.pearsonr(outputs[:, 0], labels).statistic
    assert objective.measure_exactly(outputs, labels) == pytest.approx({"pearson": pearson, "spearman": 1})
    assert objective.measure(objective.totals(outputs, labels))["pearson"] == pytest.approx(pearson)


def test_a_constant_prediction_scores_zero_not_nan():
    scores = Score().measure_exactly(np.ones((3, 1)), np.array([0.0, 1, 2]))
    assert (scores["pearson"], scores["spearman"]) == (0, 0)


@pytest.mark.parametrize(
    "objective", [Classes(("a", "b", "c")), Score((0, 2)), NextToken()], ids=lambda each: each.name
)
@pytest.mark.parametrize("value", [0, -1e30, 1e30, np.inf, np.nan])
def test_one_example_moves_the_totals_by_at_most_the_sensitivity(objective, value):
    outputs = np.float32([[value, 1, 0]])[:, : max(1, len(objective.output_names))]
    for label in range(3):
        assert np.linalg.norm(objective.totals(outputs, np.array([label]))) <= objective.sensitivity * (1 + 1e-12)
