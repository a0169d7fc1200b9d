"""Prints each result as it comes, and keeps all so far in one JSON file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


class Report:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.failures: dict[str, str] = {}
        self.contents: dict[str, Any] = {"finished": False, "failures": self.failures}
        self.save()

    def save(self) -> None:
        self._path.write_text(json.dumps(self.contents, indent=2) + "\n")

    def add(self, section: str, name: str, result: Any, line: str) -> None:
        self.contents.setdefault(section, {})[name] = result
        self.save()
        print(line, flush=True)

    def fail(self, name: str, reason: str) -> None:
        self.failures[name] = reason
        self.save()
        print(f"{name} FAILED: {reason}", flush=True)
