"""Prints offstep's public surface, one fact a line.

Run it on each release, and keep what it prints in surface.txt.
"""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import torch

import offstep
import offstep.compat


def output_of(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


def callables():
    for module in (offstep, offstep.compat):
        for name in module.__all__:
            public = getattr(module, name)
            yield f"{module.__name__}.{name}", public
            if isinstance(public, type):
                ours = (x for x in public.__mro__ if x.__module__.startswith("offstep"))
                for member in {key for kind in ours for key in vars(kind) if key[0] != "_"}:
                    yield f"{module.__name__}.{name}.{member}", getattr(public, member)


def python():
    for name, public in callables():
        yield name
        parameters = inspect.signature(public).parameters.values() if callable(public) else ()
        for position, one in enumerate(parameters):
            place = position if one.kind is one.POSITIONAL_OR_KEYWORD else one.kind.description
            default = "" if one.default is one.empty else f"={one.default!r}"
            yield f"{name}({place}: {one.name}{default})"
    for key in offstep.AdamW([torch.ones(1)]).stats():
        yield f"stats()[{key}]"


def c(headers):
    text = output_of("cc", "-E", "-P", "-I", headers, *sorted(headers.glob("offstep/*.h")))
    text = " ".join(text.replace('__attribute__((visibility("default")))', "").split())
    yield from re.findall(r"OFFSTEP_\w+ = -?\d+", text)
    yield from re.findall(r"(?<=; )[\w *]+ offstep_\w+\([^;{]*\)(?=;)", text)
    for name, fields in re.findall(r"struct (offstep_\w+) \{(.*?);\s*\}", text):
        for position, field in enumerate(fields.split(";")):
            yield f"struct {name}, field {position}:{field}"


def keys_in(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys_in(item, f"{path}[]")
    for key in value if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        yield from keys_in(value[key], f"{path}.{key}")


def commands():
    runs = {"step": ["1M", "--repeats=1"], "plan": ["1M"], "tune": ["1M", "--seconds=1"]}
    helps = {"python -m offstep": output_of(sys.executable, "-m", "offstep", "--help")}
    for name, words in runs.items():
        helps[f"offload-bench {name}"] = output_of("offload-bench", name, "--help")
        printed = output_of("offload-bench", name, *words, "--json")
        yield from keys_in(json.loads(printed), f"offload-bench {name}: json")
    for command, text in helps.items():
        yield from (f"{command} {flag}" for flag in re.findall(r"(?<![\w-])--[a-z-]+", text))


def surface(checkout):
    return sorted({*python(), *c(checkout / "lib/include"), *commands()})


if __name__ == "__main__":
    print(*surface(Path(sys.argv[1])), sep="\n")
