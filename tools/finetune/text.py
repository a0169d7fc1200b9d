"""Reads training text as people save it."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer


class InputError(Exception):
    """A mistake in what the user gave, which is reported in one line."""


# Any bytes are valid in some legacy code page, so a guess among those could be wrong in silence.
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# Tab, line ends, form feed and escape do occur in text.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def default_text() -> str:
    """Python's language reference, which every Python has."""
    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))


def read_text(path: Path) -> str:
    try:
        decoded = charset_normalizer.from_path(path, cp_isolation=_UNICODE).best()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    # Byte-order marks also turn up mid-file, where files were joined. Ctrl-Z ends DOS files.
    text = re.sub(r"\r+\n|\r", "\n", str(decoded).replace("\ufeff", "").removesuffix("\x1a"))
    if decoded is None or _CONTROL.search(text) or text.startswith(("%PDF-", "{\\rtf")):
        raise InputError(f"{path} is not plain text in UTF-8 or UTF-16. Save it as UTF-8")
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text
