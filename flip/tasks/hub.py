"""The only place where flip contacts the Hugging Face hub, and only for what is not in the cache."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from flip.errors import InputError

logger = logging.getLogger(__name__)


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
        for patterns in attempts:
            if is_complete(folder := Path(str(snapshot(allow_patterns=patterns)))):
                return folder
    except Exception as error:  # the hub's client raises its transport's errors as well as its own
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    raise InputError(f"{failure} ({cause}). {remedy}")
