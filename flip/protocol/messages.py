"""What passes between the server and a client, to and from the content of Flower messages."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypeVar

import safetensors.torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from flip.engine.parameters import shapes_of
from flip.engine.recipe import Recipe
from flip.engine.settings import OptimizerSettings
from flip.errors import RunError
from flip.mechanism import MAX_EXAMPLES, MAX_STEPS, Adjacency, Budget
from flip.protocol.training_request import Receipt, Record, Terms

Weights = dict[str, Tensor]
AnyRecord = TypeVar("AnyRecord", bound=Record)
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^\P{Cc}*$")]

MISSHAPEN = "does not have the run's shape"
NOT_FINITE = "is not finite"
_LONGEST_REASON = 400
_PARCEL_BYTES = 20_000_000


class Unreadable(RunError):
    """The text completes "the request" or "its answer"."""

    def __init__(self) -> None:
        super().__init__("is malformed, or has a setting out of range")


class Introduction(Record):
    """What a site tells the server about itself. Its size is public."""

    examples: int = Field(ge=1, le=MAX_EXAMPLES)
    cap: Budget
    adjacency: Adjacency
    epsilon_spent: NonNegativeFloat
    delta_spent: NonNegativeFloat

    @property
    def epsilon_left(self) -> float:
        return _left(self.cap.epsilon, self.epsilon_spent)

    @property
    def delta_left(self) -> float:
        return _left(self.cap.delta, self.delta_spent)


class Blueprint(Record):
    """What a site needs to build the run's model from its own copy of the checkpoint."""

    model: Name  # on the hub, or else the last part of a folder's path
    on_hub: bool
    digest: str = Field(max_length=64)  # frozen weights never travel, so both ends must have the same
    max_length: int = Field(ge=8)
    label_names: tuple[Name, ...] = Field(max_length=10_000)  # empty for regression
    texts: int | None  # in an example, if the server has any to tell by
    recipe: Recipe

    @staticmethod
    def digest_of(folder: Path) -> str:
        digest = hashlib.sha256()
        patterns = "model*.safetensors", "pytorch_model*.bin", "encoder/model*.safetensors"
        for path in next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), []):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


class Proposal(Record):
    """Asks a client to reserve a run's whole budget, or to confirm that it has."""

    run_id: str = Field(pattern="^[0-9a-f]{32}$")  # it names a file
    client: int = Field(1, ge=1)
    terms: Terms
    optimizer: OptimizerSettings
    blueprint: Blueprint | None = None  # simulated clients share the server's model


class RoundRequest(Proposal):
    round: int = Field(ge=1, le=MAX_STEPS)


@dataclass(frozen=True)
class Release:
    """All that leaves a client in a round."""

    receipt: Receipt
    update: Weights = field(repr=False)  # its weights after the noisy steps, less those that it was sent


def encode_tensors(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    """In parcels: Flower makes several HTTP requests for each array, and holds an array thrice while it joins it."""
    parcels: list[Weights] = [{}]
    for name, tensor in tensors.items():
        if sum(each.nbytes for each in parcels[-1].values()) > _PARCEL_BYTES:
            parcels.append({})
        parcels[-1][name] = tensor
    packed = map(safetensors.torch.save, parcels)
    return ArrayRecord({str(at): Array("uint8", (len(data),), "safetensors", data) for at, data in enumerate(packed)})


def encode(record: Record, tensors: ArrayRecord | None = None) -> RecordDict:
    content = RecordDict({"record": ConfigRecord({"json": record.model_dump_json()})})
    if tensors is not None:
        content["tensors"] = tensors
    return content


def decode(kind: type[AnyRecord], content: RecordDict) -> AnyRecord:
    try:
        return kind.model_validate_json(str(content.config_records["record"]["json"]))
    except (ValueError, KeyError):
        raise Unreadable from None


def take_tensors(content: RecordDict) -> Weights:
    """Empties the message as it goes, so that the model is not in memory twice."""
    try:
        arrays = content.array_records["tensors"]
        parcels = [safetensors.torch.load(arrays.pop(key).data) for key in list(arrays)]
    except Exception:  # safetensors and torch each have their own ways to reject bytes
        raise Unreadable from None
    return {name: tensor for parcel in parcels for name, tensor in parcel.items()}


def check_tensors(tensors: Weights, *, like: Mapping[str, Tensor]) -> str | None:
    """What is wrong with weights or an update from the other end, if anything."""
    if shapes_of(tensors) != shapes_of(like) or any(tensors[name].dtype != like[name].dtype for name in like):
        return MISSHAPEN
    return None if all(tensor.isfinite().all() for tensor in tensors.values()) else NOT_FINITE


def _left(cap: float, spent: float) -> float:
    return max(0.0, float(Decimal(repr(cap)) - Decimal(repr(spent))))


def printable(reason: str) -> str:
    """The other end's words, fit for a terminal and for one line of a log."""
    return "".join(character if character.isprintable() else " " for character in reason[:_LONGEST_REASON])
