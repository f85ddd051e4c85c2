"""Writes a trained model as a folder that needs no flip to be used.

With the stock head the folder is a transformers classifier. No stock class pools by the mean, so with that head it has
no config.json for one to load: it holds `encoder/` and `head.safetensors`. LoRA is merged in, and `adapter/` has it
unmerged for peft.
"""

import json
from pathlib import Path
from typing import Any, Literal, Self

from safetensors.torch import save_file
from torch import Tensor, nn

from flip.engine.architectures import architecture_of
from flip.engine.recipe import Head, Recipe
from flip.errors import InputError
from flip.models.checkpoint import Checkpoint
from flip.protocol.training_request import Record

ENCODER_FOLDER = "encoder"
HEAD_FILE = "head.safetensors"
ADAPTER_FOLDER = "adapter"
USAGE_FILE = "usage.json"


class Usage(Record):
    """What it takes to apply the model, beside its weights."""

    format_version: Literal[1] = 1
    head: Head
    labels: tuple[str, ...]  # empty for a regression
    pairs: bool | None  # None if the server had no examples to tell by
    max_length: int

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / USAGE_FILE).read_bytes())
        except (OSError, ValueError):
            raise InputError(f"{folder / USAGE_FILE} is damaged, or from a newer flip") from None


def export(checkpoint: Checkpoint, model: Any, recipe: Recipe, folder: Path, *, pairs: bool | None) -> None:
    weights = _centre_folded_in(model, recipe)
    adapters = {name: weights.pop(name) for name in list(weights) if ".lora_" in name}
    merged = _merge(weights, adapters)
    if recipe.head == "classifier":
        checkpoint.save(model, merged, folder)
    else:
        checkpoint.save(model.base_model, _under(model.base_model_prefix, merged), folder / ENCODER_FOLDER)
        save_file(_under("mean_head", weights), folder / HEAD_FILE)
    if adapters:
        _save_adapter(checkpoint, model, recipe, weights, adapters, folder / ADAPTER_FOLDER)
    labels = () if model.config.problem_type == "regression" else tuple(model.config.id2label.values())
    usage = Usage(head=recipe.head, labels=labels, pairs=pairs, max_length=checkpoint.max_length)
    (folder / USAGE_FILE).write_text(usage.model_dump_json(indent=2), encoding="utf-8")


def _centre_folded_in(model: Any, recipe: Recipe) -> dict[str, Tensor]:
    """W (x - c) + b is W x + (b - W c), so the exported head needs no centre."""
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if any(recipe.centre):
        parts = architecture_of(model)
        name = _name_of(parts.head or parts.pooler, model)
        weight = weights[f"{name}.weight"]
        weights[f"{name}.bias"] = weights[f"{name}.bias"] - weight @ weight.new_tensor(recipe.centre)
    return weights


def _merge(weights: dict[str, Tensor], adapters: dict[str, Tensor]) -> dict[str, Tensor]:
    return weights | {
        f"{layer}.weight": weights[f"{layer}.weight"].addmm(
            adapters[f"{layer}.lora_B.weight"], adapters[f"{layer}.lora_A.weight"]
        )
        for layer in _adapted_layers(adapters)
    }


def _save_adapter(
    checkpoint: Checkpoint,
    model: Any,
    recipe: Recipe,
    weights: dict[str, Tensor],
    adapters: dict[str, Tensor],
    folder: Path,
) -> None:
    heads: list[str] = []
    if recipe.head == "classifier":
        parts = architecture_of(model)
        heads = [_name_of(module, model) for module in (parts.pooler, parts.classifier)]
        tensors = adapters | {name: tensor for name, tensor in weights.items() if name.rpartition(".")[0] in heads}
    else:
        tensors = _under(model.base_model_prefix, adapters)
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if heads else "FEATURE_EXTRACTION",
        "base_model_name_or_path": checkpoint.reference,
        "revision": checkpoint.revision,
        "r": recipe.lora_rank,
        "lora_alpha": recipe.lora_rank,
        "target_modules": _adapted_layers(tensors),
        # peft wraps a module named "classifier" whole, and would wrap its children a second time.
        "modules_to_save": sorted({"classifier" if name.startswith("classifier.") else name for name in heads}) or None,
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    save_file(
        {f"base_model.model.{name}": each for name, each in tensors.items()}, folder / "adapter_model.safetensors"
    )


def _adapted_layers(tensors: dict[str, Tensor]) -> list[str]:
    return [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def _name_of(module: nn.Module, model: nn.Module) -> str:
    return str(next(name for name, each in model.named_modules() if each is module))
