"""Takes one of the guards that mutants.toml lists out of the Python package."""

import gc
import pkgutil
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tomllib

import offstep

PACKAGE = Path(offstep.__file__).parent


class Mutant(NamedTuple):
    test: Callable
    arguments: list
    function: str
    old: str
    new: str = "pass"

    def __str__(self):
        return f"{self.function}: {self.old}"


MUTANTS = [
    Mutant(pkgutil.resolve_name(test["name"]), test.get("arguments", []), *guard)
    for test in tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["test"]
    for guard in test["needs"]
]


def _code_in(code):
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _code_in(constant)


def locate(mutant):
    """Returns the file, the function's code, and the number of the line."""
    found = []
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text()
        if mutant.old not in source:
            continue
        lines = source.splitlines()
        for code in _code_in(compile(source, path, "exec")):
            if code.co_qualname == mutant.function:
                numbers = {n for part in (code, *_code_in(code)) for *_, n in part.co_lines() if n}
                found += [(path, code, n) for n in numbers if mutant.old in lines[n - 1]]
    assert len(found) == 1, f"{mutant} is on {len(found)} lines"
    return found[0]


def apply(mutant):
    """Changes the function in this process, wherever it is referred to from."""
    path, original, number = locate(mutant)
    lines = path.read_text().splitlines()
    lines[number - 1] = lines[number - 1].replace(mutant.old, mutant.new)
    codes = _code_in(compile("\n".join(lines), path, "exec"))
    changed = next(code for code in codes if code.co_qualname == mutant.function)
    gc.unfreeze()
    functions = [
        x
        for x in gc.get_objects()
        if type(x) is types.FunctionType
        and (x.__code__.co_filename, x.__code__.co_qualname) == (str(path), original.co_qualname)
    ]
    assert functions, f"{mutant.function} has not been imported"
    for function in functions:
        function.__code__ = changed
