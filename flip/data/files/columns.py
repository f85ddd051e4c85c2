"""Finds the columns of text and labels: as the user says, else by name, else by content."""

from dataclasses import dataclass

from flip.data.files import column_heuristics
from flip.data.files.table import Layout, Table
from flip.errors import InputError

_SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class Columns:
    texts: tuple[int, ...]  # positions from 0: one, or two for pairs
    label: int | None
    client: int | None
    person: int | None
    notices: tuple[str, ...]


def find_columns(table: Table, layout: Layout) -> Columns:
    labelled = layout.objective != "next-token"
    if labelled and max(len(row.filled) for row in table.rows) < 2:
        raise table.error(
            table.rows[0].number,
            "only one column, where a text and a label belong. In a text file, put a comma or a tab between them",
        )
    search = _Search(table, layout)
    text = search.asked("text_column", layout.text_column)
    pair = search.asked("pair_column", layout.pair_column)
    label = search.asked("label_column", layout.label_column)
    client = search.asked("client_column", layout.client_column)
    person = search.asked("person_column", layout.person_column)

    if label is None and labelled:
        label = search.named("label_column", column_heuristics.LABEL_NAMES)
    texts = search.texts(text, pair)
    notices = []
    if label is None and labelled:
        label = search.label_by_content()
        if not layout.labels and (table.names or len(set(table.column(label))) > column_heuristics.FEW_CLASSES):
            notices.append(f"column {table.describe(label)} was taken for the labels. If wrong, give --label-column")
    if layout.text_column is None:
        notices += [
            f"column {table.describe(position)} holds text too and is not used. For pairs, give --pair-column"
            for position in search.free_text()
            if len(texts) == 1
        ]

    _check_plain(table, (*texts, None if layout.objective == "multi-label" else label, client, person))
    return Columns(texts, label, client, person, tuple(notices))


def find_text_columns(table: Table, layout: Layout) -> tuple[int, ...]:
    """In a file that needs no labels."""
    search = _Search(table, layout)
    text, pair = search.asked("text_column", layout.text_column), search.asked("pair_column", layout.pair_column)
    texts = (0,) if len(table.rows[0].cells) == 1 else search.texts(text, pair)
    _check_plain(table, texts)
    return texts


def _check_plain(table: Table, positions: tuple[int | None, ...]) -> None:
    for position in positions:
        if position is not None and position in table.lists:
            raise table.error(
                table.lists[position],
                f"column {table.describe(position)} holds a list or bytes. Give each example one text and one label",
            )


class _Search:
    """Each column that is found leaves the search."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self._table = table
        self._labels = {column_heuristics.label_key(label) for label in layout.labels or ()}
        self._width = len(table.rows[0].cells)
        self._keys = [column_heuristics.name_key(name) for name in table.names] or [""] * self._width
        self._values = [table.column(position) for position in range(self._width)]
        self._left = [position for position, values in enumerate(self._values) if any(values) or self._keys[position]]
        self._taken: dict[int, str] = {}

    def asked(self, setting: str, wanted: str | None) -> int | None:
        if wanted is None:
            return None
        found = [position for position, name in enumerate(self._table.names) if name == wanted]
        found = found or [
            position for position, key in enumerate(self._keys) if key and key == column_heuristics.name_key(wanted)
        ]
        if not found and wanted.isdecimal() and 1 <= int(wanted) <= self._width:
            found = [int(wanted) - 1]
        if not found:
            raise InputError(
                f"{setting} is {wanted!r}, but {self._table.path} has no such column. "
                f"Give one of {self._listed(list(range(self._width)))}"
            )
        return self._take(setting, found)

    def named(self, setting: str, groups: list[set[str]]) -> int | None:
        for names in groups:
            found = [position for position in self._left if self._keys[position] in names]
            if found and names is not groups[0] and setting == "text_column":
                # A 'comment' may be a note beside the real text.
                length = max(map(self._length, found))
                found += [other for other in self.free_text() if self._length(other) > length]
            if found:
                return self._take(setting, sorted(found))
        return None

    def texts(self, text: int | None, pair: int | None) -> tuple[int, ...]:
        """Completes what the user has asked for."""
        if text is None and pair is None:
            text, pair = self._named_pair()
        if text is None:
            text = self.named("text_column", column_heuristics.TEXT_NAMES)
        if text is None:
            text = self._text_by_content()
        return (text,) if pair is None else (text, pair)

    def _named_pair(self) -> tuple[int | None, int | None]:
        left = {self._keys[position] for position in self._left}
        found = [pair for pair in column_heuristics.PAIR_NAMES if left.issuperset(pair)]
        if len(found) != 1 or ("text" in left and "text" not in found[0]):
            return None, None
        return self.named("text_column", [{found[0][0]}]), self.named("pair_column", [{found[0][1]}])

    def _text_by_content(self) -> int:
        left = [
            position
            for position in self._unidentifying()
            if not column_heuristics.holds_numbers(self._sample(position))
        ]
        found = (
            self.free_text()
            or [position for position in left if not column_heuristics.holds_classes(self._values[position])]
            or [position for position in left if column_heuristics.holds_words(self._sample(position))]
        )
        return self._take("text_column", found)

    def label_by_content(self) -> int:
        declared = [
            position
            for position in self._left
            if sum(column_heuristics.label_key(value) in self._labels for value in self._sample(position))
            > len(self._sample(position)) / 2
        ]
        found = declared or [
            each for each in self._unidentifying() if column_heuristics.holds_classes(self._values[each])
        ]
        return self._take("label_column", found)

    def free_text(self) -> list[int]:
        return [
            position
            for position in self._unidentifying()
            if column_heuristics.holds_words(self._sample(position))
            and len(set(self._values[position])) > 1
            and not column_heuristics.holds_classes(self._values[position])
        ]

    def _unidentifying(self) -> list[int]:
        return [
            position
            for position in self._left
            if column_heuristics.IDENTIFIER_WORDS.isdisjoint(self._keys[position].split()[-1:])
            and position not in self._table.lists
            and any(self._values[position])
        ]

    def _sample(self, position: int) -> list[str]:
        values = self._values[position]
        return values[:: len(values) // _SAMPLED_ROWS + 1]

    def _length(self, position: int) -> int:
        return sum(map(len, self._sample(position)))

    def _take(self, setting: str, found: list[int]) -> int:
        if len(found) != 1:
            what = "labels" if setting == "label_column" else "text"
            cause = f"columns {self._listed(found)} could each hold" if found else "no column clearly holds"
            choice = "" if found else f", one of {self._listed(list(range(self._width)))}"
            pairs = ", and --pair-column for pairs" if found and setting == "text_column" else ""
            raise InputError(
                f"{self._table.path}: {cause} the {what}. "
                f"Give --{setting.replace('_', '-')} a name or a number{choice}{pairs}"
            )
        position = found[0]
        if position in self._taken:
            raise InputError(
                f"{self._taken[position]} and {setting} are both column {self._table.describe(position)} of "
                f"{self._table.path}: give each its own"
            )
        self._taken[position] = setting
        self._left = [other for other in self._left if other != position]
        return position

    def _listed(self, positions: list[int]) -> str:
        more = f" and {len(positions) - 20} more" if len(positions) > 20 else ""
        return ", ".join(map(self._table.describe, positions[:20])) + more
