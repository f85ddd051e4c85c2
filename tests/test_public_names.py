"""The imports that docs/python.md promises."""

import re
from importlib import import_module
from pathlib import Path

import pytest

import flip
import flip.accounting

RELEASED = [
    *(f"flip.{name}" for name in ("InputError", "RunConfig", "RunError", "Summary", "predict", "resume", "simulate")),
    *(f"flip.accounting.{name}" for name in ("advantage", "calibrate", "delta_warning", "epsilon_spent")),
    *(f"flip.errors.{name}" for name in ("Damage", "Divergence", "InputError", "RunError")),
    "flip.config.RunConfig",
    "flip.summary.Summary",
    "flip.engine.learner.BackpropLearner",
    "flip.runtime.observer.Observer",
    "flip.runtime.control.Progress",
]
DOCUMENTED = re.findall(r"`(flip(?:\.\w+)+)", (Path(__file__).parents[1] / "docs/python.md").read_text())


@pytest.mark.parametrize("path", sorted({*RELEASED, *DOCUMENTED}))
def test_a_public_name_can_be_imported(path):
    module, _, name = path.rpartition(".")
    assert getattr(import_module(module), name).__name__.endswith(name)


def test_a_moved_name_is_the_same_object_as_in_its_new_home():
    from flip.runtime.control import Progress
    from flip.runtime.observer import Observer
    from flip.summary import Summary

    assert (Observer, Progress, Summary) == (flip.Observer, flip.Progress, flip.Summary)


def test_every_public_name_is_documented():
    public = {f"flip.{name}" for name in flip.__all__} | {f"flip.accounting.{name}" for name in flip.accounting.__all__}
    assert public <= set(DOCUMENTED)
