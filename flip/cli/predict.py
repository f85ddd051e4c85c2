"""`flip predict`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flip.cli import options
from flip.cli.outcome import reporting
from flip.errors import InputError

if TYPE_CHECKING:
    from flip.data.files.table import Table
    from flip.objectives import Prediction

logger = logging.getLogger(__name__)


def predict(
    run: Annotated[Path, typer.Argument(help="A finished run's folder, or its model/.", show_default=False)],
    file: Annotated[
        Path | None, typer.Argument(help="A table of texts, or a text on each line.", show_default=False)
    ] = None,
    text: Annotated[list[str] | None, options.data(help="A text, in place of a file. May be repeated.")] = None,
    pair: Annotated[list[str] | None, options.data(help="The second text of each --text, for pairs.")] = None,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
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
        from flip.data.files.unlabelled import read_texts, typed_texts
        from flip.data.files.writing import check_target, write_table

        if out:
            check_target(out := out.expanduser())

        from flip.models.prediction import open_predictor

        predictor = open_predictor(run, device)
        layout = Layout(text_column=text_column, pair_column=pair_column)
        texts = read_texts(file.expanduser(), layout, pairs=predictor.usage.pairs) if file else typed_texts(text, pair)
        for notice in texts.table.notices:
            logger.warning("%s: %s", texts.table.path.name, notice)
        predictions = predictor(texts.columns)
        outcome.result = {
            "predictions": [each.label for each in predictions],
            "probabilities": [each.probabilities for each in predictions],
        }
        if out:
            write_table(out, *_beside(texts.table, predictions))
            logger.info("Wrote %d predictions to %s", len(predictions), out)
        elif not as_json:
            for each, *row in zip(predictions, *texts.columns, strict=True):
                print(
                    *(f"{cell:.3f}" if isinstance(cell, float) else _printable(cell) for cell in [*_cells(each), *row]),
                    sep="\t",
                )


def _cells(prediction: "Prediction") -> list[str | float]:
    likeliest = sorted(prediction.probabilities.values())[-1:]
    return [prediction.label, *(round(probability, 4) for probability in likeliest)]


def _beside(table: "Table", predictions: "list[Prediction]") -> tuple[list[str], list[list[str | float]]]:
    """The table's names and rows with the predictions added. No two columns share a name."""
    given = [name or f"column {at}" for at, name in enumerate(table.names or [""] * len(table.rows[0].cells), 1)]
    names: list[str] = []
    for name in [*given, *["prediction", "probability"][: len(_cells(predictions[0]))]]:
        while name in names:
            name += "_"
        names.append(name)
    return names, [[*row.cells, *_cells(each)] for row, each in zip(table.rows, predictions, strict=True)]


def _printable(text: str) -> str:
    """A line for each prediction, and no control codes for the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
