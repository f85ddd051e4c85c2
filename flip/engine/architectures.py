"""Where each supported family of checkpoints keeps the layers of the encoder that they all share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from flip.engine.stock import STOCK_FAMILIES, check_stock, is_stock
from flip.errors import InputError

Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Block:
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_output: nn.Linear
    attention_norm: nn.LayerNorm
    expand: nn.Linear
    activation: Activation
    contract: nn.Linear
    output_norm: nn.LayerNorm

    @property
    def modules(self) -> list[nn.Module]:
        return [each for each in vars(self).values() if isinstance(each, nn.Linear | nn.LayerNorm)]


@dataclass(frozen=True)
class Architecture:
    words: nn.Embedding
    positions: nn.Embedding  # with a padding id, positions count from just after it, as in RoBERTa
    token_types: nn.Embedding | None
    embedding_norm: nn.LayerNorm
    blocks: list[Block]
    heads: int
    pooler: nn.Linear
    pooler_activation: Activation
    classifier: nn.Linear
    mean_head: nn.Linear | None = None  # takes the place of the pooler and the classifier

    @property
    def embeddings(self) -> list[nn.Module]:
        return [each for each in (self.words, self.positions, self.token_types, self.embedding_norm) if each]


def _bert_like(model: Any, pooler: nn.Linear, classifier: nn.Linear) -> Architecture:
    embeddings = model.base_model.embeddings
    return Architecture(
        words=embeddings.word_embeddings,
        positions=embeddings.position_embeddings,
        token_types=embeddings.token_type_embeddings,
        embedding_norm=embeddings.LayerNorm,
        blocks=[
            Block(
                query=layer.attention.self.query,
                key=layer.attention.self.key,
                value=layer.attention.self.value,
                attention_output=layer.attention.output.dense,
                attention_norm=layer.attention.output.LayerNorm,
                expand=layer.intermediate.dense,
                activation=layer.intermediate.intermediate_act_fn,
                contract=layer.output.dense,
                output_norm=layer.output.LayerNorm,
            )
            for layer in model.base_model.encoder.layer
        ],
        heads=model.config.num_attention_heads,
        pooler=pooler,
        pooler_activation=torch.tanh,
        classifier=classifier,
    )


def _bert(model: Any) -> Architecture:
    return _bert_like(model, model.bert.pooler.dense, model.classifier)


def _roberta(model: Any) -> Architecture:
    return _bert_like(model, model.classifier.dense, model.classifier.out_proj)


def _distilbert(model: Any) -> Architecture:
    embeddings = model.distilbert.embeddings
    return Architecture(
        words=embeddings.word_embeddings,
        positions=embeddings.position_embeddings,
        token_types=None,
        embedding_norm=embeddings.LayerNorm,
        blocks=[
            Block(
                query=layer.attention.q_lin,
                key=layer.attention.k_lin,
                value=layer.attention.v_lin,
                attention_output=layer.attention.out_lin,
                attention_norm=layer.sa_layer_norm,
                expand=layer.ffn.lin1,
                activation=layer.ffn.activation,
                contract=layer.ffn.lin2,
                output_norm=layer.output_layer_norm,
            )
            for layer in model.distilbert.transformer.layer
        ],
        heads=model.config.n_heads,
        pooler=model.pre_classifier,
        pooler_activation=torch.relu,
        classifier=model.classifier,
    )


_FAMILIES = {"bert": _bert, "roberta": _roberta, "xlm-roberta": _roberta, "distilbert": _distilbert}


def check_supported(config: Any) -> None:
    if is_stock(config):
        check_stock(config)
    elif config.model_type not in _FAMILIES:
        known = ", ".join([*_FAMILIES, *STOCK_FAMILIES])
        raise InputError(f"model is of type {config.model_type!r}: choose one of type {known}")
    elif getattr(config, "is_decoder", False):
        raise InputError("model is configured as a decoder: choose an encoder checkpoint")


def architecture_of(model: Any) -> Architecture:
    """`model` is a transformers sequence classifier."""
    check_supported(model.config)
    return replace(_FAMILIES[model.config.model_type](model), mean_head=getattr(model, "mean_head", None))
