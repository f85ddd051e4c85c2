import json
import shlex

import pytest
from typer.testing import CliRunner

from flip.cli.main import app
from tests.planner.synthetic import synthetic_fit
from tests.ui.test_pages import button, metrics, open_page, run, texts

pytestmark = pytest.mark.usefixtures("own_state")


@pytest.fixture
def plan(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "fit.json").write_text(synthetic_fit({"small": str(checkpoint)}).model_dump_json())
    monkeypatch.setattr("flip.planner.advice.BATCH_REACH", 1)  # fewer runs to calibrate
    for slow in ("by_accountant", "by_batch_size"):
        monkeypatch.setattr(f"flip.planner.choices.{slow}", lambda *_: [])
    return lambda **answers: open_page("plan", fit=str(tmp_path), model=str(checkpoint), **answers)


def test_one_click_applies_the_recommendation_and_its_accuracy_follows_epsilon(plan):
    page = plan(epsilon=2.0)
    assert metrics(page)["Predicted accuracy"] == "Unknown"
    assert "learning_rate 0.0123" in texts(page.caption)
    recommended = texts(page.markdown)

    run(button(page, "Apply the recommendation").click())
    flags = shlex.split(page.code[0].value)[1:]
    summary = json.loads(CliRunner().invoke(app, [*flags, "--dry-run", "--json"]).stdout)
    steps = summary["clients"][0]["steps"] // 5
    assert f"batches of {summary['batch_size']:,}, 5 rounds of {steps} steps" in recommended
    assert f"Predicted accuracy: {(predicted := metrics(page)['Predicted accuracy'])}" in recommended
    assert "--learning-rate 0.0123" in page.code[0].value

    assert metrics(run(page.select_slider[0].set_value(0.5)))["Predicted accuracy"] < predicted
    run(page.number_input("plan_local_epochs").set_value(0.1))
    assert "--local-epochs 0.1" in page.code[0].value
    assert "--learning-rate" not in page.code[0].value


def test_a_fit_that_cannot_be_read_is_explained(plan, tmp_path):
    (tmp_path / "fit.json").write_text("{}")
    assert "is damaged or is no fit" in texts(plan().error)
