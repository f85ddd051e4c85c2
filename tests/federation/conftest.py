import pytest

import flip
from tests.tables import demo_rows, write_csv


@pytest.fixture
def own(checkpoint, tmp_path, own_state):
    """Runs on a file of 120 rows. Unless told otherwise, flip chooses the training."""
    usual = {"model": checkpoint, "clients": 2, "rounds": 2, "epsilon": 3, "max_length": 16, "device": "cpu"}
    usual["data"] = write_csv(tmp_path / "rows.csv", demo_rows(0, 120))

    def simulate(name="run", observer=None, **changes):
        settings = {key: value for key, value in (usual | changes).items() if value is not None}
        return flip.simulate(flip.RunConfig(**settings, out=tmp_path / name), observer=observer)

    return simulate
