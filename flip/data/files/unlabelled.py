"""Reads a file of texts to classify. It needs no labels, and may have a single column."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from flip.data.files import column_heuristics
from flip.data.files.columns import find_text_columns
from flip.data.files.header import separate_header, squared
from flip.data.files.reading import check_texts, read_table
from flip.data.files.table import Layout, Row, Table, make_row
from flip.errors import InputError

_SEARCHED_ROWS = 3
_TEXT_NAMES = set().union(*column_heuristics.TEXT_NAMES)
_PAIR_NAMES = set().union(*column_heuristics.PAIR_NAMES)


@dataclass(frozen=True)
class Texts:
    table: Table  # the whole file, so that predictions can be written beside its columns
    columns: tuple[list[str], ...] = field(repr=False)


def read_texts(path: Path, layout: Layout, *, pairs: bool | None) -> Texts:
    table = read_table(path)
    if table.rows and not table.names:
        header = _find_header(table, layout)
        table = _single_column(table, header) or (
            squared(_below(header, table), header) if header else separate_header(table, layout)
        )
    if not table.rows:
        raise InputError(f"{path} has no texts")
    positions = find_text_columns(table, layout)
    if pairs and len(positions) == 1:
        raise InputError(f"the model was trained on pairs: give --text-column and --pair-column for {path}")
    if pairs is False and len(positions) == 2:
        raise InputError(f"the model was trained on single texts, but {path} has pairs: give --text-column alone")
    notices = list(table.notices)
    if table.spans:
        notices.append(f"quotes join several lines into one row at {table.places(list(table.spans))}")
    if empty := _empty_rows(table):
        notices.append(f"no text, and so no prediction, for {table.places(empty)}")
    if not table.names and not layout.text_column and len(table.rows[0].cells) > 1:
        notices.append(
            f"column {positions[0] + 1} was taken for the text. If each line is one text, add the header 'text'"
        )
    return _texts_of(replace(table, notices=tuple(notices)), positions)


def typed_texts(texts: list[str] | None, pairs: list[str] | None) -> Texts:
    """Texts from the command line, as if a file held them."""
    columns = [column for column in (texts, pairs) if column]
    if len(set(map(len, columns))) > 1:
        raise InputError(f"there are {len(columns[0])} --text and {len(columns[1])} --pair: give one pair for each")
    rows = [make_row(number, cells) for number, cells in enumerate(zip(*columns, strict=True), 1)]
    table = Table(path=Path("--text"), format="", unit="number", rows=rows, names=("text", "pair")[: len(columns)])
    return _texts_of(table, range(len(columns)))


def _empty_rows(table: Table) -> list[int]:
    """Those that shift later predictions against the file."""
    if table.empty_records is not None:
        return table.empty_records
    return [
        number
        for row, following in pairwise(table.rows)
        for number in range(row.number + table.spans.get(row.number, 1), following.number)
    ]


def _texts_of(table: Table, positions: Sequence[int]) -> Texts:
    for position in positions:
        check_texts(table, position)
    return Texts(table, tuple(map(table.column, positions)))


def _find_header(table: Table, layout: Layout) -> Row | None:
    """With no labels to go by, the best sign is a cell that names the texts, and is no class like 'question'."""
    for row in table.rows[:_SEARCHED_ROWS]:
        for cell in row.cells:
            if _names_texts(cell, layout) and sum(cell in other.cells for other in table.rows) == 1:
                return row
    return None


def _below(header: Row, table: Table) -> Table:
    titles = [row.number for row in table.rows if row.number < header.number]
    skipped = [f"skipped {table.places(titles)}, above the header"] if titles else []
    rows = [row for row in table.rows if row.number > header.number]
    return replace(table, rows=rows, names=tuple(header.cells), notices=(*table.notices, *skipped))


def _single_column(table: Table, header: Row | None) -> Table | None:
    """A list of texts. Its commas belong to the text, whatever they made of the rows."""
    widths = Counter(len(row.filled) for row in table.rows)
    if table.separator is None:
        if max(widths) > 1:
            return None
        rows = [make_row(row.number, row.filled) for row in table.rows]
    elif header and len(header.cells) > 1:
        return None
    elif table.path.suffix.lower() == ".txt" and not (table.separator == "\t" and 1 not in widths):
        rows = [make_row(number, [line]) for number, line in enumerate(table.lines, 1) if line.strip()]
        table = replace(table, spans={}, notices=())
    elif header or widths.most_common(1)[0][0] == 1:
        rows = [row if row.extent == 1 else _as_written(table, row) for row in table.rows]
    else:
        return None

    table = replace(table, rows=[Row(row.number, row.cells[:1]) for row in rows])
    if header:
        return _below(Row(header.number, header.filled), table)
    if column_heuristics.is_short(rows[0].cells[0]):
        doubt = f"{table.unit} {rows[0].number} was read as a text. If it is a header, give --text-column"
        return replace(table, notices=(*table.notices, doubt))
    return table


def _names_texts(cell: str, layout: Layout) -> bool:
    """A known name, or a made-up one such as review_text. Two words with a space could be a text."""
    key = column_heuristics.name_key(cell)
    if key and key in (
        column_heuristics.name_key(layout.text_column or ""),
        column_heuristics.name_key(layout.pair_column or ""),
    ):
        return True
    words = set(key.split()) if " " not in cell else {key}
    return key in _PAIR_NAMES or not words.isdisjoint(_TEXT_NAMES)


def _as_written(table: Table, row: Row) -> Row:
    start = row.number - 1
    return make_row(row.number, ["\n".join(table.lines[start : start + table.spans.get(row.number, 1)])])
