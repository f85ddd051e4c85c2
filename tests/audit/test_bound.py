import numpy as np
import pytest
from scipy.special import expit

from flip.audit import bound


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "expected"),
    [
        (100, 100, 75, 0, 0.7022),
        (100, 100, 75, 1e-4, 0.6995),
        (1000, 100, 75, 1e-4, 0.6730),
        (1000, 1000, 1000, 1e-6, 5.8064),
        (10000, 10000, 9820, 0, 3.8744),
        (100000, 1510, 1439, 1e-5, 2.6759),
        (1000, 200, 100, 1e-6, 0),
        (1000, 200, 0, 1e-6, 0),
    ],
)
def test_the_bound_is_that_of_jax_privacy(canaries, guesses, correct, delta, expected):
    found = bound.lower_bound(canaries=canaries, guesses=guesses, correct=correct, delta=delta)
    assert found == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(("canaries", "expected"), [(1000, 5.1), (10_000, 7.4), (100_000, 9.4)])
def test_perfect_guesses_have_a_ceiling(canaries, expected):
    half = canaries // 2
    one_try = bound.lower_bound(canaries=canaries, guesses=half, correct=half, delta=1e-6)
    assert one_try == pytest.approx(expected, abs=0.05)
    assert one_try - 1.7 < bound.ceiling(canaries, delta=1e-6) < one_try  # trying several counts has a price


def test_randomised_response_raises_false_alarms_at_the_stated_rate():
    """The bound is tight for this mechanism, so the rate must be neither above 5% nor far below it."""
    right = np.random.default_rng(0).binomial(1000, expit(1), size=2000)
    bounds = {each: bound.lower_bound(canaries=1000, guesses=1000, correct=each, delta=0) for each in set(right)}
    assert 0.03 < np.mean([bounds[each] > 1 for each in right]) < 0.06


def test_the_attack_guesses_the_highest_scores():
    included = np.arange(80) % 2 == 0
    assert bound.best_attack(included * 1.0, included, delta=0) == bound.Attack(
        pytest.approx(bound.lower_bound(canaries=80, guesses=40, correct=40, delta=0, error_rate=0.05 / 3)), 40, 40
    )
    assert bound.best_attack(included * -1.0, included, delta=0).epsilon == 0
