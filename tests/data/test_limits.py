import os

import pyarrow
import pytest
from pyarrow import parquet

import flip
from flip.data.files import limits
from flip.data.files.reading import read_file
from flip.data.files.table import Layout
from tests.data.test_files import workbook

ROWS = [[f"{number} " + "the same words " * 300, ["good", "bad"][number % 2]] for number in range(100)]


def test_a_huge_file_is_refused_unread(tmp_path):
    (path := tmp_path / "huge.csv").touch()
    os.truncate(path, 10**12)
    with pytest.raises(flip.InputError, match=r"huge.csv is over 2.0 GB"):
        read_file(path, Layout())


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_the_limit_is_on_the_unpacked_size(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"packed.{suffix}"
    if suffix == "xlsx":
        path.write_bytes(workbook(data=[["text", "label"], *ROWS]))
    else:
        parquet.write_table(pyarrow.Table.from_pylist([{"text": text, "label": label} for text, label in ROWS]), path)
    assert len(read_file(path, Layout()).labels) == 100
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    with pytest.raises(flip.InputError, match="over 100 kB unpacked"):
        read_file(path, Layout())


def test_an_endless_text_is_refused_by_its_line(tmp_path):
    (path := tmp_path / "rows.csv").write_text(f"text,label\nfine,good\n{'word ' * 200_001},bad\n")
    with pytest.raises(flip.InputError, match="line 3: the text has over 1,000,000 characters"):
        read_file(path, Layout())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients": 10_001}, "clients is 10001.*10000"),
        ({"rounds": 100_001}, "rounds is 100001.*100000"),
        ({"local_steps": 400_000}, "steps is 1200000.*1,000,000"),
    ],
)
def test_a_run_past_the_limits_is_refused_before_any_work(settings, changes, message):
    with pytest.raises(flip.InputError, match=message):
        flip.simulate(flip.RunConfig(**settings | changes))
    assert not settings["out"].exists()
