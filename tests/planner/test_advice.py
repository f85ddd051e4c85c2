import pytest

from flip.config import RunConfig
from flip.mechanism import PrivacyPlan
from flip.planner import advice, validation
from flip.planner.choices import plan_of
from flip.planner.fit import Outcome, Trial
from flip.planner.options import Caps
from flip.protocol.training_request import Terms
from tests.planner.synthetic import synthetic_fit, true_loss, true_score

FIT = synthetic_fit()
SIZES = [3000] * 4
BUDGET = RunConfig(epsilon=2)
RUN = BUDGET.replace(model="small", learning_rate=0.0123, batch_size=256, local_steps=10)


def true_ratio(config, calibrate=plan_of):
    return calibrate(config, 1, 3000).noise_multiplier / config.batch_size / 2


def test_a_prediction_is_the_law_at_the_noise_that_the_budget_needs():
    prediction = advice.predict(FIT, RUN, SIZES)
    assert prediction.outcome.loss == pytest.approx(true_loss("small", 50, true_ratio(RUN)), rel=0.03)
    assert prediction.low < true_score("small", 50, true_ratio(RUN)) < prediction.high
    assert prediction.caveats == ("No run with as few rounds was measured.", "No held-out run has tested this fit.")


def rough_plan(config, client, examples):
    """Noise of the right form, with no calibration to wait for."""
    schedule = Terms.from_config(config, client).schedule(examples)
    noise = 0.7 + 2 * schedule.sample_rate * schedule.steps**0.5
    return PrivacyPlan.of(schedule, config.mechanism(), clip_norm=1, noise_multiplier=noise)


def test_the_recommendation_is_near_the_true_best_and_the_model_follows_the_cap(monkeypatch):
    monkeypatch.setattr("flip.planner.options.plan_of", rough_plan)
    for flops, expected in ((1e10, "small"), (1e12, "large")):
        bases = advice.fitted_options(FIT, BUDGET, SIZES)
        best = advice.frontier(FIT, bases, Caps(flops=flops))[-1].option
        assert (best.config.model, best.cost.flops <= flops) == (expected, True)
        rivals = [
            base.with_schedule(batch_size, local_steps)
            for base in bases
            for batch_size in (64, 200, 1000)
            for local_steps in (2, 6, 30)
        ]
        scores = [
            true_score(each.config.model, each.steps, true_ratio(each.config, rough_plan))
            for each in [best, *rivals]
            if each.cost.flops <= flops
        ]
        assert len(scores) > 2
        assert scores[0] > max(scores) - 0.003


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "other"}, "no pilots of other"),
        ({"train": "lora"}, "had other settings: train full"),
        ({"learning_rate": 0.1}, "learning_rate 0.0123"),
        ({"batch_size": 2000}, "batch size is 2000, outside the fitted range of 64 to 1024"),
        ({"local_steps": 33}, "steps is 165"),
        ({"epsilon": 0.1}, "noise-batch ratio"),
        ({"noise": "bsr"}, "says nothing about noise 'bsr'"),
        ({"fraction": 0.5}, "every client in every round"),
    ],
)
def test_a_question_outside_the_fit_is_refused(changes, message):
    with pytest.raises(advice.OutsideFit, match=message):
        advice.predict(FIT, RUN.replace(**changes), SIZES)


@pytest.mark.parametrize(
    ("changes", "sizes", "caveat"),
    [
        ({"local_steps": 30}, SIZES, "extrapolated from pilots of 80 steps"),
        ({"batch_size": 1000, "local_steps": 16}, SIZES, "27 passes over the data and the pilots made 7"),
        ({"task": "qnli"}, SIZES, "other data is untested"),
        ({"clients": 2}, SIZES[:2], "4 clients of equal size"),
    ],
)
def test_a_question_at_its_edge_is_flagged(changes, sizes, caveat):
    assert caveat in advice.predict(FIT, RUN.replace(**changes), sizes).caveats[0]


@pytest.mark.parametrize(
    ("predicted", "measured", "verdict"), [(0.85, 0.85, "gain"), (0.801, 0.85, "tie"), (0.81, 0.7, "loss")]
)
def test_a_gain_over_the_default_must_be_predicted_and_a_loss_always_counts(predicted, measured, verdict):
    def trial(name, *scores):
        predicted, measured = (Outcome(loss=1, score=score) for score in scores)
        settings = {"model": "small", "train": "full", "epsilon": 6}
        return Trial(name=name, settings=settings, flops=1, predicted=predicted, measured=measured)

    trials = (trial("default", 0.8, 0.8), trial("recommended", predicted, measured))
    assert validation.contest(FIT.model_copy(update={"trials": trials})).verdict == verdict
