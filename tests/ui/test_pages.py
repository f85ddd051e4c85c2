import json
import shlex
import tomllib
from pathlib import Path

import pytest
from streamlit.testing.v1 import AppTest
from typer.testing import CliRunner

import flip
from flip import ui
from flip.cli.main import app
from flip.federation.launcher import Launch

pytestmark = pytest.mark.usefixtures("own_state")


def open_page(name, **answers):
    page = AppTest.from_file(Path(ui.__file__).with_name("streamlit_app.py"), default_timeout=120)
    for key, value in answers.items():
        page.session_state[f"plan_{key}"] = value
    return run(page.switch_page(f"views/{name}.py"))


def run(element):
    page = element.run()
    assert not page.exception
    return page


def texts(elements):
    return " ".join(element.value for element in elements).replace("\\", "")


def metrics(page):
    return {metric.label: metric.value for metric in page.metric}


def button(page, label):
    return next(each for each in page.button if each.label == label)


@pytest.fixture
def plan(checkpoint):
    return lambda **answers: open_page("plan", model=str(checkpoint), **answers)


@pytest.fixture
def simulate(settings, tmp_path):
    return lambda name, **changes: flip.simulate(flip.RunConfig(**settings | {"out": tmp_path / name} | changes))


def test_the_plan_is_that_of_the_command_it_offers_and_starts_nothing(plan, tmp_path):
    page = plan()
    run(page.select_slider[0].set_value(2.0))
    run(page.radio("plan_accountant").set_value("fsrdp"))
    assert page.number_input("plan_epsilon").value == 2
    assert "Its sampler is **fixed**" in texts(page.caption)

    dry_run = CliRunner().invoke(app, [*shlex.split(page.code[0].value)[1:], "--dry-run", "--json"])
    summary = json.loads(dry_run.stdout)
    assert (summary["accountant"], summary["sampler"]) == ("fsrdp", "fixed")
    assert 1.99 < summary["epsilon"] <= 2
    clients, accountants = (frame.value for frame in page.dataframe)
    assert list(clients["Noise multiplier"].astype(float)) == [each["noise_multiplier"] for each in summary["clients"]]
    assert list(accountants["Sampler"]) == ["poisson", "poisson", "fixed"]
    assert accountants["Noise multiplier"].astype(float).is_monotonic_increasing
    assert not list(tmp_path.rglob("*.*"))


def test_the_offered_file_gives_the_same_configuration():
    config = flip.RunConfig(clients=2, epsilon="1,2.5", data='a "b".csv', labels="x,y", pause=True, model=None)
    assert flip.RunConfig(**tomllib.loads(config.to_toml())) == config


def test_a_risk_gives_an_epsilon(plan):
    page = plan(way="From a risk", detection=4.0)
    assert metrics(page)["Detection, at most"] == "4%"
    assert "--epsilon" in page.code[0].value


def test_each_client_may_have_its_own_epsilon(plan):
    clients = plan(way="One per client", clients=2, epsilons="1, 5").dataframe[0].value
    assert list(clients["Epsilon"].astype(float)) == pytest.approx([1, 5], rel=0.005)


def test_weak_choices_are_warned_of(plan):
    warnings = texts(plan(delta=1e-3, batch_size=2000, rows=3).warning)
    assert "is not below 1 / 3000" in warnings
    assert "Client 1 is small for this batch size" in warnings
    assert "For a person with 3 rows" in warnings


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"batch_size": 5000}, "client 1 has only 3000 examples"),
        ({"epsilon": -1.0}, "epsilon is -1.0"),
        ({"epsilon": 0.01, "accountant": "fsrdp"}, "out of reach"),
        ({"way": "One per client", "epsilons": "1,2"}, "2 values for 4 clients"),
        ({"task": "own file", "data": "missing.csv"}, "missing.csv"),
    ],
)
def test_a_wrong_choice_is_explained_and_cannot_be_launched(plan, answers, message):
    page = plan(**answers)
    assert message in texts(page.error)
    assert not page.button


def test_an_own_file_is_planned(plan, tmp_path):
    (tmp_path / "mine.csv").write_text("text,label\n" + "".join(f"review number {i},{i % 2}\n" for i in range(400)))
    page = plan(task="own file", data=str(tmp_path / "mine.csv"), batch_size=10)
    assert "not protected" in texts(page.warning)
    assert "mine.csv" in page.code[0].value


def test_launch_starts_one_run_with_the_chosen_settings(plan, monkeypatch):
    spawned = []
    monkeypatch.setattr(Launch, "_spawn", lambda _, *arguments: spawned.append(arguments))
    monkeypatch.setattr("streamlit.switch_page", lambda _: None)  # as if the second click came first
    page = plan(epsilon=1.5)
    for _ in range(2):
        run(button(page, "Launch").click())
    [(command, file, _out)] = spawned
    assert (command, flip.RunConfig.from_file(file).epsilon) == ("simulate", 1.5)


@pytest.mark.parametrize("name", ["run", "compare", "report"])
def test_a_page_with_no_runs_says_how_to_start(name):
    assert "no runs yet" in texts(open_page(name).info)


def test_a_run_from_a_terminal_appears_wherever_it_is(simulate, tmp_path):
    summary = simulate("far/away", pause=True)
    page = open_page("run")
    assert (metrics(page)["Status"], metrics(page)["Rounds finished"]) == ("Paused", "1 of 3")
    assert float(metrics(page)["Epsilon spent (add-remove)"]) == pytest.approx(summary.epsilon, abs=1e-3)
    assert metrics(run(button(page, "Stop").click()))["Status"] == "Stopped"
    assert button(page, "Resume")


def test_a_failure_shows_its_cause(simulate):
    with pytest.raises(flip.RunError):
        simulate("run", optimizer="sgd", learning_rate=1e30)
    page = open_page("run")
    assert metrics(page)["Status"] == "Failed"
    assert "training diverged" in texts(page.error)
    assert not page.button


def test_compare_flags_other_terms_and_adds_runs_up(simulate):
    simulate("one"), simulate("two", delta=1e-5), simulate("three", adjacency="replace-one")
    simulate("baseline", epsilon=None, no_privacy=True)
    page = open_page("compare")
    assert "Delta differs" in texts(page.warning)
    assert "Adjacency differs" in texts(page.warning)
    assert set(page.dataframe[0].value) == {"Run", "delta", "adjacency", "no privacy", "learning rate"}
    assert "2 runs spent epsilon 5.99" in texts(page.markdown)
    assert "1 run had no privacy" in texts(page.markdown)


def test_the_report_page_says_whether_the_record_verifies(simulate):
    summary = simulate("run")
    assert "and agree" in texts(open_page("report").success)
    for file in (summary.run / "rounds.jsonl", summary.run / "status.json"):
        file.write_text(file.read_text().replace(repr(summary.epsilon), "0.5"))
    assert "does not verify" in texts(open_page("report").error)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("config.json", "{", "["),
        ("config.json", '"format_version": 1', '"format_version": 99'),
        ("rounds.jsonl", "\n", ""),
        ("status.json", '"epsilon": 2.', '"epsilon": NaN, "was": 2.'),
        ("status.json", '"epsilon": 2.', '"epsilon": 1.'),
        ("status.json", '"poisson"', "null"),
        ("status.json", '"client": 2', '"client": 9'),
    ],
)
def test_a_damaged_run_is_shown_as_such_and_breaks_no_page(simulate, plan, name, old, new):
    simulate("whole")
    file = simulate("torn").run / name
    file.write_text(file.read_text().replace(old, new))
    assert "torn" in texts(open_page("compare").warning)
    for page in ("run", "report"):
        assert "torn" in texts(open_page(page).error)
    assert button(plan(way="No privacy"), "Launch")
