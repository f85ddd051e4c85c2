"""Tells titles, the header and the examples apart, and checks that every row has the table's width."""

from collections import Counter, defaultdict
from dataclasses import replace

from flip.data.files import column_heuristics
from flip.data.files.table import Layout, Row, Table

_SEARCHED_ROWS = 20


def separate_header(table: Table, layout: Layout) -> Table:
    """The table with only its examples as rows, all of one width."""
    evidence = _Evidence(table, layout)
    position = evidence.header_position()
    if position is None:
        if evidence.known_names(first := table.rows[0]):
            doubt = f"{table.unit} {first.number} was read as an example. If it is a header, name its columns"
            table = replace(table, notices=(*table.notices, doubt))
        return squared(table, None)

    titles, header, rows = table.rows[:position], table.rows[position], table.rows[position + 1 :]
    notices = list(table.notices)
    for title in titles:
        if len(title.filled) > 1 and evidence.has_label(title):
            raise table.error(
                title.number, f"looks like an example, above the header on {table.unit} {header.number}. Move it below"
            )
    if titles:
        notices.append(f"skipped {table.places([title.number for title in titles])}, above the header")
    for row in rows:
        if row.cells == header.cells:
            raise table.error(row.number, "the header again, as in files that were joined. Remove it")
    if rows and {row.extent for row in rows} == {len(header.cells) + 1} and _is_indexed(rows):
        header = Row(header.number, ["", *header.cells])  # R gives its index no cell in the header

    is_sure = evidence.known_names(header) > 0
    if not is_sure:
        notices.append(
            f"{table.unit} {header.number} was taken as the header. If it is an example, add a header or give --labels"
        )
    names = tuple(header.cells) if is_sure else ()
    return squared(replace(table, rows=rows, names=names, notices=tuple(notices)), header)


class _Evidence:
    """A header holds names. An example holds values that other rows hold too."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self._table = table
        asked = (
            layout.text_column,
            layout.pair_column,
            layout.label_column,
            layout.client_column,
            layout.person_column,
        )
        self._asked = {column_heuristics.name_key(name) for name in asked if name and not name.isdecimal()}
        self._labels = {column_heuristics.label_key(label) for label in layout.labels or ()}
        self._copies = Counter(tuple(row.cells) for row in table.rows)
        self._counts: dict[int, Counter[str]] = defaultdict(Counter)
        for row in table.rows:
            for position, cell in enumerate(row.cells):
                if cell:
                    self._counts[position][column_heuristics.label_key(cell) if len(cell) <= 100 else cell] += 1

    def header_position(self) -> int | None:
        top = self._table.rows[:_SEARCHED_ROWS]
        named = max(top, key=self.known_names)
        if self.known_names(named) > 1:
            return top.index(named)

        candidates = []
        for row in top:
            if row.filled == [str(number) for number in range(max(2, len(row.filled)))]:
                return top.index(row)  # pandas numbers the columns that have no names
            if len(row.filled) > 1:
                if self._asked and self._asked.issubset(map(column_heuristics.name_key, row.filled)):
                    return top.index(row)
                if self.has_label(row) or any(map(column_heuristics.is_number, row.filled)):
                    break
                candidates.append(row)
        if not candidates:
            return None
        best = max(candidates, key=lambda row: (self.known_names(row), len(row.filled)))
        position = top.index(best)
        if self.known_names(best) or self._is_header(best, self._table.rows[position + 1 :], len(candidates)):
            return position
        return None

    def known_names(self, row: Row) -> int:
        if len(row.filled) < 2:
            return 0
        return sum(
            key in self._asked or (key in column_heuristics.KNOWN_NAMES and not self._recurs(row, position))
            for position, key in enumerate(map(column_heuristics.name_key, row.cells))
            if key
        )

    def has_label(self, row: Row) -> bool:
        return any(
            column_heuristics.label_key(cell) in self._labels | column_heuristics.USUAL_LABELS
            or self._recurs(row, position)
            for position, cell in enumerate(row.cells)
            if cell
        )

    def _recurs(self, row: Row, position: int) -> bool:
        """In a column of classes. Copies of the whole row do not count, so that a repeated header is still one."""
        counts = self._counts[position]
        has_classes = len(counts) <= max(counts.total() / 2, column_heuristics.FEW_CLASSES + 1)
        return has_classes and counts[column_heuristics.label_key(row.cells[position])] > self._copies[tuple(row.cells)]

    def _is_header(self, row: Row, below: list[Row], rivals: int) -> bool:
        """For a row of unknown names, or else the only example of its class."""
        columns = [[other.cells[at] for other in below if at < len(other.cells)] for at in range(len(row.cells))]
        pairs = [(cell, column) for cell, column in zip(row.cells, columns, strict=True) if cell]
        tops_numbers = any(column_heuristics.holds_numbers(column) for _, column in pairs)
        if not all(map(column_heuristics.is_short, row.filled)):
            if not tops_numbers and any(map(column_heuristics.is_short, row.filled)):
                return False
        elif tops_numbers or self._labels or (rivals == 1 and all(map(_reads_as_a_name, row.filled))):
            return True
        raise self._table.error(
            row.number,
            "cannot tell whether this is a header or an example. If a header, give its names to --text-column and "
            "--label-column; if an example, give --labels or add a header",
        )


def _reads_as_a_name(cell: str) -> bool:
    return " " not in cell or not column_heuristics.KNOWN_NAMES.isdisjoint(column_heuristics.name_key(cell).split())


def _is_indexed(rows: list[Row]) -> bool:
    return column_heuristics.counts_rows([row.cells[0] for row in rows])


def squared(table: Table, header: Row | None) -> Table:
    if not table.rows:
        return table
    if table.separator is None:
        width = max(row.extent for row in [*table.rows, header or table.rows[0]])
    else:
        width = Counter(row.extent for row in table.rows).most_common(1)[0][0]
        if header:
            width = max(header.extent, min(width, len(header.cells)))
        for row in table.rows:
            if row.extent > width or len(row.cells) < width:
                raise table.error(row.number, _explain_width(row, width, table.separator))
    return replace(
        table,
        rows=[Row(row.number, (row.cells + [""] * width)[:width]) for row in table.rows],
        names=(*table.names, *[""] * width)[:width] if table.names else (),
    )


def _explain_width(row: Row, width: int, separator: str) -> str:
    if row.extent > width:
        return (
            f"{row.extent} fields where {width} belong. Put double quotes around a text that holds {separator!r}, "
            "and write a quote inside it twice"
        )
    return (
        f"{len(row.cells)} of {width} fields. Add what is missing, put double quotes around a text that has "
        "line breaks, or remove the line"
    )
