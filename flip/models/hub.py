"""The only place where flip contacts the Hugging Face hub, and only for what is not in the cache."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import repo_info, snapshot_download

from flip.errors import InputError

logger = logging.getLogger(__name__)

SMALL_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
]
_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]
_SECONDS_TO_ANSWER = 5


def model_folder(name: str, *, weights: bool) -> Path:
    """The folder of a model that is named by its path or by its name on the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute()
    if name.startswith(("/", ".", "~")):
        raise InputError(f"model is {name!r}: there is no such folder")
    needed = _WEIGHT_FILES if weights else ["config.json"]
    return fetch(
        name,
        kind="model",
        attempts=[[*SMALL_FILES, file] for file in needed],
        is_complete=lambda folder: any((folder / file).exists() for file in needed),
        failure=f"model {name!r} is not a folder, is not cached and could not be downloaded",
        remedy="Check the name or, offline, give --model a folder that holds the checkpoint",
    )


def fetch(
    repository: str,
    *,
    kind: str,
    attempts: list[list[str]],
    is_complete: Callable[[Path], bool],
    failure: str,
    remedy: str,
) -> Path:
    """A local folder with the repository's files. Each attempt lists file patterns; the first to do wins."""
    snapshot = partial(snapshot_download, repository, repo_type=kind)
    for patterns in attempts:
        with suppress(OSError, ValueError):
            if is_complete(folder := Path(str(snapshot(allow_patterns=patterns, local_files_only=True)))):
                return folder

    logger.info("Downloading %s from the Hugging Face hub", repository)
    cause = "the repository lacks the files"
    try:
        # A download's own first request has no time limit, and behind some firewalls never ends.
        repo_info(repository, repo_type=kind, timeout=_SECONDS_TO_ANSWER)
        for patterns in attempts:
            if is_complete(folder := Path(str(snapshot(allow_patterns=patterns)))):
                return folder
    except Exception as error:  # the hub's client raises its transport's errors as well as its own
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    raise InputError(f"{failure} ({cause}). {remedy}")
