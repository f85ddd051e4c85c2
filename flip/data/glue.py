"""The nine GLUE tasks (Wang et al. 2019), from a folder in GLUE's layout or from the Hugging Face hub."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flip.data.files.limits import read_bounded
from flip.data.task import Split, Task
from flip.errors import InputError
from flip.models import hub
from flip.objectives import Classes, Score

HUB_REPOSITORY = "nyu-mll/glue"


@dataclass(frozen=True)
class _Layout:
    folder: str
    file_columns: tuple[str, ...]  # the texts, then the label
    hub_columns: tuple[str, ...]  # the texts
    label_names: tuple[str, ...]  # in the hub's order
    metrics: tuple[str, ...] = ("accuracy",)
    header: tuple[str, ...] = ()  # for files that have none
    evaluation_sets: tuple[tuple[str, str], ...] = (("", ""),)  # the suffix of the metrics, and of the file


_PAIR = ("sentence1", "sentence2")
_ENTAILMENT = ("entailment", "not_entailment")
_LAYOUTS = {
    "cola": _Layout(
        "CoLA",
        ("sentence", "label"),
        ("sentence",),
        ("unacceptable", "acceptable"),
        ("matthews_correlation", "accuracy"),
        header=("source", "label", "mark", "sentence"),
    ),
    "sst2": _Layout("SST-2", ("sentence", "label"), ("sentence",), ("negative", "positive")),
    "mrpc": _Layout(
        "MRPC",
        ("#1 String", "#2 String", "Quality"),
        _PAIR,
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
    ),
    "stsb": _Layout("STS-B", (*_PAIR, "score"), _PAIR, ()),
    "qqp": _Layout(
        "QQP",
        ("question1", "question2", "is_duplicate"),
        ("question1", "question2"),
        ("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
    ),
    "mnli": _Layout(
        "MNLI",
        (*_PAIR, "gold_label"),
        ("premise", "hypothesis"),
        ("entailment", "neutral", "contradiction"),
        evaluation_sets=(("", "_matched"), ("_mismatched", "_mismatched")),
    ),
    "qnli": _Layout("QNLI", ("question", "sentence", "label"), ("question", "sentence"), _ENTAILMENT),
    "rte": _Layout("RTE", (*_PAIR, "label"), _PAIR, _ENTAILMENT),
    "wnli": _Layout("WNLI", (*_PAIR, "label"), _PAIR, ("not_entailment", "entailment")),
}


def load_glue(name: str, glue_dir: Path | None) -> Task:
    layout = _LAYOUTS[name]
    suffixes = [suffix for _, suffix in layout.evaluation_sets]
    if glue_dir is None:
        splits = _read_hub(name, layout, ["train", *(f"validation{suffix}" for suffix in suffixes)])
    else:
        files = ["train.tsv", *(f"dev{suffix}.tsv" for suffix in suffixes)]
        splits = [_read_file(glue_dir / layout.folder / file, layout) for file in files]
    return Task(
        title=f"GLUE {layout.folder}",
        objective=Classes(layout.label_names, (*layout.metrics, "macro_f1")) if layout.label_names else Score((0, 5)),
        train=splits[0],
        evaluation={suffix: split for (suffix, _), split in zip(layout.evaluation_sets, splits[1:], strict=True)},
    )


def _read_hub(name: str, layout: _Layout, splits: list[str]) -> list[Split]:
    import datasets  # slow to import, and not needed for a folder

    patterns = [f"{name}/{split}-*.parquet" for split in splits]
    folder = hub.fetch(
        HUB_REPOSITORY,
        kind="dataset",
        attempts=[patterns],
        is_complete=lambda folder: all(any(folder.glob(pattern)) for pattern in patterns),
        failure=f"task {name!r} is not cached and could not be downloaded",
        remedy="Offline, give --glue-dir a folder of GLUE files",
    )
    tables = (datasets.Dataset.from_parquet(sorted(map(str, folder.glob(each)))).to_dict() for each in patterns)
    return [_split([table[column] for column in layout.hub_columns], table["label"], layout) for table in tables]


def _read_file(path: Path, layout: _Layout) -> Split:
    """GLUE's files have no quoting: a quote is text, and only a tab or a line's end separates."""
    rows = [(number, line.split("\t")) for number, line in enumerate(_read_lines(path), 1) if line.strip()]
    header = list(layout.header) or [name.strip() for name in (rows.pop(0)[1] if rows else [])]
    if missing := [column for column in layout.file_columns if column not in header]:
        raise InputError(f"{path} has no column {missing[0]!r}: it must be tab-separated, with GLUE's header")
    if not rows:
        raise InputError(f"{path} has no examples")
    *text_positions, label_position = map(header.index, layout.file_columns)

    labels = []
    for number, fields in rows:
        if len(fields) != len(header):
            raise InputError(
                f"{path}, line {number}: {len(fields)} tab-separated fields where {len(header)} belong. "
                "Mend or remove the line"
            )
        labels.append(_parse_label(fields[label_position].strip(), layout, f"{path}, line {number}"))
    return _split([[fields[position] for _, fields in rows] for position in text_positions], labels, layout)


def _read_lines(path: Path) -> list[str]:
    try:
        text = read_bounded(path).decode("utf-8-sig")
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. glue_dir must be the folder that holds {path.parent.name}/"
        ) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8") from None
    return text.replace("\r\n", "\n").split("\n" if "\n" in text else "\r")


def _parse_label(text: str, layout: _Layout, place: str) -> float:
    names = layout.label_names
    if text.lower() in names:
        return names.index(text.lower())
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if value in range(len(names)) if names else 0 <= value <= 5:
        return value
    # The field is not quoted: in a shifted row it could be an example's text.
    expected = f"one of {', '.join(names)} or its number from 0" if names else "a score from 0 to 5"
    raise InputError(f"{place}: the label is not {expected}. Mend or remove the line")


def _split(columns: list[list[str]], labels: list[float], layout: _Layout) -> Split:
    return Split(tuple(columns), np.array(labels, dtype=np.int64 if layout.label_names else np.float32))
