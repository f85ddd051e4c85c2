"""What passes between the server and a client, to and from the content of Flower messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field
from torch import Tensor

from flip.engine.settings import OptimizerSettings
from flip.terms import Receipt, Record, Terms

Weights = dict[str, Tensor]
AnyRecord = TypeVar("AnyRecord", bound=Record)


class Introduction(Record):
    """A client's answer to the server's first question. Its size is public."""

    client: int = Field(ge=1)
    examples: int = Field(ge=1)


class Proposal(Record):
    """Asks a client to reserve a run's whole budget, or to confirm that it has."""

    run_id: str
    terms: Terms


class RoundRequest(Proposal):
    round: int = Field(ge=1)
    optimizer: OptimizerSettings


@dataclass(frozen=True)
class Release:
    """All that leaves a client in a round."""

    receipt: Receipt
    update: Weights = field(repr=False)  # its weights after the noisy steps, less those that it was sent


def encode_tensors(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})


def encode(record: Record, tensors: ArrayRecord | None = None) -> RecordDict:
    content = RecordDict({"record": ConfigRecord({"json": record.model_dump_json()})})
    if tensors is not None:
        content["tensors"] = tensors
    return content


def decode(kind: type[AnyRecord], content: RecordDict) -> AnyRecord:
    return kind.model_validate_json(str(content.config_records["record"]["json"]))


def decode_tensors(content: RecordDict) -> Weights:
    return {name: torch.from_numpy(array.numpy()) for name, array in content.array_records["tensors"].items()}
