"""Small files of labelled text in the demo's words, and a way to compare what runs leave on disk."""

import csv

from flip.data.demo import load_demo


def _demo():
    train = load_demo().train
    return [[text, ("negative", "positive")[label]] for text, label in zip(train.columns[0], train.labels, strict=True)]


def demo_rows(start, stop):
    return [list(row) for row in _demo()[start:stop]]


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def contents(*folders):
    """Every file but the locks, which hold nothing."""
    paths = (path for folder in folders for path in folder.rglob("*"))
    return {path: path.read_bytes() for path in paths if path.is_file() and path.stat().st_size}
