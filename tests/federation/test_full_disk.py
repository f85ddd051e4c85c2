"""A limit on the size of files fails real writes part of the way through, as a full disk does."""

import resource
from contextlib import contextmanager

import pytest

import flip
from flip.clients.ledger import Ledger
from flip.runs.folder import RunFolder
from flip.storage import append_line

pytestmark = pytest.mark.slow


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("owner", "write"),
    [(Ledger, "record"), *((RunFolder, name) for name in ("add_release", "commit_round", "write_model"))],
)
@pytest.mark.parametrize("room", [100, 5000])
def test_the_cause_is_named_and_the_run_resumes_within_its_budget(settings, monkeypatch, caplog, owner, write, room):
    flip.simulate(flip.RunConfig(**settings | {"rounds": 2}, accountant="rdp", pause=True))
    real = getattr(owner, write)

    def cramped(*arguments):
        with room_for(100 if write == "add_release" else room):
            real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, write, cramped)
        with pytest.raises(flip.RunError) as failure:
            flip.resume(settings["out"])
    assert "File too large" in (caplog.text if owner is Ledger else str(failure.value))
    assert "SafetensorError" not in caplog.text + str(failure.value)
    assert RunFolder(settings["out"]).read().summary.status == "failed"
    assert not list(settings["out"].glob("*.draft"))

    summary = flip.resume(settings["out"])
    assert (summary.status, [client.steps for client in summary.clients]) == ("completed", [8, 8, 8])
    assert 2.99 < summary.epsilon <= 3


def test_a_line_is_appended_whole_or_not_at_all(tmp_path):
    append_line(tmp_path / "lines", "first")
    with room_for(8), pytest.raises(OSError, match="too large"):
        append_line(tmp_path / "lines", "second")
    append_line(tmp_path / "lines", "third")
    assert (tmp_path / "lines").read_text() == "first\nthird\n"
