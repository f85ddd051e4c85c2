"""Excel workbooks."""

import io
import warnings
from collections import Counter
from contextlib import closing
from typing import Any
from zipfile import ZipFile

from flip.data.files import heuristics
from flip.data.files.contents import check_size
from flip.data.files.header import Row, arrange, make_row
from flip.data.files.table import Table, listed
from flip.errors import InputError


def read_workbook(table: Table, content: bytes) -> None:
    import openpyxl  # slow to import

    try:
        check_size(table.origin, sum(part.file_size for part in ZipFile(io.BytesIO(content)).infolist()), " unpacked")
        # openpyxl warns of each style and extension that it skips.
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as workbook,
        ):
            sheets = {sheet.title: rows for sheet in workbook.worksheets if (rows := _read_rows(sheet))}
    except (InputError, MemoryError):
        raise
    except Exception:  # the zip and XML parsers each have errors of their own
        raise InputError(f"{table.origin} is a zip archive but no sound xlsx workbook: unpack it") from None
    titles = [title for title, rows in sheets.items() if sum(len(row.cells) > 1 for row in rows) > 1] or list(sheets)
    titles = [title for title in titles if _may_hold_examples(sheets[title])] or titles
    if len(titles) > 1:
        raise InputError(f"{table.origin} has tables on the sheets {listed(list(map(repr, titles)))}: save one alone")
    for chosen in titles:
        table.format = f"xlsx, sheet {chosen!r}"
        table.notices += [f"sheet {title!r} was not read, only {chosen!r}" for title in sheets if title != chosen]
        arrange(table, sheets[chosen])


def _read_rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some programs record too small a size, and the rows beyond it would be lost
    # Excel writes a carriage return as an escape, which openpyxl leaves.
    lines = ([each.replace("_x000D_", "\r") if isinstance(each, str) else each for each in row] for row in sheet.values)
    return [row for number, values in enumerate(lines, 1) if (row := make_row(number, values)).cells]


def _may_hold_examples(rows: list[Row]) -> bool:
    """False for a cover, a legend or a summary, none of which has known names or a column of repeating classes."""
    names = (sum(heuristics.name_key(cell) in heuristics.KNOWN_NAMES for cell in row.filled) for row in rows[:20])
    return max(names) > 1 or max(Counter(cell for row in rows for cell in row.cells.items()).values()) > 1
