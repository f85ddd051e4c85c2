"""Files are read whole, into several times their size in memory, so one that is far too large is refused unread."""

from pathlib import Path

from flip import formatting
from flip.errors import InputError

MAX_FILE_BYTES = 2 * 10**9
MAX_TEXT_CHARACTERS = 1_000_000


def read_bounded(path: Path) -> bytes:
    check_size(path, path.stat().st_size)
    with path.open("rb") as file:
        content = file.read() if path.is_file() else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
    check_size(path, len(content))
    return content


def check_size(path: Path, size: int, state: str = "") -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is over {formatting.size(MAX_FILE_BYTES)}{state}, the most that flip reads: "
            "remove unused columns, or take a sample of its rows"
        )
