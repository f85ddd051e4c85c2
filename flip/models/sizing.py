"""How many weights a recipe trains, from a model's configuration alone."""

import torch

from flip.engine.adaptation import adapt
from flip.engine.families import check_supported
from flip.engine.recipe import Recipe
from flip.errors import InputError
from flip.models import hub


def count_trained_weights(model: str, recipe: Recipe, labels: int) -> int:
    """`labels` is 0 for regression."""
    from transformers import AutoConfig, AutoModelForSequenceClassification  # seconds that most dry runs are spared

    folder = hub.model_folder(model, weights=False)
    try:
        config = AutoConfig.from_pretrained(folder, num_labels=max(1, labels), trust_remote_code=False)
    except Exception as error:  # each file's parser has errors of its own
        raise InputError(f"model {model!r} has no config.json that transformers can read") from error
    check_supported(config.to_dict(), recipe)
    with torch.device("meta"):
        skeleton = AutoModelForSequenceClassification.from_config(config)
        adapt(skeleton, recipe)
    return sum(tensor.numel() for tensor in skeleton.parameters() if tensor.requires_grad)
