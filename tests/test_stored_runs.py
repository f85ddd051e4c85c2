"""A run that an earlier release stored, paused after its first round, with its ledgers, index note and model.

Never make these files anew: a new format gets a folder of its own beside them.
"""

import json
import shutil
from pathlib import Path

import pytest

import flip
from flip.report.facts import build_report
from flip.report.verify import mismatches
from flip.runs.folder import FORMAT_VERSION, RunFolder
from flip.runs.index import known_runs
from flip.runs.totals import Survey


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    """Its paths are stored as if it had lain in /sample."""
    home = shutil.copytree(Path(__file__).parent / f"stored-runs/format-{request.param}", tmp_path / "sample")
    for file in [*home.glob("*/*.json"), *home.glob("state/index/*")]:
        file.write_text(file.read_text().replace('"/sample/', f'"{home}/'))
    monkeypatch.setenv("FLIP_STATE_DIR", str(home / "state"))
    return home


def test_a_finished_run_is_listed_verified_and_applied(stored):
    folders = known_runs(stored / "nowhere")
    assert {folder.path.name for folder in folders} == {"finished", "finished-lora", "paused", "paused-head"}
    run = RunFolder(stored / "finished").read()
    assert (run.summary.status, len(run.rounds)) == ("completed", 2)
    assert not mismatches(build_report(run, Survey.of(folders)))
    (prediction,) = flip.predict(run.path, ["a good film"])
    assert prediction.probabilities == pytest.approx(json.loads((stored / "a-good-film.json").read_text()), abs=1e-5)


def test_a_paused_run_finishes_within_the_budget_that_it_reserved(stored):
    before = RunFolder(stored / "paused").read()
    summary = flip.resume(before.path)
    assert (summary.status, [client.steps for client in summary.clients]) == ("completed", [4, 4])
    assert before.summary.epsilon < summary.epsilon <= 2
    assert RunFolder(summary.run).read().rounds[0] == before.rounds[0]


def test_a_newer_format_is_refused_and_left_as_it_is(stored):
    file = stored / "paused/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    before = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
    with pytest.raises(flip.RunError, match="from a newer flip"):
        flip.resume(file.parent)
    assert before == {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_a_run_that_scores_exposed_rows_does_not_go_on_without_a_client_whose_data_changed(stored):
    """Otherwise a longer file would expose rows that have been trained on."""
    header, first, *rest = (stored / "rows.csv").read_text().splitlines()
    (stored / "rows.csv").write_text("\n".join([header, first.replace(" ", " good ", 1), *rest]) + "\n")
    with pytest.raises(flip.RunError, match="its data has changed"):
        flip.resume(stored / "paused", quorum=1)


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_a_resumed_run_learns_what_its_starting_model_was_trained_on(stored):
    earlier = [{"name": "first", "task": "rows.csv", "epsilon": None}]
    (stored / "base/history.json").write_text(json.dumps(earlier))
    assert [each.name for each in flip.resume(stored / "paused").inherited] == ["first"]
