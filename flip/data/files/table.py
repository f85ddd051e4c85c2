"""What every format is read into, and what the user has said about it."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from flip.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

Source: TypeAlias = "Path | DataFrame | Dataset"


def source_name(source: Source) -> str:
    """A file's name, or an object's type. The object itself would print its rows."""
    return source.name if isinstance(source, Path) else type(source).__name__


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Columns go by name or by number from 1. What is None is found in the file."""

    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    client_column: str | None = None  # never guessed
    person_column: str | None = None  # never guessed
    labels: tuple[str, ...] | None = None
    objective: str = "classes"
    score_range: tuple[float, float] | None = None
    encoding: str | None = None
    separator: str | None = None
    quote: str | None = None
    bad_rows: str = "refuse"


class Row(NamedTuple):
    number: int  # where the user finds it: the line on which it starts, or its row or record
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def extent(self) -> int:
        """The number of cells up to the last that holds something."""
        return max((position for position, cell in enumerate(self.cells, 1) if cell), default=0)


@dataclass(frozen=True, kw_only=True)
class Table:
    path: Path
    format: str
    unit: str  # what a row's number counts
    rows: list[Row] = field(repr=False)
    names: tuple[str, ...] = ()  # empty unless they are surely names, since messages quote them
    separator: str | None = None
    lines: list[str] = field(default_factory=list, repr=False)  # of a text file, as they stand
    spans: dict[int, int] = field(default_factory=dict)  # rows that take several lines, and how many
    lists: dict[int, int] = field(default_factory=dict)  # columns that hold lists, and the first row that does
    empty_records: list[int] | None = None  # left out of `rows`; None where the file is lines or cells
    class_names: dict[int, tuple[str, ...]] = field(default_factory=dict)  # of columns whose type lists them
    notices: tuple[str, ...] = ()  # for the terminal only: they are computed from private rows

    def column(self, position: int) -> list[str]:
        return [row.cells[position] for row in self.rows]

    def describe(self, position: int) -> str:
        name = self.names[position] if self.names else ""
        return f"{position + 1} ({name!r})" if name else str(position + 1)

    def places(self, numbers: Sequence[int]) -> str:
        shown = ", ".join(map(str, numbers[:5])) + (f" and {len(numbers) - 5} more" if len(numbers) > 5 else "")
        return f"{self.unit}{'s' * (len(numbers) > 1)} {shown}"

    def error(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.unit} {number}: {problem}")


def make_row(number: int, values: Iterable[object]) -> Row:
    return Row(number, [_as_text(value) for value in values])


def _as_text(value: object) -> str:
    """A value reads the same whether its format has types or not."""
    match value:
        case str():
            # Cased tokenizers would tell apart spaces and accents that look the same.
            plain = unicodedata.normalize("NFC", value).replace("\xa0", " ")
            return plain.replace("\r\n", "\n").lstrip("\ufeff").strip()
        case list() | tuple():
            return "\x1f".join(map(_as_text, value))
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float() if value != value:
            return ""
        case float() if value.is_integer():
            return str(int(value))
    return str(value)
