"""Reads one file of labelled examples, whatever its format."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flip.data.files import column_heuristics
from flip.data.files.columns import find_columns
from flip.data.files.decoding import WINDOWS, decode
from flip.data.files.delimited import read_delimited
from flip.data.files.header import separate_header
from flip.data.files.labels import Classes, read_classes, read_label_sets, read_scores, sorted_names
from flip.data.files.limits import MAX_TEXT_CHARACTERS, read_bounded
from flip.data.files.records import read_json, read_object, read_parquet
from flip.data.files.table import Layout, Source, Table, make_row
from flip.data.files.workbook import read_workbook
from flip.errors import InputError

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "is an old xls workbook, or has a password: save it as xlsx with none",
    b"\x1f\x8b": "is compressed: unpack it first",
    b"%PDF-": "is a PDF: export the table as CSV or xlsx",
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class Reading:
    format: str
    texts: tuple[list[str], ...] = field(repr=False)  # one column, or two for pairs
    labels: list[Any] = field(repr=False)  # class numbers, tuples of them or scores; all 0 for next-token
    label_names: tuple[str, ...]
    clients: list[int] = field(repr=False)  # each row's, from 0, if a column names them
    client_names: tuple[str, ...] = field(repr=False)
    persons: list[int] = field(repr=False)  # likewise
    person_names: tuple[str, ...] = field(repr=False)  # normalised, so that they can be compared between files
    columns: dict[str, tuple[int, str | None]]  # for text, pair, label and client: the number from 1, and the name
    repeats: int  # rows whose text an earlier row has too
    notices: tuple[str, ...]  # for the terminal only, like repeats: both are computed from private rows


def read_file(source: Source, layout: Layout) -> Reading:
    table = read_table(source) if isinstance(source, Path) else read_object(source)
    path = table.path
    if layout.objective == "next-token" and path.suffix.lower() == ".txt" and not layout.person_column:
        lines = [make_row(number, [line]) for number, line in enumerate(table.lines, 1) if line.strip()]
        table = replace(table, rows=lines, names=("text",), notices=())
    if table.rows and not table.names:
        table = separate_header(table, layout)
    if not table.rows:
        raise InputError(f"{path} has no examples: it needs rows with a text and a label")
    columns = find_columns(table, layout)
    texts = tuple(map(table.column, columns.texts))
    for position in columns.texts:
        check_texts(table, position)
    if columns.label is None:
        classes = Classes((), [0] * len(table.rows), ())
    elif layout.objective == "score":
        classes = read_scores(table, columns.label, layout.score_range)
    else:
        read = read_label_sets if layout.objective == "multi-label" else read_classes
        classes = read(table, columns.label, layout.labels or table.class_names.get(columns.label))

    notices = [*table.notices, *columns.notices, *classes.notices]
    if repeats := len(table.rows) - len(set(zip(*texts, strict=True))):
        notices.append(
            f"{repeats} of {len(table.rows)} rows repeat an earlier text. They are kept, and each copy weakens "
            "the guarantee for that text"
        )
    roles = dict(zip(("text", "pair"), columns.texts, strict=False))
    roles |= {role: at for role, at in (("label", columns.label), ("person", columns.person)) if at is not None}
    persons, person_names = ([], ()) if columns.person is None else _read_groups(table, columns.person, "person")
    clients: list[int] = []
    client_names: tuple[str, ...] = ()
    if columns.client is not None:
        roles["client"] = columns.client
        clients, client_names = _read_groups(table, columns.client, "client")
        shown = ", ".join(f"{number} is {name!r}" for number, name in enumerate(client_names[:20], 1))
        notices.append(f"of its {len(client_names)} clients, {shown}")
    return Reading(
        format=table.format,
        texts=texts,
        labels=classes.of_rows,
        label_names=classes.names,
        clients=clients,
        client_names=client_names,
        persons=persons,
        person_names=tuple(name.casefold() for name in person_names),
        columns={role: (at + 1, table.names[at] or None if table.names else None) for role, at in roles.items()},
        repeats=repeats,
        notices=tuple(notices),
    )


def _read_groups(table: Table, position: int, role: str) -> tuple[list[int], tuple[str, ...]]:
    """Names that differ only in case or spaces are one client, as labels are one class."""
    spellings = [column_heuristics.label_spelling(cell) for cell in table.column(position)]
    if empty := [row.number for row, spelling in zip(table.rows, spellings, strict=True) if not spelling]:
        raise InputError(
            f"{table.path}, {table.places(empty)}: no {role} in column {table.describe(position)}. "
            "Fill it in or remove the row"
        )
    names = sorted_names(spellings)
    numbers = {name.casefold(): number for number, name in enumerate(names)}
    return [numbers[spelling.casefold()] for spelling in spellings], names


def read_table(path: Path) -> Table:
    """The first bytes say more than the name does: Excel calls its tab-separated UTF-16 .txt, and others .xls."""
    try:
        content = read_bounded(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Give the path of a data file") from None
    suffix = path.suffix.lower()
    if content.startswith(b"PK\x03\x04"):
        return read_workbook(path, content)
    if suffix == ".parquet" or (content.startswith(b"PAR1") and content.endswith(b"PAR1")):
        return read_parquet(path, content)
    for start, problem in _UNREADABLE.items():
        if content.startswith(start):
            raise InputError(f"{path} {problem}")

    text, encoding = decode(path, content)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text)
    table = read_json(path, text) if is_json else read_delimited(path, text)
    guessed = [f"not UTF-8, so read as {WINDOWS}. If that is wrong, save it as UTF-8"] if encoding == WINDOWS else []
    return replace(table, format=f"{table.format}, {encoding}", notices=(*guessed, *table.notices))


def check_texts(table: Table, position: int) -> None:
    if empty := [row.number for row in table.rows if not row.cells[position]]:
        raise InputError(
            f"{table.path}, {table.places(empty)}: no text in column {table.describe(position)}. "
            "Fill it in or remove the row"
        )
    for row in table.rows:
        if len(row.cells[position]) > MAX_TEXT_CHARACTERS:
            raise table.error(row.number, f"the text has over {MAX_TEXT_CHARACTERS:,} characters. Shorten it")
        # JSON can spell one, and tokenizers fail on it.
        if _HALF_CHARACTER.search(row.cells[position]):
            raise table.error(row.number, "the text holds half a character, such as a cut emoji. Remove its \\u escape")
