"""Reads training text as people save it."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import chardet


class InputError(Exception):
    """A mistake in what the user gave, which is reported in one line."""


# Any bytes are valid in some legacy code page, so a guess among those could be wrong in silence.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Tab, line ends, form feed and escape do occur in text. U+0A00 is a line end with swapped bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\u0a00]")


def default_text() -> str:
    """Python's language reference, which every Python has."""
    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))


def read_text(path: Path) -> str:
    not_text = InputError(f"{path} is not plain text in UTF-8 or UTF-16. Save it as UTF-8")
    try:
        data = path.read_bytes()
        found = chardet.detect(data, include_encodings=_UNICODE, no_match_encoding="utf-8")
        text = data.decode(found["encoding"] or "utf-8")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise not_text from None
    # Byte-order marks also turn up mid-file, where files were joined. Ctrl-Z ends DOS files.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    if _CONTROL.search(text) or text.startswith(("%PDF-", "{\\rtf")):
        raise not_text
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text
