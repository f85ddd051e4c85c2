"""Writes a table for a spreadsheet to open. Text stays text: none of it can run as a formula."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path

from flip.data.files import heuristics
from flip.errors import InputError
from flip.storage import replacing

Cells = Sequence[str | float]

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
_FORMULA_STARTS = tuple("=+-@\t\r\uff1d\uff0b\uff0d\uff20")  # some spreadsheets take the full-width signs too
_LONGEST_CELL = 32_767
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def check_target(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"out is {path}: give it one of the endings {', '.join(_SUFFIXES)}")
    if path.exists():
        raise InputError(f"{path} exists, and is never overwritten: give --out another name")
    if not path.parent.is_dir():
        raise InputError(f"out is {path}: there is no folder {path.parent}")


def write_table(path: Path, names: Sequence[str], rows: Sequence[Cells]) -> None:
    check_target(path)
    with replacing(path) as draft:
        match path.suffix.lower():
            case ".xlsx":
                _write_workbook(draft, [names, *rows])
            case ".jsonl":
                lines = (json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
                draft.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
            case suffix:
                _write_delimited(draft, [names, *rows], "," if suffix == ".csv" else "\t")


def _write_delimited(path: Path, rows: Sequence[Cells], separator: str) -> None:
    # The mark tells Excel that this is UTF-8. Quotes keep a text in one cell where semicolons separate.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [_defused(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
        )


def _defused(text: str) -> str:
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) and not heuristics.is_number(text) else text


def _write_workbook(path: Path, rows: Sequence[Cells]) -> None:
    from openpyxl import Workbook

    workbook = Workbook()
    sheet = workbook.worksheets[0]
    for number, row in enumerate(rows, 1):
        for position, value in enumerate(row, 1):
            if isinstance(value, str) and (len(value) > _LONGEST_CELL or _NOT_IN_XML.search(value)):
                cause = f"over {_LONGEST_CELL:,} characters or with a control code"
                raise InputError(f"row {number} has a text that xlsx cannot hold, {cause}: write .csv or .jsonl")
            sheet.cell(number, position, value).data_type = "s" if isinstance(value, str) else "n"
    workbook.save(path)
