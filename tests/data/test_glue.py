import datasets
import huggingface_hub
import numpy as np
import pytest

from flip.data.glue import load_glue
from flip.errors import InputError

# Training rows, those with label 0 (or the first score), and rows in each evaluation set.
REAL_FILES = {
    "sst2": (67349, 29780, [872]),
    "qnli": (9999, 5027, [5463]),
    "qqp": (29487, 18577, [40430]),
    "mnli": (9999, 3408, [9815, 9832]),
    "rte": (2490, 1249, [277]),
    "mrpc": (3668, 1194, [408]),
    "cola": (8551, 2528, [1043]),
    "wnli": (635, 323, [71]),
    "stsb": (5749, None, [1500]),
}
HUB_SCHEMAS = {
    "cola": (["sentence"], ["unacceptable", "acceptable"]),
    "sst2": (["sentence"], ["negative", "positive"]),
    "mrpc": (["sentence1", "sentence2"], ["not_equivalent", "equivalent"]),
    "qqp": (["question1", "question2"], ["not_duplicate", "duplicate"]),
    "stsb": (["sentence1", "sentence2"], []),
    "mnli": (["premise", "hypothesis"], ["entailment", "neutral", "contradiction"]),
    "qnli": (["question", "sentence"], ["entailment", "not_entailment"]),
    "rte": (["sentence1", "sentence2"], ["entailment", "not_entailment"]),
    "wnli": (["sentence1", "sentence2"], ["not_entailment", "entailment"]),
}


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_files_are_read_whole(name, shared):
    task = load_glue(name, shared / "data" / "glue")
    zeros = (task.train.labels == 0).sum() if task.label_names else None
    assert (len(task.train), zeros, [len(split) for split in task.evaluation.values()]) == REAL_FILES[name]
    assert len(task.train.columns) == len(HUB_SCHEMAS[name][0])


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty copy of the GLUE repository in the hub's cache, with the network off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "arrow")
    repository = tmp_path / "datasets--nyu-mll--glue"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    (repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    return repository / "snapshots" / ("a" * 40)


@pytest.mark.parametrize("name", HUB_SCHEMAS)
def test_the_hubs_parquet_files_are_read(name, hub_cache):
    columns, labels = HUB_SCHEMAS[name]
    splits = ["train", *(["validation_matched", "validation_mismatched"] if name == "mnli" else ["validation"])]
    features = datasets.Features(
        {column: datasets.Value("string") for column in columns}
        | {"label": datasets.ClassLabel(names=labels) if labels else datasets.Value("float32")}
        | {"idx": datasets.Value("int32")}
    )
    values = [1, 0] if labels else [4.5, 0.25]
    for split in [*splits, "test"]:
        rows = {column: [f"{split} {column}", "é"] for column in columns} | {"label": values, "idx": [0, 1]}
        datasets.Dataset.from_dict(rows, features).to_parquet(hub_cache / name / f"{split}-00000-of-00001.parquet")

    task = load_glue(name, None)
    assert list(task.label_names) == labels
    for split, read in zip(splits, [task.train, *task.evaluation.values()], strict=True):
        assert read.columns == tuple([f"{split} {column}", "é"] for column in columns)
        assert read.labels.tolist() == values


def test_with_no_hub_the_offline_option_is_named(hub_cache):
    with pytest.raises(InputError, match=r"task 'rte' is not cached.*--glue-dir"):
        load_glue("rte", None)


def read_sst2(folder, content):
    (folder / "SST-2").mkdir()
    for file in ("train.tsv", "dev.tsv"):
        (folder / "SST-2" / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_glue("sst2", folder).train


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_quotes_and_odd_spaces_are_text(tmp_path, end):
    split = read_sst2(tmp_path, end.join(["\ufeffsentence\tlabel", '"open\t1', "", 'a\x85b\u2028c"\t0', "NA\t1", ""]))
    assert split.columns == (['"open', 'a\x85b\u2028c"', "NA"],)
    assert np.array_equal(split.labels, [1, 0, 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column 'sentence'"),
        ("sentence,label\nSECRET,1\n", "must be tab-separated"),
        ("sentence\tlabel\n", "no examples"),
        ("sentence\tlabel\nok\t1\nSECRET\n", "line 3: not the 2 tab-separated fields"),
        ("sentence\tlabel\n1\tSECRET\n", "line 2: the label .* is not one of negative, positive"),
        ("sentence\tlabel\nSECRET\t2\n", "line 2: the label"),
        (b"sentence\tlabel\nSECRET\0\t1\n" + b"a fine film\t1\n" * 20, "line 2: .* bytes that are not text"),
    ],
)
def test_a_wrong_file_is_explained_without_quoting_it(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read_sst2(tmp_path, content)
    assert "SECRET" not in str(caught.value)
