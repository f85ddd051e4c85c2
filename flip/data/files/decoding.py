"""Turns a file's bytes into text."""

import codecs
import re
from pathlib import Path

from charset_normalizer import from_bytes

from flip.errors import InputError

WINDOWS = "Windows-1252"

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
# What other encodings look like as Windows-1252: whole words of accents, or symbols inside a word.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|(?:[^\x00-\x7f][@-~]?){8}|[a-z][¡-¬¯-³¹¼-¿\u02c6‡ƒŽŠŸ][a-z]")


def decode(path: Path, content: bytes) -> tuple[str, str]:
    """The text, with every line ending in \\n, and the name of its encoding."""
    encoding = _evident_encoding(content)
    try:
        text = content.decode(encoding or "UTF-8")
    except UnicodeDecodeError as error:
        line = _last_line(content[: error.start].decode(encoding or "UTF-8", "replace"))
        if encoding or _is_partly_utf8(content):
            raise InputError(
                f"{path}, line {line}: not {encoding or 'UTF-8'}, though other parts of the file are. "
                "Mend the line and save the file as UTF-8"
            ) from None
        text, encoding = _decode_western(path, content, line), WINDOWS
    if "\0" in text:
        line = _last_line(text[: text.index("\0")])
        raise InputError(f"{path}, line {line}: a NUL byte, which text does not hold. Save the file as CSV in UTF-8")
    # DOS ends a file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").removesuffix("\x1a"), encoding or "UTF-8"


def _evident_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    # In UTF-16 with no mark, every other byte of Latin text is zero.
    start = content[:4096]
    for encoding, high_bytes in (("UTF-16-LE", start[1::2]), ("UTF-16-BE", start[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    return None


def _is_partly_utf8(content: bytes) -> bool:
    return any(not line.isascii() and "\ufffd" not in line.decode(errors="replace") for line in content.splitlines())


def _decode_western(path: Path, content: bytes, line: int) -> str:
    """Detectors confuse the Latin code pages on a few accents, so one only words the refusal."""
    text = content.decode(WINDOWS, "replace")
    if "\ufffd" not in text and not _NOT_WESTERN.search(text):
        return text
    guess = from_bytes(content).best()
    perhaps = f" (perhaps {guess.encoding})" if guess else ""
    raise InputError(f"{path}, line {line}: not UTF-8, UTF-16 or {WINDOWS}{perhaps}. Save the file as UTF-8")


def _last_line(text: str) -> int:
    return len(re.findall(r"\r\n?|\n", text)) + 1
