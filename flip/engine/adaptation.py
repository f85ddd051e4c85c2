"""Fits a stock classifier to a recipe: adds adapters and a head, and freezes what is not trained."""

import math
from typing import Any

import torch
from torch import nn

from flip.engine.architectures import Architecture, architecture_of
from flip.engine.recipe import Recipe
from flip.engine.stock import check_stock, is_stock
from flip.errors import InputError


def adapt(model: Any, recipe: Recipe) -> None:
    """Afterwards `requires_grad` marks the trained tensors. New ones are drawn from torch's generator."""
    if is_stock(model.config):
        check_stock(model.config, recipe)
        return
    parts = architecture_of(model)
    model.requires_grad_(False)
    modules = _modules_in_reach(parts, recipe)
    for module in modules:
        if recipe.train == "full":
            module.requires_grad_()
        elif recipe.train == "bias" and isinstance(module, nn.Linear | nn.LayerNorm):
            module.bias.requires_grad_()
        elif recipe.train == "lora" and isinstance(module, nn.Linear):
            _add_adapter(module, recipe.lora_rank)

    if recipe.head == "mean":
        model.mean_head = nn.Linear(parts.pooler.in_features, parts.classifier.out_features, dtype=model.dtype)
        for tensor in model.mean_head.parameters():
            nn.init.zeros_(tensor)
    else:
        parts.pooler.requires_grad_()
        parts.classifier.requires_grad_()


def _modules_in_reach(parts: Architecture, recipe: Recipe) -> list[nn.Module]:
    if recipe.layers is None:
        return [*parts.embeddings, *(module for block in parts.blocks for module in block.modules)]
    if recipe.layers > len(parts.blocks):
        raise InputError(f"layers is {recipe.layers}: the model has only {len(parts.blocks)}")
    return [module for block in parts.blocks[-recipe.layers :] for module in block.modules]


def _add_adapter(module: nn.Linear, rank: int) -> None:
    """LoRA (Hu et al. 2022) with peft's names and a scale of 1: the weight acts as W + B A."""
    dtype = module.weight.dtype
    module.lora_A = down = nn.Linear(module.in_features, rank, bias=False, dtype=dtype)
    module.lora_B = up = nn.Linear(rank, module.out_features, bias=False, dtype=dtype)
    with torch.no_grad():
        down.weight.normal_(std=1 / math.sqrt(module.in_features))
        up.weight.zero_()
