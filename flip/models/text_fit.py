"""How much of the texts a model can read."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from flip.models.checkpoint import Checkpoint

_SAMPLED_ROWS = 5000
_SHARE_TO_WARN_OF = 0.05


class _Texts(Protocol):
    @property
    def columns(self) -> Sequence[Sequence[str]]: ...


@dataclass(frozen=True)
class TextFit:
    cut: float  # the share of examples that are longer than `max_length`
    unknown: float  # the share of the kept tokens that the vocabulary lacks
    warnings: tuple[str, ...]


def text_fit(checkpoint: Checkpoint, split: _Texts) -> TextFit:
    """Measured on up to 5,000 evenly spaced rows of `split.columns`, as in `text_fit(checkpoint, task.train)`.

    The result is an exact function of private rows. Show it in their owner's terminal, and never store or send it.
    """
    columns = [list(column[:: (len(column) - 1) // _SAMPLED_ROWS + 1]) for column in split.columns if len(column)]
    if not columns:
        return TextFit(0, 0, ())
    tokenizer = copy.deepcopy(checkpoint._tokenizer)  # a call leaves its truncation set, and an export saves that
    encoded = tokenizer(*columns, truncation=True, max_length=checkpoint.max_length + 1)["input_ids"]
    cut = sum(len(ids) > checkpoint.max_length for ids in encoded) / len(encoded)
    own_tokens = sum(map(len, encoded)) - len(encoded) * tokenizer.num_special_tokens_to_add(pair=len(columns) > 1)
    unknown_id = tokenizer.unk_token_id
    added = tokenizer("")["input_ids"].count(unknown_id)  # GPT-2 starts a text with the same token
    unknown = sum(ids.count(unknown_id) - added for ids in encoded) / max(own_tokens, 1)

    warnings = []
    if cut >= _SHARE_TO_WARN_OF:
        warnings.append(
            f"{cut:.0%} of the texts are longer than {checkpoint.max_length} tokens, and the model reads only that "
            "much of them. Raise --max-length to keep more"
        )
    if unknown >= _SHARE_TO_WARN_OF:
        warnings.append(
            f"{unknown:.0%} of the tokens are unknown to the model, which learns nothing from them. "
            "Check --encoding, or give a --model that knows this language"
        )
    return TextFit(cut, unknown, tuple(warnings))
