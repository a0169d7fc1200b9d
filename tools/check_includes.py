"""Checks that includes between the C++ folders point only downwards. Run by tools/dev lint."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. A file may include its own folder, and the folders of any earlier line.
LAYERS = [
    ["lib/include", "simd"],
    ["lib/base"],
    ["lib/plan", "lib/hooks"],  # the hooks are this low so that they see only the public C API
    ["lib/host"],
    ["lib/device"],
    ["lib/pipeline", "lib/ranks", "lib/paging"],
    ["lib/checkpoint", "gpu"],
    ["lib/engine"],
    ["lib/zero"],
    ["lib/capi"],
]
LEVELS = {folder: level for level, layer in enumerate(LAYERS) for folder in layer}
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])(.+?)[>"]', re.MULTILINE)


def _folder_of(path: Path) -> str:
    return "/".join(path.parts[: 2 if path.parts[0] == "lib" else 1])


def problems(root: Path) -> Iterator[str]:
    for source in sorted(
        path for top in ("lib", "gpu", "simd") for path in (root / top).rglob("*")
    ):
        if source.suffix not in (".h", ".c", ".cpp"):
            continue
        name = source.relative_to(root)
        own = _folder_of(name)
        if own not in LEVELS:
            yield f"{name}: {own} is missing from LAYERS in tools/check_includes.py"
            continue
        for quote, include in INCLUDE.findall(source.read_text()):
            places = [source.parent] * (quote == '"') + [root, root / "lib/include"]
            found = next((p / include for p in places if (p / include).is_file()), None)
            if found is None:  # a system header
                continue
            other = _folder_of(found.resolve().relative_to(root))
            if other != own and LEVELS.get(other, len(LAYERS)) >= LEVELS[own]:
                yield f"{name} includes {include}, but {other} is not in a layer below {own}"


if __name__ == "__main__":
    tree = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    sys.exit("\n".join(problems(tree.resolve())) or None)
