"""`flip predict`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flip.cli import options
from flip.cli.inspect import BadRows, Encoding, PairColumn, Quote, Separator, TextColumn, printable
from flip.cli.outcome import reporting
from flip.errors import InputError
from flip.storage import user_path

if TYPE_CHECKING:
    from flip.data.files.reading import Reading
    from flip.data.files.table import Layout, Table
    from flip.objectives import Prediction

logger = logging.getLogger(__name__)


def predict(
    run: Annotated[Path, typer.Argument(help="A finished run's folder, or its model/.", show_default=False)],
    file: Annotated[
        Path | None, typer.Argument(help="A table of texts, or a text on each line.", show_default=False)
    ] = None,
    text: Annotated[list[str] | None, options.data(help="A text, in place of a file. May be repeated.")] = None,
    pair: Annotated[list[str] | None, options.data(help="The second text of each --text, for pairs.")] = None,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    encoding: Encoding = None,
    separator: Separator = None,
    quote: Quote = None,
    bad_rows: BadRows = "refuse",
    out: Annotated[
        Path | None, options.running(help="A new csv, tsv, xlsx or jsonl file: the input, with the predictions.")
    ] = None,
    device: Annotated[str, options.running(help="auto (default), cpu, cuda or cuda:N.")] = "auto",
    as_json: options.Json = False,
) -> None:
    """Apply a trained model to texts."""
    with reporting(as_json) as outcome:
        if (file is None) == (not text) or (file and pair):
            raise InputError("give either a file or --text")

        from flip.data.files.table import Layout
        from flip.data.files.writing import check_target, write_table

        if out:
            check_target(out := user_path(out))

        from flip.models.prediction import open_predictor

        predictor = open_predictor(user_path(run), device)
        layout = Layout(
            text_column=text_column,
            pair_column=pair_column,
            objective="next-token",  # which reads no labels
            encoding=encoding,
            separator=separator,
            quote=quote,
            bad_rows=bad_rows,
        )
        reading = read_texts(user_path(file), layout, pairs=predictor.usage.pairs) if file else _typed(text, pair)
        for notice in reading.table.notices:
            logger.warning("%s: %s", printable(Path(reading.table.origin).name), notice)
        predictions = predictor(reading.texts)
        outcome.result = {
            "predictions": [each.label for each in predictions],
            "probabilities": [each.probabilities for each in predictions],
        }
        if out:
            write_table(out, *_beside(reading.table, predictions))
            logger.info("Wrote %d predictions to %s", len(predictions), out)
        elif not as_json:
            for each, *row in zip(predictions, *reading.texts, strict=True):
                print(
                    *(f"{cell:.3f}" if isinstance(cell, float) else printable(cell) for cell in [*_cells(each), *row]),
                    sep="\t",
                )


def read_texts(path: Path, layout: "Layout", *, pairs: bool | None) -> "Reading":
    from flip.data.files.reading import read_file

    reading = read_file(path, layout)
    if pairs and len(reading.texts) == 1:
        raise InputError(f"the model was trained on pairs: give --text-column and --pair-column for {path}")
    if pairs is False and len(reading.texts) == 2:
        raise InputError(f"the model was trained on single texts, but {path} has pairs: give --text-column alone")
    # Both shift later predictions against the file's lines.
    if (table := reading.table).joined:
        table.notices.append(f"quotes join several lines into one row at {table.places(table.joined)}")
    if table.blank:
        table.notices.append(f"no text, and so no prediction, for {table.places(sorted(table.blank))}")
    return reading


def _typed(texts: list[str] | None, pairs: list[str] | None) -> "Reading":
    """Texts from the command line, as if a file held them."""
    from flip.data.files.reading import read_examples
    from flip.data.files.table import Layout, Table, as_text

    columns = [list(map(as_text, column)) for column in (texts, pairs) if column]
    if len(set(map(len, columns))) > 1:
        raise InputError(f"there are {len(columns[0])} --text and {len(columns[1])} --pair: give one pair for each")
    if not all(map(all, columns)):
        raise InputError("a --text or --pair is empty")
    table = Table("--text", Layout(objective="next-token"), unit="number", numbers=range(1, len(columns[0]) + 1))
    table.header, table.column = ("text", "pair")[: len(columns)], columns.__getitem__
    return read_examples(table)


def _cells(prediction: "Prediction") -> list[str | float]:
    if isinstance(prediction.label, list):
        return ["; ".join(prediction.label)]
    likeliest = sorted(prediction.probabilities.values())[-1:]
    return [prediction.label, *(round(probability, 4) for probability in likeliest)]


def _beside(table: "Table", predictions: "list[Prediction]") -> tuple[list[str], list[list[str | float]]]:
    """The table's names and rows with the predictions added. No two columns share a name."""
    given = [table.name(position) or f"column {position + 1}" for position in table.positions]
    names: list[str] = []
    for name in [*given, *["prediction", "probability"][: len(_cells(predictions[0]))]]:
        while name in names:
            name += "_"
        names.append(name)
    rows = zip(predictions, *map(table.column, table.positions), strict=True)
    return names, [[*cells, *_cells(prediction)] for prediction, *cells in rows]
