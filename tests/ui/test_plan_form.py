import json
import shlex

import pytest
from typer.testing import CliRunner

from flip.cli.main import app
from tests.ui.test_pages import open_page, run

pytestmark = pytest.mark.usefixtures("own_state")


def offered(page):
    assert not page.error
    return shlex.split(page.code[0].value)


def test_the_rarer_settings_reach_the_command_and_leave_it_with_the_answers_they_depend_on(checkpoint):
    page = open_page("plan", model=str(checkpoint), accountant="fsrdp", clients=1, rounds=1)
    assert not {"--noise", "--train", "--head", "--learner", "--clipping", "--precision"} & set(offered(page))

    for name, answer in [("noise", "bisr"), ("learner", "forward")]:
        page.radio(f"plan_{name}").set_value(answer)
    run(run(page).radio("plan_adjacency").set_value("zero-out"))
    assert page.radio("plan_accountant").options == ["PLD", "RDP"]
    assert {"bisr", "head", "forward", "--repeats"} <= set(offered(page))
    summary = json.loads(CliRunner().invoke(app, [*offered(page)[1:], "--dry-run", "--json"]).stdout)
    assert (summary["sampler"], summary["adjacency"], summary["accountant"]) == ("epochs", "zero-out", "pld")
    assert float(page.dataframe[0].value["Noise multiplier"][0]) == summary["clients"][0]["noise_multiplier"]

    page.radio("plan_noise").set_value("independent")
    run(page.radio("plan_learner").set_value("backprop"))
    assert not {"--sampler", "--bands", "--repeats", "zero-out"} & set(offered(page))


def test_a_file_for_each_client_takes_the_place_of_the_shares(checkpoint, tmp_path):
    files = [tmp_path / "north.csv", tmp_path / "south.csv"]
    for file in files:
        file.write_text("text,label\n" + "".join(f"{file.stem} review {row},{row % 2}\n" for row in range(60)))
    data = ",".join(map(str, files))
    page = open_page("plan", model=str(checkpoint), task="own file", data=data, batch_size=10, way="No privacy")
    assert len(page.dataframe[0].value) == 2
    assert "--clients" not in page.code[0].value
