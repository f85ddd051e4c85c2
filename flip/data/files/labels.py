"""Turns a column into classes. Their names become public, so nothing that could be text or an identifier passes."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from flip.data.files import column_heuristics
from flip.data.files.table import Row, Table
from flip.errors import InputError

_LONGEST_NAME = 100
_SPREADSHEET_ERROR = re.compile(r"#(n/a|name\?|(value|ref|div/0|num|null)!)")
_IF_MEANT = "or list the classes with --labels"


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    of_rows: list[Any] = field(repr=False)
    notices: tuple[str, ...]


def read_classes(table: Table, position: int, declared: tuple[str, ...] | None) -> Classes:
    spellings = [column_heuristics.label_spelling(cell) for cell in table.column(position)]
    keys = [spelling.casefold() for spelling in spellings]
    if empty := [row.number for row, key in zip(table.rows, keys, strict=True) if not key]:
        raise InputError(
            f"{table.path}, {table.places(empty)}: no label in column {table.describe(position)}. "
            "Fill it in or remove the row"
        )
    notices = []
    if declared:
        names = declared_names(declared)
    else:
        _check_classes(table, position, keys)
        names = sorted_names(spellings)
        notices += _doubts(table, keys)
    numbers = {name.casefold(): number for number, name in enumerate(names)}
    if unknown := [row.number for row, key in zip(table.rows, keys, strict=True) if key not in numbers]:
        # The value is not quoted: in a shifted row it could be an example's text.
        raise InputError(
            f"{table.path}, {table.places(unknown)}: the label in column {table.describe(position)} is not one of "
            f"{', '.join(names)}. Mend the row, or list every class with --labels"
        )
    if len(set(spellings)) > len(set(keys)):
        notices.append("labels that differ only in case were read as one class")
    return Classes(names, [numbers[key] for key in keys], tuple(notices))


def declared_names(declared: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(map(column_heuristics.label_spelling, declared))
    if not all(names) or len({name.casefold() for name in names}) < len(names):
        raise InputError(f"labels is {','.join(declared)!r}: name each class once, with commas between")
    return names


def sorted_names(spellings: list[str]) -> tuple[str, ...]:
    """Each class in its commonest spelling. Sorted, so that the order of the rows leaves no trace."""
    counts = Counter(spellings)
    names = {spelling.casefold(): spelling for spelling in sorted(counts, key=lambda each: (counts[each], each))}
    if all(re.fullmatch(r"-?\d+", key) for key in names):
        return tuple(sorted(names, key=lambda key: (int(key), key)))
    return tuple(names[key] for key in sorted(names))


def _check_classes(table: Table, position: int, keys: list[str]) -> None:
    counts = Counter(keys)
    if len(counts) > max(len(keys) / 2, column_heuristics.FEW_CLASSES):
        raise InputError(
            f"{table.path}: column {table.describe(position)} has {len(counts)} different values in {len(keys)} rows, "
            f"like text, scores or identifiers. Give --label-column the column of classes, {_IF_MEANT}"
        )
    numeric = column_heuristics.holds_numbers(keys)
    first_rows = dict(zip(reversed(keys), reversed(table.rows), strict=True))
    for key, count in counts.items():
        row = first_rows[key]
        if _SPREADSHEET_ERROR.fullmatch(key):
            cause = "is a spreadsheet's error value"
        elif (bare := key.strip(".\"'")) != key and bare in counts:
            cause = "differs from another only in its quotes or a full stop"
        elif (
            len(key) > _LONGEST_NAME
            or (count == 1 and not column_heuristics.is_short(key))
            or re.search(r"\w@\w+\.\w", key)
        ):
            cause = "reads like text or an identifier, and labels become public"
        elif column_heuristics.is_number(key) and not re.fullmatch(r"-?\d+", key):
            cause = "is a fraction, and only classes can be learnt from a file"
        elif (
            count == 1
            and row is table.rows[-1]
            and column_heuristics.name_key(row.filled[0]) in ("total", "grand total", "sum")
        ):
            cause = "is in what looks like a row of totals"
        elif (
            count == 1
            and len(keys) > 10
            and numeric != column_heuristics.is_number(key)
            and key not in column_heuristics.MISSING_WORDS
        ):
            cause = "is a word among numbers" if numeric else "is a number among words"
        else:
            continue
        raise table.error(
            row.number, f"the label in column {table.describe(position)} {cause}. Mend or remove the row, {_IF_MEANT}"
        )


def _doubts(table: Table, keys: list[str]) -> list[str]:
    counts = Counter(keys)
    doubts = [
        f"the label {key!r} is read as a class. If it marks missing labels, remove those rows"
        for key in sorted(column_heuristics.MISSING_WORDS & set(counts))
    ]
    if alone := [row.number for row, key in zip(table.rows, keys, strict=True) if counts[key] == 1]:
        doubts.append(
            f"no other row has the label of {table.places(alone)}. Check for a slip, as label names become public"
        )
    return doubts


def read_label_sets(table: Table, position: int, declared: tuple[str, ...] | None) -> Classes:
    marks = "\x1f" if position in table.lists else "[,|;#]"
    cells = [re.split(marks, cell) for cell in table.column(position)]
    sets = [list(filter(None, map(column_heuristics.label_spelling, cell))) for cell in cells]
    rows = [
        Row(row.number, [label] * (position + 1)) for row, own in zip(table.rows, sets, strict=True) for label in own
    ]
    classes = read_classes(replace(table, rows=rows), position, declared)
    numbers = iter(classes.of_rows)
    return replace(classes, of_rows=[tuple(sorted({next(numbers) for _ in own})) for own in sets])


def read_scores(table: Table, position: int, bounds: tuple[float, float] | None) -> Classes:
    cells = table.column(position)
    scores = [float(cell.replace(",", ".")) if column_heuristics.is_number(cell) else math.nan for cell in cells]
    low, high = bounds or (-3e38, 3e38)
    if bad := [row.number for row, score in zip(table.rows, scores, strict=True) if not low <= score <= high]:
        raise InputError(f"{table.path}, {table.places(bad)}: the score is not a number from {low:g} to {high:g}")
    return Classes((), scores, ())
