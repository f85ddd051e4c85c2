"""CSV and TSV. Some files quote their fields and in others a quote is text, so quoting is checked, not assumed."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from flip.data.files import column_heuristics
from flip.data.files.table import Row, Table, make_row
from flip.errors import InputError

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_SAMPLED_ROWS = 500
_LONGEST_FIELD = 2**31 - 1  # csv's own limit is 131,072 characters


class _Record(NamedTuple):
    row: Row
    lines: list[str]
    has_stray_quote: bool = False


def read_delimited(path: Path, text: str) -> Table:
    csv.field_size_limit(_LONGEST_FIELD)
    lines = text.split("\n")  # splitlines() would also break at characters that texts hold, such as U+0085
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t ]*', lines[0], re.IGNORECASE):
        separator, lines[0] = declared[1], ""
    else:
        separator = max(SEPARATORS, key=lambda each: _fitness(lines, each))
    records = list(_records(lines, separator))
    rows = [record.row for record in records]
    strays = [record.row.number for record in records if record.has_stray_quote]
    quoted = True
    merged = next(_merged_records(records, separator), None)

    if separator == "\t" and (strays or merged):
        # Tab-separated files are often written with no quoting at all.
        unquoted = [make_row(number, line.split("\t")) for number, line in enumerate(lines, 1) if line.strip()]
        if _misfits(unquoted) <= _misfits(rows) and (merged or not _mostly_quoted(records, len(strays))):
            rows, strays, merged, quoted = unquoted, [], None, False
    if merged:
        first = merged.row.number
        raise InputError(
            f"{path}, line {first}: a quote opens here and closes on line {first + len(merged.lines) - 1}, yet "
            "these lines look like separate rows. Remove the quotes or, if it is one example, its line breaks"
        )
    return Table(
        path=path,
        format=f"{SEPARATORS.get(separator, repr(separator))}-separated text",
        unit="line",
        rows=rows,
        separator=separator,
        lines=lines,
        spans={record.row.number: len(record.lines) for record in records if len(record.lines) > 1} if quoted else {},
        notices=(f"stray quotes were kept as text, first on line {strays[0]}",) if strays else (),
    )


def _records(lines: list[str], separator: str) -> Iterator[_Record]:
    start = 0
    while start < len(lines):
        following = (lines[position] + "\n" for position in range(start, len(lines)))
        reader = csv.reader(following, delimiter=separator, strict=True, skipinitialspace=True)
        try:
            record = _Record(make_row(start + 1, next(reader)), lines[start : start + reader.line_num])
        except csv.Error:
            record = _split_leniently(start + 1, lines[start], separator)
        if record.row.filled:
            yield record
        start += len(record.lines)


def _split_leniently(number: int, line: str, separator: str) -> _Record:
    """For a line that is not strict CSV. A quote that encloses no whole field is text, and never joins lines."""
    mark = re.escape(separator)
    fields = list(re.finditer(rf'(?: *"((?:\\"|""|[^"])*+)" *|([^{mark}]*)){mark}', line + separator))
    cells = [field[2] if field[1] is None else re.sub(r'[\\"]"', '"', field[1]) for field in fields]
    has_stray_quote = any((field[2] or "").lstrip().startswith('"') for field in fields)
    return _Record(make_row(number, cells), [line], has_stray_quote)


def _fitness(lines: list[str], separator: str) -> tuple[bool, bool, float]:
    """The right separator yields known names, a column of classes and rows of one width, in that order of weight."""
    rows = [record.row for record in islice(_records(lines, separator), _SAMPLED_ROWS)]
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not widths:
        return False, False, 0
    width, count = widths.most_common(1)[0]
    share = count / len(rows)
    has_names = any(sum(cell.lower() in column_heuristics.KNOWN_NAMES for cell in row.cells) > 1 for row in rows[:2])
    columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
    return has_names, share > 0.5 and any(map(column_heuristics.holds_classes, columns)), share


def _misfits(rows: list[Row]) -> int:
    return len(rows) - max(Counter(len(row.cells) for row in rows).values(), default=0)


def _mostly_quoted(records: list[_Record], strays: int) -> bool:
    """Whether so many rows are well quoted that the stray quotes are slips in a quoted file."""
    quoted = sum(
        not record.has_stray_quote and any(cell.startswith('"') for cell in record.lines[0].split("\t"))
        for record in records
    )
    return quoted > max(strays, len(records) / 2)


def _merged_records(records: list[_Record], separator: str) -> Iterator[_Record]:
    """Two stray quotes can enclose whole rows and still be valid CSV. Such lines each have a row's width and label."""
    spanning = [record for record in records if len(record.lines) > 1]
    if not spanning:
        return
    seen = defaultdict(set)
    for record in records:
        for position, cell in enumerate(record.row.cells):
            if cell and column_heuristics.is_short(cell):
                seen[position].add(_kind(cell))
    width = Counter(len(record.row.cells) for record in records).most_common(1)[0][0]
    for record in spanning:
        whole = [cells for line in record.lines if len(cells := line.split(separator)) == width]
        for position, column in enumerate(zip(*whole, strict=True)):
            if sum(_kind(cell) in seen[position] for cell in column) > max(1, len(whole) / 2):
                yield record
                break


def _kind(cell: str) -> str:
    """Any number stands for all, as a class's or a row's number may occur only between the quotes."""
    return re.sub(r"^\d+$", "0", column_heuristics.label_key(cell))
