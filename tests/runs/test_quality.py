"""Noised scores: their bias, their intervals and the verdict."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from flip.clients.statistics import score_totals
from flip.engine.examples import Examples
from flip.kernels.twin import TorchKernels
from flip.objectives import Classes
from flip.runs.quality import Measurement

TWO = Classes(("rare", "usual"))


def totals(objective, labels, answers):
    return objective.totals(np.eye(len(objective.label_names))[answers], np.array(labels))


@pytest.mark.slow
def test_noised_accuracy_is_unbiased_and_its_interval_covers_the_true_one():
    """Each trial draws 300 held-out examples from a source on which the model is right 80% of the time."""
    generator, errors, covered, covered_exact = np.random.default_rng(0), [], [], []
    for _ in range(300):
        labels = generator.integers(2, size=300)
        answers = np.where(generator.random(300) < 0.8, labels, 1 - labels)
        learner = SimpleNamespace(
            objective=TWO,
            predict=lambda _, answers=answers: np.eye(2)[answers],
            kernels=TorchKernels(),
            parameters=SimpleNamespace(values=torch.zeros(1)),
        )
        noised = score_totals(learner, Examples.from_lists([[0]] * 300, [[0]] * 300, labels), noise_multiplier=5)
        scores = Measurement(TWO, noised.double().numpy(), 5 * TWO.sensitivity).scores()
        (low, high), exact = scores.intervals["accuracy"], (answers == labels).mean()
        errors.append(scores.metrics["accuracy"] - exact)
        covered.append(low <= 0.8 <= high)
        covered_exact.append(low <= exact <= high)
    # By the delta method, with noise of 5 * sqrt(2) on the counts of right and wrong answers.
    assert np.std(errors) == pytest.approx(5 * 2**0.5 * np.hypot(0.8, 0.2) / 300, rel=0.2)
    assert abs(np.mean(errors)) < 0.005
    assert 0.9 < np.mean(covered) < 0.997
    assert np.mean(covered_exact) > 0.95


@pytest.mark.parametrize(
    ("answers", "noise", "verdict"),
    [
        ([0] * 90 + [1] * 910, 0, "useful"),
        ([1] * 1000, 0, "no better than guessing"),
        ([0] * 80 + [1] * 820 + [0] * 100, 0, "useful"),  # less accurate than a constant, but it finds the rare class
        ([0] * 90 + [1] * 910, 300, "unknown"),
        ([1] * 100 + [0] * 900, 3, "no better than guessing"),
    ],
)
def test_the_verdict(answers, noise, verdict):
    found = Measurement(TWO, totals(TWO, [0] * 100 + [1] * 900, answers), noise).quality()
    assert (found.verdict, found.baseline, found.noisy) == (verdict, 0.9, noise > 0)


def test_a_few_points_above_guessing_among_many_classes_is_not_useful():
    many, labels = Classes(tuple(map(str, range(77)))), np.arange(3080) % 77
    answers = np.where(np.arange(3080) < 180, labels, (labels + 1) % 77)
    assert Measurement(many, totals(many, labels, answers)).quality().verdict == "no better than guessing"


def test_macro_f1_of_many_small_classes_is_not_drowned_by_their_noise():
    many, generator = Classes(tuple(map(str, range(77)))), np.random.default_rng(0)
    labels = generator.integers(77, size=1000)
    exact = totals(many, labels, np.where(generator.random(1000) < 0.85, labels, generator.integers(77, size=1000)))
    noised = [Measurement(many, exact + generator.normal(0, 7, len(exact)), 7).scores() for _ in range(20)]
    truth = many.measure(exact)["macro_f1"]
    assert np.mean([each.metrics["macro_f1"] for each in noised]) == pytest.approx(truth, abs=0.03)
    assert sum(low <= truth <= high for low, high in (each.intervals["macro_f1"] for each in noised)) >= 17
