"""Reads a file of texts to classify. It needs no labels, and may have a single column."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from flip.errors import InputError
from flip.tasks.files import clues
from flip.tasks.files.columns import find_text_columns
from flip.tasks.files.header import separate_header
from flip.tasks.files.reading import check_texts, read_table
from flip.tasks.files.table import Layout, Table, make_row


@dataclass(frozen=True)
class Texts:
    table: Table  # the whole file, so that predictions can be written beside its columns
    columns: tuple[list[str], ...] = field(repr=False)


def read_texts(path: Path, layout: Layout, *, pairs: bool) -> Texts:
    table = read_table(path)
    if table.rows and not table.names:
        table = _single_column(table, layout) or separate_header(table, layout)
    if not table.rows:
        raise InputError(f"{path} has no texts")
    positions = find_text_columns(table, layout)
    if pairs and len(positions) == 1:
        raise InputError(f"the model was trained on pairs: give --text-column and --pair-column for {path}")
    if not pairs and len(positions) == 2:
        raise InputError(f"the model was trained on single texts, but {path} has pairs: give --text-column alone")
    return _texts_of(table, positions)


def typed_texts(texts: list[str] | None, pairs: list[str] | None) -> Texts:
    """Texts from the command line, as if a file held them."""
    columns = [column for column in (texts, pairs) if column]
    if len(set(map(len, columns))) > 1:
        raise InputError(f"there are {len(columns[0])} --text and {len(columns[1])} --pair: give one pair for each")
    rows = [make_row(number, cells) for number, cells in enumerate(zip(*columns, strict=True), 1)]
    table = Table(path=Path("--text"), format="", unit="number", rows=rows, names=("text", "pair")[: len(columns)])
    return _texts_of(table, range(len(columns)))


def _texts_of(table: Table, positions: Sequence[int]) -> Texts:
    for position in positions:
        check_texts(table, position)
    return Texts(table, tuple(map(table.column, positions)))


def _single_column(table: Table, layout: Layout) -> Table | None:
    """A list of texts. Its commas belong to the text, whatever they made of the rows."""
    first = table.rows[0]
    names = {clues.name_key(layout.text_column or "")}.union(*clues.TEXT_NAMES) - {""}
    has_header = len(first.filled) == 1 and clues.name_key(first.filled[0]) in names
    width, count = Counter(len(row.filled) for row in table.rows).most_common(1)[0]
    is_table = any(
        sum(clues.name_key(cell) in clues.KNOWN_NAMES | names for cell in row.cells) for row in table.rows[:3]
    )
    is_prose = table.path.suffix.lower() == ".txt" and table.separator is not None and not (is_table and width > 1)
    if is_prose and not (table.separator == "\t" and width > 1):
        rows = [make_row(number, [line]) for number, line in enumerate(table.lines, 1) if line.strip()]
    elif width == 1 and count == len(table.rows) and table.separator is None:
        rows = [make_row(row.number, row.filled) for row in table.rows]
    elif table.separator and (has_header or (width == 1 and not is_table)):
        rows = [
            row if len(row.cells) == 1 else make_row(row.number, [table.lines[row.number - 1]]) for row in table.rows
        ]
    else:
        return None
    return replace(table, rows=rows[has_header:], names=(first.filled[0],) if has_header else ())
