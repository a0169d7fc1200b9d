"""Reads training text as people save it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from pydoc_data.topics import topics


class InputError(Exception):
    """A mistake in what the user gave, which is reported in one line."""


# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTAINERS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\x1f\x8b": "compressed with gzip",
    b"{\\rtf": "an RTF document",
}
# Tab, line ends, form feed and escape do occur in text.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def default_text() -> str:
    """Python's language reference, which every Python has."""
    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as zero bytes on one side of its spaces and Latin letters.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(data) // 50):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    for magic, kind in _CONTAINERS.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {kind}; save or unpack it as plain text")

    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise InputError(
            f"{path} is not {encoding.upper()} text: line {line} has the byte "
            f"0x{data[error.start]:02X}. Save it as UTF-8"
        ) from None

    # Marks also turn up mid-file, where files were joined. Ctrl-Z ends DOS files.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    if found := _CONTROL.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(
            f"{path} does not look like text: line {line} has the control character "
            f"0x{ord(found.group()):02X}"
        )
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text
