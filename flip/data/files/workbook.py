"""Excel workbooks."""

import io
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from flip.data.files import column_heuristics
from flip.data.files.limits import check_size
from flip.data.files.table import Row, Table, make_row
from flip.errors import InputError


def read_workbook(path: Path, content: bytes) -> Table:
    sheets = {title: rows for title, rows in _read_sheets(path, content).items() if rows}
    tables = [title for title, rows in sheets.items() if sum(len(row.filled) > 1 for row in rows) > 1] or list(sheets)
    tables = [title for title in tables if _may_hold_examples(sheets[title])] or tables
    if not tables:
        raise InputError(f"{path} has no examples: every sheet is empty")
    if len(tables) > 1:
        raise InputError(
            f"{path} has tables on the sheets {', '.join(map(repr, tables))}: save the one to read as a file of its own"
        )
    chosen = tables[0]
    return Table(
        path=path,
        format=f"xlsx, sheet {chosen!r}",
        unit="row",
        rows=sheets[chosen],
        notices=tuple(f"sheet {title!r} was not read, only {chosen!r}" for title in sheets if title != chosen),
    )


def _read_sheets(path: Path, content: bytes) -> dict[str, list[Row]]:
    import openpyxl  # slow to import

    try:
        check_size(path, sum(part.file_size for part in ZipFile(io.BytesIO(content)).infolist()), " unpacked")
        # openpyxl warns of each style and extension that it skips.
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as workbook,
        ):
            return {sheet.title: _read_rows(sheet) for sheet in workbook.worksheets}
    except (ImportError, InputError):
        raise
    except Exception:  # the zip and XML parsers each have errors of their own
        raise InputError(f"{path} is a zip archive but no sound xlsx workbook: unpack it, or save it as xlsx") from None


def _read_rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some programs record too small a size, and the rows beyond it would be lost
    rows = (make_row(number, map(_plain, values)) for number, values in enumerate(sheet.values, 1))
    return [row for row in rows if row.filled]


def _plain(value: object) -> object:
    """Excel writes a carriage return as an escape, which openpyxl leaves."""
    return value.replace("_x000D_", "\r") if isinstance(value, str) else value


def _may_hold_examples(rows: list[Row]) -> bool:
    """False for a cover, a legend or a summary, none of which has a column of repeating classes."""
    width = max(row.extent for row in rows)
    columns = ([row.cells[position] for row in rows if position < len(row.cells)] for position in range(width))
    is_named = any(
        sum(column_heuristics.name_key(cell) in column_heuristics.KNOWN_NAMES for cell in row.cells) > 1
        for row in rows[:20]
    )
    return is_named or any(len(set(filled := list(filter(None, column)))) < len(filled) for column in columns)
