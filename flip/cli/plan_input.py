"""Lists that `flip plan` and `flip plan fit` take, with commas."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, get_args

from flip.errors import InputError

if TYPE_CHECKING:
    from flip.config import RunConfig

Number = TypeVar("Number", int, float)


def numbers(name: str, text: str | None, kind: Callable[[str], Number]) -> list[Number]:
    try:
        values = [] if text is None else [kind(part) for part in text.split(",")]
        if all(0 < value < math.inf for value in values):
            return values
    except ValueError:
        pass
    raise InputError(f"{name} is {text!r}: give {'whole ' * (kind is int)}numbers above 0, with commas between them")


def variants(config: "RunConfig", models: str) -> list["RunConfig"]:
    """Each model is a name, or a name, a colon and its training mode."""
    from flip.engine.recipe import TrainMode

    configs = []
    for entry in dict.fromkeys(part.strip() for part in models.split(",")):
        name, _, mode = entry.rpartition(":")
        configs.append(
            config.replace(model=name, train=mode) if mode in get_args(TrainMode) else config.replace(model=entry)
        )
    return configs
