import json

import pytest
from typer.testing import CliRunner

import flip
from flip.cli.main import app
from flip.planner import advice, pilots, validation
from flip.planner.choices import plan_of
from flip.planner.costs import read_shape
from flip.planner.fit import read_fit, shipped_fit
from flip.planner.options import Option

pytestmark = pytest.mark.usefixtures("own_state")


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def plan(*arguments, status=0):
    return json.loads(invoke(*arguments, "--json", status=status).stdout)


@pytest.mark.parametrize(
    ("batch_size", "steps", "sigma", "ratio", "advantage"),
    [
        (64, 1332, 0.557, 8.70e-3, 0.224),
        (275, 310, 0.679, 2.47e-3, 0.268),
        (550, 155, 0.770, 1.40e-3, 0.289),
        (2750, 31, 1.152, 4.19e-4, 0.332),
        (2200, 155, 1.618, 7.36e-4, 0.405),
        (16837, 155, 10.407, 6.18e-4, 0.450),
    ],
)
def test_noise_and_advantage_match_the_reference(checkpoint, batch_size, steps, sigma, ratio, advantage):
    config = flip.RunConfig(model=checkpoint, rounds=1, local_steps=steps, batch_size=batch_size)
    option = Option(config, (16837,) * 4, read_shape(str(checkpoint)), 13)
    assert (option.noise_multiplier, option.ratio) == pytest.approx((sigma, ratio), rel=1.5e-3)
    assert option.averaged_ratio == pytest.approx(ratio / 2, rel=1.5e-3)
    assert option.advantage == pytest.approx(advantage, abs=1e-3)


def test_with_no_fit_it_shows_where_compute_stops_helping_and_names_no_winner(checkpoint):
    result = invoke("--model", checkpoint, "--examples", 16837, "--batch-size", 2200, "--steps", 155)
    text = " ".join(result.stdout.split())
    assert "2,200 155 20.3 1.619 7.36e-4 40.5%" in text
    assert "more compute stops helping at a batch of 4,400" in text
    assert "names no winner" in text
    assert "private data spends privacy" in text


def test_caps_bound_every_option_and_unequal_clients_are_averaged_by_size(checkpoint):
    asked = ["--model", checkpoint, "--examples", "600,1800", "--batch-sizes", "256,512"]
    options = plan(*asked, "--max-flops", 2e11)["options"]
    assert [each["batch_size"] for each in options] == [256, 512]
    for each in options:
        assert each["flops"] <= 2e11 < each["flops"] * (each["steps"] + 5) / each["steps"]
        config = flip.RunConfig(batch_size=each["batch_size"], local_steps=each["steps"] // 5)
        small, large = (plan_of(config, 1, size).noise_multiplier / each["batch_size"] for size in (600, 1800))
        assert each["averaged_ratio"] == pytest.approx(((small / 4) ** 2 + (3 * large / 4) ** 2) ** 0.5)
    between = (options[0]["advantage"] + options[1]["advantage"]) / 2
    assert len(plan(*asked, "--max-flops", 2e11, "--max-advantage", between)["options"]) == 1
    assert "within the caps" in plan(*asked, "--max-memory", 0.1, status=1)["error"]


def test_correlated_noise_shows_its_expected_error(checkpoint):
    asked = ["--examples", 16837, "--batch-size", 550, "--steps", 155, "--noise", "bsr", "--bands", 12]
    [option] = plan("--model", checkpoint, *asked)["options"]
    assert option["relative_error"] == pytest.approx(0.76, abs=0.01)


def test_pilots_resume_predictions_are_frozen_first_and_the_recommendation_runs(checkpoint, tmp_path, monkeypatch):
    folder, trained, sound_pilot = tmp_path / "pilots", [], pilots.Bench.pilot
    fit = ["fit", folder, "--models", f"{checkpoint}:head", "--max-examples", 600, "--max-eval-examples", 200]
    fit += ["--clients", 2, "--batch-size", 128, "--rounds", 4, "--local-steps", 3, "--ratios", "0.002,0.02,2"]

    def interrupted_once(bench, setup, ratio, on_round):
        trained.append(ratio)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return sound_pilot(bench, setup, ratio, on_round)

    monkeypatch.setattr(pilots.Bench, "pilot", interrupted_once)
    assert plan(*fit, status=1)["status"] == "stopped"
    assert plan(*fit)["held_out"] is None
    assert trained == [0.002, 0.02, 0.02, 2]
    quiet, _, loud = read_fit(folder).variants[0].pilots
    assert quiet.losses != loud.losses

    frozen, sound_simulate = [], flip.simulate
    monkeypatch.setattr(flip, "simulate", lambda run: frozen.append(read_fit(folder)) or sound_simulate(run))
    held_out = plan(*fit, "--validate")["held_out"]
    trials = read_fit(folder).trials
    assert held_out["count"] == len(trials) == 5
    assert [(each.predicted, None) for each in trials] == [(each.predicted, each.measured) for each in frozen[0].trials]
    summaries = [json.loads(file.read_text()) for file in folder.glob("runs/*/status.json")]
    assert sorted(each.measured.score for each in trials) == sorted(each["metrics"]["accuracy"] for each in summaries)
    assert plan(*fit, "--validate")["held_out"] == held_out
    assert len(frozen) == len(trials)

    file = tmp_path / "plan.toml"
    best = plan("--fit", folder, "--examples", 300, "--clients", 2, "--batch-size", 128, "--out", file)[
        "recommendation"
    ]
    [client, _] = sound_simulate(flip.RunConfig.from_file(file, out=tmp_path / "run")).clients
    assert (client.examples, client.steps, best["batch_size"]) == (300, best["steps"], 128)
    assert client.noise_multiplier == best["noise_multiplier"]


def test_the_shipped_fit_has_two_models_and_was_within_a_tenth_on_held_out_runs():
    fit = shipped_fit("sst2")
    assert len({variant.settings["model"] for variant in fit.variants}) >= 2
    errors = fit.held_out_errors()
    assert errors.count >= 6
    assert errors.mean_loss < 0.1
    assert len({trial.settings["batch_size"] for trial in fit.trials}) >= 3
    # The stored errors speak for today's fitting code only while it makes the predictions that were frozen.
    for trial in fit.trials[::4]:
        config = flip.RunConfig(task="sst2", **trial.settings)
        again = advice.predict(fit, config, validation.sizes_of(fit, config))
        assert again.outcome.loss == pytest.approx(trial.predicted.loss, rel=1e-3)
        assert again.low - 1e-6 <= trial.measured.score <= again.high + 1e-6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--examples", "10,x"], "examples is '10,x'"),
        (["--examples", "500,600", "--clients", 3], "2 values for 3 clients"),
        (["--examples", 500, "--steps", 7], "multiple of the 5 rounds"),
        (["--examples", 500, "--batch-size", 501], "batch_size is 501"),
        (["--examples", 500, "--max-flops", -1], "max_flops is -1"),
        (["--examples", 500, "--max-advantage", 30], "from 0 to 1"),
        (["--examples", 500, "--out", "plan.toml"], "only a fit can recommend"),
        (["--examples", 500, "--fit", "missing"], "No such file"),
        (["--examples", 500, "--fit", __file__], "is damaged or is no fit"),
        (["fit", "unused", "--data", "private.csv"], "add --public"),
        (["fit", "unused", "--ratios", "0.01"], "give at least 2"),
    ],
)
def test_a_wrong_question_is_explained(checkpoint, arguments, message):
    assert message in plan(*arguments, "--model", checkpoint, status=2)["error"]
