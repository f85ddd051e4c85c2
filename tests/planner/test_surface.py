import numpy as np
import pytest

from flip.planner.surface import Surface
from tests.planner.synthetic import LAWS, RATIOS, synthetic_fit, true_loss, true_score

STEPS = np.arange(10.0, 170, 10)
PAIR = np.array([1e-3, 1e-2])


@pytest.mark.parametrize(("first", "last"), [(4, 80), (80, 160)], ids=["interpolated", "extrapolated"])
def test_the_fit_recovers_a_known_surface(first, last):
    generator = np.random.default_rng(1)
    points = np.exp(generator.uniform(np.log([first, RATIOS[0]]), np.log([last, RATIOS[-1]]), (100, 2)))
    for name, surfaces in zip(LAWS, synthetic_fit().surfaces, strict=True):
        found = [surfaces(steps=steps, ratio=ratio) for steps, ratio in points]
        errors = np.abs([each.loss for each in found] / true_loss(name, *points.T) - 1)
        assert errors.mean() < 0.03  # the truth ranges over a factor of 5 or more
        assert errors.max() < 0.08
        assert [each.score for each in found] == pytest.approx(true_score(name, *points.T), abs=0.05)


def test_cross_validation_shows_a_curve_that_breaks_the_law():
    fit = synthetic_fit()
    assert fit.left_out_errors().mean_loss < 0.08
    assert fit.second_half_errors().mean_loss < 0.04
    broken = fit.model_dump()
    losses = broken["variants"][0]["pilots"][3]["losses"]
    broken["variants"][0]["pilots"][3]["losses"] = [*losses[:10], *(2 * each for each in losses[10:])]
    fit = type(fit)(**broken)
    assert min(fit.left_out_errors().worst_loss, fit.second_half_errors().worst_loss) > 0.4


def test_a_monotone_surface_falls_with_steps_and_rises_with_noise_whatever_was_measured():
    surface = Surface(STEPS, PAIR, np.random.default_rng(0).uniform(0.2, 1, (2, len(STEPS))), monotone=True)
    values = np.array([[surface(steps=each, ratio=ratio) for each in range(10, 321, 10)] for ratio in PAIR])
    assert (np.diff(values, axis=1) <= 1e-12).all()
    assert (np.diff(values, axis=0) >= -1e-12).all()


def test_otherwise_a_loss_may_rise_again():
    surface = Surface(STEPS, PAIR, np.array([0.1 * STEPS**0.4, 0.1 * STEPS**0.3]), monotone=False)
    assert surface(steps=300, ratio=1e-3) == pytest.approx(0.1 * 300**0.4, rel=0.02)
    assert surface(steps=100, ratio=1e-2) == pytest.approx(0.1 * 100**0.3, rel=0.02)
