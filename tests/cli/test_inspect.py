import json
import os
import subprocess

import pytest
import typer
from typer.testing import CliRunner

from flip.cli.inspect import inspect
from tests.processes import FLIP

app = typer.Typer()
app.command()(inspect)


@pytest.fixture
def run(tmp_path):
    path = tmp_path / "reviews.csv"
    path.write_text("id;review;shop;label\n1;SECRET one;a;good\n2;SECRET two;b;bad\n3;SECRET one;b;good\n")
    return lambda *options: CliRunner().invoke(app, [str(path), *options])


def test_json_gives_counts_and_columns(run):
    result = run("--json")
    shown = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (shown["examples"], shown["labels"], shown["repeats"]) == (3, {"bad": 1, "good": 2}, 1)
    assert shown["columns"] == {"text": {"number": 2, "name": "review"}, "label": {"number": 4, "name": "label"}}
    assert "1 of 3 rows repeat" in result.stderr


def test_options_choose_the_column_and_the_classes(run):
    shown = json.loads(run("--json", "--label-column", "shop", "--labels", "b,a,c").stdout)
    assert list(shown["labels"].items()) == [("b", 2), ("a", 1), ("c", 0)]


def test_plain_output_describes_the_file_without_quoting_it(run):
    result = run()
    assert "semicolon-separated text, UTF-8" in result.stdout
    assert "Text column   2 (review)" in result.stdout
    assert "SECRET" not in result.output


def test_a_wrong_column_is_bad_input(run):
    result = run("--json", "--text-column", "body")
    assert result.exit_code == 2
    assert "2 ('review')" in json.loads(result.stdout)["error"]


def test_a_missing_file_is_bad_input(tmp_path):
    result = CliRunner().invoke(app, [str(tmp_path / "none.csv")])
    assert result.exit_code == 2
    assert "cannot read" in result.stderr


def test_labels_that_the_terminal_cannot_show_are_escaped(tmp_path):
    rows = "".join(f"review number {row},{['sûr', 'non'][row % 2]}\n" for row in range(20))
    (tmp_path / "rows.csv").write_text(f"text,label\n{rows}", encoding="utf-8")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"s\xfbr" in subprocess.check_output([*FLIP, "inspect", tmp_path / "rows.csv"], env=ascii_only)
