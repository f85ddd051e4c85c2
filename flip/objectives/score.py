"""A number for each example: regression."""

import warnings
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional

from flip.objectives.base import Labels, Objective, Outputs, Prediction, Totals


@dataclass(frozen=True)
class Score(Objective):
    """The totals are the count and the moments of answers and labels, with the range scaled to run from -1 to 1."""

    name = "score"
    problem_type = "regression"
    sensitivity = 6**0.5
    label_type = np.float32

    score_range: tuple[float, float] | None = None
    metrics: tuple[str, ...] = ("pearson", "spearman")

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("score",)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(outputs.squeeze(1), labels.to(outputs.dtype), reduction="none")

    def totals(self, outputs: Outputs, labels: Labels) -> Totals:
        low, high = self.score_range or (0, 1)
        x, y = (
            np.nan_to_num(2 * (each.astype(float) - low) / (high - low) - 1).clip(-1, 1)
            for each in (outputs[:, 0], labels)
        )
        return np.array([len(x), x.sum(), y.sum(), x @ x, y @ y, x @ y])

    def measure(self, totals: Totals) -> dict[str, float]:
        count, x, y, xx, yy, xy = totals
        spreads = max(0, count * xx - x * x) * max(0, count * yy - y * y)
        return {"pearson": float(np.clip((count * xy - x * y) / spreads**0.5, -1, 1)) if spreads else 0.0}

    def measure_exactly(self, outputs: Outputs, labels: Labels) -> dict[str, float]:
        """A correlation with a constant is undefined, and counts as 0."""
        from scipy import stats

        with warnings.catch_warnings(action="ignore"):
            pearson, spearman = (
                np.corrcoef(labels, outputs[:, 0])[0, 1],
                stats.spearmanr(labels, outputs[:, 0]).statistic,
            )
        return {"pearson": float(np.nan_to_num(pearson)), "spearman": float(np.nan_to_num(spearman))}

    def baseline(self, totals: Totals) -> float:
        return 0.0

    def sampling_variance(self, totals: Totals) -> Totals:
        _, _, _, xx, yy, _ = totals.clip(min=0)
        return np.array([0, xx, yy, 0, 0, xx * yy / max(1, totals[0])])

    def decode(self, outputs: Tensor) -> list[Prediction]:
        return [Prediction(score, {}) for score in outputs[:, 0].tolist()]
