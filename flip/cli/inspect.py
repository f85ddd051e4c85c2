"""`flip inspect`."""

import logging
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from flip.cli import options
from flip.cli.outcome import reporting

logger = logging.getLogger(__name__)


def inspect(
    file: Annotated[Path, typer.Argument(help="CSV, TSV, JSON Lines, JSON, Parquet or xlsx.", show_default=False)],
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
    client_column: Annotated[str | None, options.data(help="The column that names each row's client.")] = None,
    labels: options.Labels = None,
    as_json: options.Json = False,
) -> None:
    """Show how a data file is read. The counts are exact, so they are as private as the file."""
    with reporting(as_json) as outcome:
        from flip.data.files.reading import read_file
        from flip.data.files.table import Layout

        layout = Layout(
            text_column=text_column,
            pair_column=pair_column,
            label_column=label_column,
            client_column=client_column,
            labels=tuple(labels.split(",")) if labels else None,
        )
        reading = read_file(file.expanduser(), layout)
        for notice in reading.notices:
            logger.warning("%s: %s", file.name, notice)

        by_number = Counter(reading.labels)
        counts = {name: by_number[number] for number, name in enumerate(reading.label_names)}
        clients = {reading.client_names[number]: count for number, count in sorted(Counter(reading.clients).items())}
        outcome.result = {
            "examples": len(reading.labels),
            "labels": counts,
            "clients": clients,
            "format": reading.format,
            "columns": {role: {"number": number, "name": name} for role, (number, name) in reading.columns.items()},
            "repeats": reading.repeats,
            "warnings": list(reading.notices),
        }
        if not as_json:
            print(f"Format        {reading.format}")
            for role, (number, name) in reading.columns.items():
                print(f"{role.capitalize() + ' column':14}{number}" + (f" ({name})" if name else ""))
            print(f"Examples      {len(reading.labels):,}")
            print(f"Repeats       {reading.repeats:,}")
            for title, group in (("Classes", counts), ("Clients", clients)):
                if group:
                    print(f"{title:14}{len(group):,}")
                for name, count in group.items():
                    print(f"  {count:>10,}  {name}")
            print("The guarantee is for one row: repeated rows, or several rows from one person, weaken it.")
