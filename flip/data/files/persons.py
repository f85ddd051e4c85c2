"""Points out a column that seems to name people. It is never taken for one unasked."""

import re

from flip.data.files.heuristics import name_key
from flip.data.files.reading import Reading

_PERSON_NAME = re.compile(
    r"(\w+ )?(user|customer|client|person|patient|author|member|account|employee|student|reviewer|sender|e ?mail)"
    r" ?(id|name|number|no|key|address)?|uid|(full |screen )?name"
)


def person_suggestions(reading: Reading) -> list[str]:
    """For unused columns that have repeats, and are named as people's identifiers are or hold their addresses."""
    if reading.persons:
        return []
    table, suggestions = reading.table, []
    for position in sorted(set(table.plain) - {number - 1 for number, _ in reading.columns.values()}):
        is_named = _PERSON_NAME.fullmatch(name_key(table.header[position]))
        if is_named or (not table.columnar and re.fullmatch(r"[^\s@]+@[\w-]+\.\S+", table.column(position)[0])):
            values = list(filter(None, table.column(position)))
            if 1 < len(set(values)) < len(values):
                suggestions.append(
                    f"column {table.describe(position)} seems to name {len(set(values)):,} people, some with several "
                    f"rows. To protect each person and not only each row, give --person-column {position + 1}"
                )
    return suggestions
