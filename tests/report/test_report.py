import json
import shutil
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import flip
from flip.cli.main import app
from flip.report import comparison, report_text
from flip.report.facts import build_report
from flip.runs.folder import RunFolder
from flip.runs.index import known_runs
from flip.runs.totals import Survey
from tests.models import edit_config

MARKUP = "<img src=x onerror=alert(1)> [a](http://b.example) **c** | `d` $e$ www.f.example"

pytestmark = pytest.mark.usefixtures("own_state")


def simulate(settings, name="run", **changes):
    out = settings["out"].with_name(name)
    return RunFolder(flip.simulate(flip.RunConfig(**settings | {"out": out} | changes)).run).read()


def report(*arguments, status=0):
    result = CliRunner().invoke(app, ["report", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result


def test_the_report_gives_the_worst_client_first_and_verifies_in_every_form(settings, tmp_path):
    run = simulate(settings, epsilon="1,4,2", fraction=0.7, rounds=5)
    facts = json.loads(report(run.path, "--json", "--verify").stdout)
    assert [client["budget"] for client in facts["clients"]] == [4, 2, 1]
    assert facts["epsilon"] == facts["clients"][0]["epsilon"] == run.summary.epsilon
    by_class = facts["rounds"][-1]["class_accuracy"]
    assert min(by_class.values()) <= run.summary.metrics["accuracy"] <= max(by_class.values())
    text = report(run.path).stdout
    for title in ["In short", "Setting", "Unit", "Guarantee", "Accounting", "Not covered", "Risk", "Audit", "Hazards"]:
        assert f"## {title}" in text
    report(run.path, "--out", tmp_path / "saved.json")
    assert "Every recorded epsilon follows" in report(tmp_path / "saved.json", "--verify").stderr
    assert "File exists" in report(run.path, "--out", tmp_path / "saved.json", status=2).stderr


def halve(key):
    return lambda record: record.update({key: type(record[key])(record[key] / 2)})


@pytest.mark.parametrize(
    ("where", "change"),
    [
        (lambda facts: facts, halve("epsilon")),
        (lambda facts: facts, halve("delta")),
        (lambda facts: facts, lambda facts: facts.update(adjacency="replace-one")),
        (lambda facts: facts["rounds"], list.pop),
        (lambda facts: facts["risk"], halve("advantage")),
        (lambda facts: facts["spending"]["totals"][0], halve("epsilon")),
        (lambda facts: facts["clients"][1], halve("examples")),
        (lambda facts: facts["clients"], list.pop),
        (lambda facts: facts["clients"][1], halve("epsilon")),
        (lambda facts: facts["clients"][1], halve("steps")),
        (lambda facts: facts["clients"][1], halve("budget")),
        (lambda facts: facts["clients"][1]["plan"], halve("noise_multiplier")),
        (lambda facts: facts["rounds"][0]["releases"][0], halve("epsilon")),
        (lambda facts: facts["rounds"][0]["releases"][0]["plan"], halve("noise_multiplier")),
    ],
)
def test_a_changed_report_fails_to_verify(settings, tmp_path, where, change):
    facts = json.loads(report(simulate(settings).path, "--json").stdout)
    change(where(facts))
    (tmp_path / "changed.json").write_text(json.dumps(facts))
    assert "does not verify" in report(tmp_path / "changed.json", "--verify", status=1).stderr


@pytest.mark.parametrize("name", ["rounds.jsonl", "status.json", "config.json"])
def test_a_changed_run_folder_fails_to_verify(settings, name):
    run = simulate(settings)
    file = run.path / name
    claimed = "3.0" if name == "config.json" else repr(run.summary.epsilon)
    file.write_text(file.read_text().replace(claimed, "1.0"))
    assert "does not verify" in report(run.path, "--verify", status=1).stderr


@pytest.mark.parametrize("changes", [{"delta": 1e-9}, {"accountant": "rdp"}, {"clip_norm": 9}, {"rounds": 50}])
def test_settings_that_are_not_those_of_the_releases_fail_to_verify(settings, changes):
    run = simulate(settings)
    edit_config(run.path, **changes)
    assert "does not verify" in report(run.path, "--verify", status=1).stderr


def test_a_paused_run_verifies_and_a_baseline_claims_nothing(settings):
    paused = simulate(settings, pause=True, accountant="fsrdp")
    text = report(paused.path, "--verify", "--format", "markdown").stdout
    assert "If scores decided when to stop, rely on epsilon 3" in text
    assert "counted at their whole budgets, that is epsilon 3.0" in text
    baseline = simulate(settings, "baseline", epsilon=None, no_privacy=True)
    assert "No privacy" in report(baseline.path).stdout
    assert "no epsilon to verify" in report(baseline.path, "--verify", status=1).stderr


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_and_labels_stay_text(settings):
    facts = build_report(simulate(settings), Survey.of([]))
    last = facts.rounds[-1].model_copy(update={"class_accuracy": {MARKUP: 0.5}})
    facts = facts.model_copy(update={"name": MARKUP, "task": MARKUP, "warnings": (MARKUP,), "rounds": (last,)})
    from_markdown = MarkdownIt().enable("table").render(report_text.render(facts, "md"))
    for page in (Page(report_text.render(facts, "html")), Page(from_markdown)):
        assert not page.tags & {"img", "a", "strong", "code", "script", "link"}
        assert page.text.replace("\u2060", "").count(MARKUP) >= 5


def test_runs_on_the_same_data_add_up_wherever_they_are(settings, tmp_path):
    one, other = simulate(settings, "one"), simulate(settings, out=tmp_path / "far" / "away", epsilon=1)
    shutil.copytree(one.path, tmp_path / "copy")
    simulate(settings, "replace", adjacency="replace-one")
    found = {each.adjacency: each for each in build_report(one, Survey.of(known_runs(tmp_path))).spending.totals}
    assert (found["add-remove"].runs, found["replace-one"].runs) == (2, 1)
    assert found["add-remove"].epsilon == pytest.approx(one.summary.epsilon + other.summary.epsilon)
    assert found["add-remove"].delta == 2e-6

    shutil.rmtree(other.path)
    (tmp_path / "replace" / "status.json").write_text("torn")
    assert "2 runs could not be found or read, so the true total may be higher" in report(one.path).stdout


def test_one_file_by_two_paths_is_the_same_data(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    assert (
        flip.RunConfig(data=tmp_path / "link" / "a.csv").data_name == flip.RunConfig(data=tmp_path / "a.csv").data_name
    )


def test_only_the_settings_that_differ_are_listed(settings):
    runs = [simulate(settings, "one"), simulate(settings, "other", delta=1e-5, seed=1)]
    assert comparison.differences(runs) == {"delta": [1e-6, 1e-5], "seed": [0, 1]}
    assert comparison.variant_names(runs) == ["delta 1e-06", "delta 1e-05"]
    [reason] = comparison.incomparable(runs)
    assert reason.startswith("Delta differs")


def test_a_release_may_be_missing_only_from_a_round_that_went_on_without_a_client(settings, tmp_path):
    facts = json.loads(report(simulate(settings).path, "--json").stdout)
    facts["rounds"][1]["releases"].pop()
    for skipped_round, status in [(2, 0), (3, 1), (0, 1)]:
        facts["skipped"] = [{"round": skipped_round, "who": "client 3", "why": MARKUP}]
        (tmp_path / "saved.json").write_text(json.dumps(facts))
        report(tmp_path / "saved.json", "--verify", status=status)
    assert "<img" not in report(tmp_path / "saved.json", "--format", "html").stdout


def test_an_audit_whose_verdict_hides_its_figures_does_not_verify(settings, tmp_path):
    facts = json.loads(report(simulate(settings, rounds=1).path, "--json").stdout)
    audit = {"epsilon_claimed": 3, "epsilon_lower": 4, "epsilon_ceiling": 5, "delta": 1e-6, "confidence": 0.95}
    audit |= {"canaries": 9, "guesses": 9, "correct": 9, "checks": [], "subject": "", "version": "", "backend": "cpu"}
    for verdict, status in [("violation", 0), ("no violation found", 1)]:
        (tmp_path / "saved.json").write_text(json.dumps(facts | {"audits": [audit | {"verdict": verdict}]}))
        report(tmp_path / "saved.json", "--verify", status=status)


def test_runs_count_together_when_they_share_any_file(settings, tmp_path):
    north, south, west = files = [tmp_path / f"{name}.csv" for name in ("north", "south", "west")]
    for file in files:
        file.write_text("text,label\n" + "".join(f"{file.stem} review {row},{row % 2}\n" for row in range(80)))
    brief = settings | {"clients": 2, "rounds": 1, "local_steps": 1}
    runs = [simulate(brief, str(number), data=data) for number, data in enumerate([(north, south), south, west])]
    survey = Survey.of(known_runs(tmp_path))
    assert [build_report(run, survey).spending.totals[0].runs for run in runs] == [2, 2, 1]
