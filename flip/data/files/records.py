"""JSON, JSON Lines and Parquet, whose records name their own columns."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from flip.data.files.limits import check_size
from flip.data.files.table import Table, make_row, source_name
from flip.errors import InputError

_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(path: Path, text: str) -> Table:
    """The content decides between JSON and JSON Lines, as people give either name to both."""
    values = list(_json_values(path, text))
    if len(values) == 1 and (records := _unwrap(path, values[0][1])) is not None:
        return _table(path, "JSON", "record", list(enumerate(records, 1)))
    return _table(path, "JSON Lines", "line", values)


def read_parquet(path: Path, content: bytes) -> Table:
    import pyarrow  # type: ignore[import-untyped]  # slow to import
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups), " unpacked")
        table = file.read()
        records = table.to_pylist()
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError):
        raise InputError(f"{path} is damaged or is not Parquet: export it again") from None
    if len(set(table.column_names)) < len(table.column_names):
        raise InputError(f"{path} has two columns of one name: rename one")
    return _table(path, "Parquet", "row", list(enumerate(records, 1)))


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys, strict=False)
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            within = f", in the value that starts on line {line}" if error.lineno > line else ""
            raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}){within}. Mend the line") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {error}. Mend the value that starts here") from None
        yield line, value


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return record


def _unwrap(path: Path, value: Any) -> list[Any] | None:
    """The records of a JSON document, in the shapes that pandas and web services write. None for a lone record."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    parts = list(value.values())
    if isinstance(names := value.get("columns"), list) and _lists_of(value.get("data"), list):
        return [list(map(str, names)), *value["data"]]
    tables: list[list[Any]] = [part for part in parts if _lists_of(part, dict) or _lists_of(part, list)]
    if len(tables) == 1:
        return tables[0]
    if tables:
        raise InputError(f"{path} holds {len(tables)} lists of records: give each a file of its own")
    if _lists_of(parts, list):
        if len({len(part) for part in parts}) > 1:
            raise InputError(f"{path} holds columns of different lengths: give each one value for every example")
        return [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
    if _lists_of(parts, dict):
        index = dict.fromkeys(key for part in parts for key in part)
        if all(key.isdecimal() for key in index):
            return [{name: part.get(key) for name, part in value.items()} for key in index]
        if all(key.isdecimal() for key in value):
            return parts
        raise InputError(f"{path} is an object of objects, which could be rows or columns: save a list of records")
    return None


def _lists_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _table(path: Path, format: str, unit: str, records: list[tuple[int, Any]]) -> Table:
    if all(isinstance(record, list) for _, record in records):
        names: tuple[str, ...] = ()
    else:
        for number, record in records:
            if not isinstance(record, dict):
                raise InputError(f"{path}, {unit} {number}: not an object with a text and a label. Mend or remove it")
        records = [(number, dict(_flatten(record))) for number, record in records]
        names = tuple(dict.fromkeys(name for _, record in records for name in record))
        records = [(number, [record.get(name) for name in names]) for number, record in records]
    lists: dict[int, int] = {}
    for number, values in records:
        for position, value in enumerate(values):
            if isinstance(value, list | dict | bytes):
                lists.setdefault(position, number)
    every = [make_row(number, values) for number, values in records]
    rows, empty = [row for row in every if row.filled], [row.number for row in every if not row.filled]
    return Table(path=path, format=format, unit=unit, rows=rows, names=names, lists=lists, empty_records=empty)


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def read_object(source: Any) -> Table:
    """A DataFrame or a Dataset, with the names of its classes."""
    classes = {}
    if hasattr(source, "features") and hasattr(source, "with_format"):
        records = source.to_list()
        for name, feature in source.features.items():
            if names := getattr(getattr(feature, "feature", feature), "names", None):
                classes[name] = tuple(names)
                for record in records:
                    record[name] = _named(record[name], names)
    else:
        frame = source.rename(columns=str)
        records = frame.astype(object).where(frame.notna(), None).to_dict("records")
        classes = {name: tuple(map(str, frame[name].cat.categories)) for name in frame.select_dtypes("category")}
    table = _table(Path(source_name(source)), source_name(source), "row", list(enumerate(records, 1)))
    return replace(table, class_names={at: classes[name] for at, name in enumerate(table.names) if name in classes})


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    return names[value] if value in range(len(names)) else None
