import pytest
import torch

from flip.errors import RunError
from flip.server.aggregation import FederatedAverage


def test_updates_are_weighted_by_declared_size_and_bad_ones_change_nothing():
    average = FederatedAverage({"a": torch.tensor([10.0, 10.0])})
    average.add({"a": torch.tensor([4.0, 0.0])}, examples=100)
    for bad in [{"a": torch.tensor([1.0])}, {"b": torch.ones(2)}, {"a": torch.tensor([1.0, torch.nan])}]:
        with pytest.raises(RunError, match="its update"):
            average.add(bad, examples=50)
    average.add({"a": torch.tensor([0.0, -4.0])}, examples=300)
    torch.testing.assert_close(average.result()["a"], torch.tensor([11.0, 7.0]))
