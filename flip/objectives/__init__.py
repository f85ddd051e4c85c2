"""What is learnt. An objective decides the labels, the head's width, the loss, the metrics and the decoding."""

from typing import Any

from flip.objectives.base import Objective, Prediction
from flip.objectives.classes import Classes
from flip.objectives.multi_label import MultiLabel
from flip.objectives.next_token import NextToken
from flip.objectives.score import Score

__all__ = ["Classes", "MultiLabel", "NextToken", "Objective", "Prediction", "Score", "objective_named", "objective_of"]


def objective_named(
    name: str, label_names: tuple[str, ...] = (), score_range: tuple[float, float] | None = None
) -> Objective:
    """The objective that a request or an exported model describes."""
    match name:
        case Classes.name:
            return Classes(label_names)
        case MultiLabel.name:
            return MultiLabel(label_names)
        case Score.name:
            return Score(score_range)
        case NextToken.name:
            return NextToken()
    raise ValueError(f"there is no objective {name!r}")


def objective_of(model: Any) -> Objective:
    """The objective that a stock transformers model was built for."""
    if model.get_output_embeddings() is not None:
        return NextToken()
    names = tuple(model.config.id2label.values())
    if model.config.problem_type == MultiLabel.problem_type:
        return MultiLabel(names)
    return Score() if len(names) == 1 else Classes(names)
