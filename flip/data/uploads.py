"""Data files that came through the panel. They are for this user alone, and lie outside every run folder."""

import re
from itertools import count
from pathlib import Path

from flip.storage import DRAFT_SUFFIX, replacing, state_home


def uploads_folder() -> Path:
    return state_home() / "uploads"


def store(name: str, content: bytes) -> str:
    """Returns the stored name. Another file of that name is never replaced, as an unfinished run may need it."""
    uploads_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    stem, dot, endings = plain_name(name).partition(".")
    names = (f"{stem}{f' ({copy})' * (copy > 1)}{dot}{endings}" for copy in count(1))
    files = (uploads_folder() / each for each in names)
    file = next(each for each in files if not each.exists() or each.read_bytes() == content)
    with replacing(file) as draft:
        draft.touch(mode=0o600)
        draft.write_bytes(content)
    return file.name


def stored() -> list[str]:
    return sorted(file.name for file in uploads_folder().glob("*") if file.suffix != DRAFT_SUFFIX)


def delete(name: str) -> None:
    (uploads_folder() / Path(name).name).unlink(missing_ok=True)


def plain_name(name: str) -> str:
    """A browser may send any name. This one stays in its folder, and has no comma to read as two files."""
    return re.sub(r"[^\w ().-]", "_", name)[-60:].removesuffix(DRAFT_SUFFIX).lstrip(". ") or "data"
