"""What names and values suggest about a column. Names are compared in the form that `name_key` gives."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

# In each list, an earlier group of names wins over a later one.
LABEL_NAMES = [
    {"label", "labels", "gold label"},
    {"class", "target", "category", "sentiment", "polarity", "intent", "topic", "emotion", "is duplicate", "y"},
    {"intents", "tags", "score", "rating"},
]
TEXT_NAMES = [
    {"text", "texts"},
    {"sentence", "review", "comment", "message", "content", "body", "tweet", "utterance", "document", "feedback"},
]
PAIR_NAMES = [
    *((f"{stem} 1", f"{stem} 2") for stem in ("text", "sentence", "question")),
    *((f"{stem} a", f"{stem} b") for stem in ("text", "sentence", "question")),
    *(("question", second) for second in ("sentence", "answer", "passage", "context")),
    ("text", "text pair"),
    ("text", "pair"),
    ("premise", "hypothesis"),
    ("1 string", "2 string"),
]
IDENTIFIER_WORDS = {"id", "idx", "index", "unnamed", "user", "username", "author", "name", "email", "date"}
KNOWN_NAMES = {"id", "idx", "index"}.union(*LABEL_NAMES, *TEXT_NAMES, *PAIR_NAMES)
MISSING_WORDS = {"none", "na", "n/a", "nan", "null"}
USUAL_LABELS = {"positive", "negative", "neutral", "mixed", "yes", "no", "true", "false", "other", *MISSING_WORDS}

FEW_CLASSES = 5  # so few that even a tiny file may hold them all
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
# A space between letters, or a script that is written without spaces.
_WORDS = re.compile(r"[^\W\d]\S*\s+\S*\w|[\u0e00-\u0eff\u3040-\u9fff]{4}")


def name_key(name: str) -> str:
    """'Text_A', 'textA' and ' text a ' are one name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", unicodedata.normalize("NFKC", name))
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[A-Z])(?=\d)", " ", spaced).casefold()))


@lru_cache(maxsize=1024)
def label_spelling(label: str) -> str:
    """Without odd spaces, and without the '.0' that a column of floats gives whole numbers."""
    plain = " ".join(unicodedata.normalize("NFKC", label).replace("\u200b", "").replace("\u2212", "-").split())
    # NumPy's savetxt writes 1 as 1.000000000000000000e+00.
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][+-]\d\d?", plain) and float(plain).is_integer():
        return str(int(float(plain)))
    return re.sub(r"^(?:\+|(-))?(\d+)(?:[.,]0{1,2})?$", r"\1\2", plain)


def label_key(label: str) -> str:
    return label_spelling(label).casefold()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_short(cell: str) -> bool:
    """Short enough for the name of a column or a class."""
    return len(cell) <= 50 and len(cell.split()) <= 4 and not cell.endswith((".", "!", "?", "。"))


def holds_numbers(values: Sequence[str]) -> bool:
    return sum(map(is_number, values)) > len(values) / 2


def holds_words(values: Sequence[str]) -> bool:
    return sum(_WORDS.search(value[:200]) is not None for value in values) > len(values) / 2


def holds_classes(values: Sequence[str]) -> bool:
    """Two or more short values, which repeat."""
    filled = [value for value in values if value]
    distinct = len({label_key(value) for value in filled})
    most = max(len(filled) / 2, min(len(filled) - 1, FEW_CLASSES), 2)
    return 2 <= distinct <= most and sum(map(is_short, filled)) > len(values) / 2


def counts_rows(values: Sequence[str]) -> bool:
    return any(all(value == str(number) for number, value in enumerate(values, first)) for first in (0, 1))
