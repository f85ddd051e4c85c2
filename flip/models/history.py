"""The runs behind a model. An export carries them in its own folder, so they survive a copy."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, TypeAdapter

from flip import formatting
from flip.errors import Damage
from flip.mechanism import Adjacency, Unit

HISTORY_FILE = "history.json"


class EarlierRun(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run_id: str | None = None
    name: str
    task: str
    unit: Unit = "row"
    epsilon: float | None  # None if it had no privacy, or if nothing is known of its privacy
    delta: float | None = None
    adjacency: Adjacency | None = None
    known: bool = True
    colluders: int | None = None  # under shared noise, `epsilon` assumes no more
    epsilon_alone: float | None = None

    @classmethod
    def of(cls, summary: BaseModel, *, run_id: str, name: str) -> Self:
        """From a run's summary. `name` is for a run that has none."""
        facts = summary.model_dump(include=set(cls.model_fields))
        return cls.model_validate(facts | {"name": facts["name"] or name, "run_id": run_id})

    def sentence(self) -> str:
        if not self.known:
            return f"The starting model was trained by {self.name}, and nothing records with what privacy."
        start = f"The starting model was trained in run {self.name}, on {self.task},"
        if self.epsilon is None:
            return f"{start} with no privacy: no epsilon holds for the rows that it saw."
        guarantee = formatting.guarantee(self.epsilon, self.delta, self.adjacency)
        shared = f" {formatting.assumption(self.colluders, self.epsilon_alone or 0)}" if self.colluders else ""
        adding = f"For a {self.unit} in both runs, the budgets add up."
        return f"{start} with {guarantee} for each {self.unit}.{shared} {adding}"


_HISTORY = TypeAdapter(tuple[EarlierRun, ...])


def write_history(folder: Path, runs: tuple[EarlierRun, ...]) -> None:
    """Into the export, and into each of its folders that is a checkpoint of its own."""
    for place in (folder, *filter(Path.is_dir, folder.iterdir())):
        (place / HISTORY_FILE).write_bytes(_HISTORY.dump_json(runs, indent=2) + b"\n")


def read_history(folder: Path) -> tuple[EarlierRun, ...]:
    """Oldest first, and empty for a model that flip did not train."""
    if (file := folder / HISTORY_FILE).exists():
        try:
            return _HISTORY.validate_json(file.read_bytes())
        except ValueError:
            raise Damage(f"{file} is damaged, so the model's earlier training is unknown: restore it") from None
    exports = [each for each in (folder, folder.parent) if (each / "usage.json").exists()]
    return (_from_run_folder(exports[0].parent),) if exports else ()


def _from_run_folder(run: Path) -> EarlierRun:
    """An export of flip 0.1.0 has no history, but it may still lie in its run's folder."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        status = json.loads((run / "status.json").read_bytes())
        return EarlierRun(name=run.name, **{key: status[key] for key in ("task", "epsilon", "delta", "adjacency")})
    return EarlierRun(name="an earlier release of flip", task="unknown data", epsilon=None, known=False)
