"""Runs an unedited training script or program, with torch.optim.AdamW replaced by offstep's."""

import argparse
import ast
import atexit
import importlib.util
import json
import os
import re
import runpy
import shutil
import sys
from typing import Any, NoReturn

import _offstep_launch
import offstep
from _offstep_launch import ledger, processes
from offstep._dropin.install import installed_options
from offstep._dropin.settings import Settings
from offstep._options import DROP_IN_OPTIONS, SIZE_UNIT

_SITE = os.path.join(os.path.dirname(_offstep_launch.__file__), "site")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m offstep",
        usage="%(prog)s [options] (SCRIPT | -m MODULE | PROGRAM) [its arguments]",
        description=__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"offstep {offstep.__version__}")
    for name, option in DROP_IN_OPTIONS.items():
        reading = {"action": "store_true"} if option["kind"] is bool else {"type": option["kind"]}
        parser.add_argument(f"--{name.replace('_', '-')}", help=option["meaning"], **reading)
    return parser


def _split(parser: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """The launcher's own words, and the command's. argparse would drop a "--" among those."""
    own, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--"):
        own.append(flag := rest.pop(0))
        action = parser._option_string_actions.get(flag)
        if action and action.nargs is None and rest:
            own.append(rest.pop(0))
        has_unit = len(rest) > 1 and SIZE_UNIT.fullmatch(rest[0]) and own[-1][-1].isdigit()
        if has_unit and flag.partition("=")[0].endswith("-bytes"):
            own[-1] += rest.pop(0)  # as in 4 GiB
    return own, rest


def _is_script(path: str) -> bool:
    """Whether `python PATH` would run it."""
    if os.path.isdir(path):
        return os.path.exists(os.path.join(path, "__main__.py"))
    if not os.path.isfile(path):
        return os.path.exists(path)  # such as a pipe, which can be read only once
    if path.endswith((".py", ".pyc", ".pyz")):
        return True
    with open(path, "rb") as file:
        start = file.readline(256)
        if path.endswith(".sh") or re.match(rb"\x7fELF|#!.*\b(ba|da|k|z)?sh\b", start):
            return False
        return start[:2] != b"#!" or b"python" in start or _is_python(start + file.read())


def _is_python(source: bytes) -> bool:
    try:
        return bool(ast.parse(source))
    except (SyntaxError, ValueError):
        return False


def _find_program(name: str) -> str:
    """The scripts of this Python's environment count even if it has not been activated."""
    if os.path.isfile(name):
        if not os.access(name, os.X_OK):
            raise ValueError(f"{name} is not executable. Put its interpreter, such as bash, first")
        return os.path.abspath(name)
    own_scripts = os.path.dirname(sys.executable)
    if not shutil.which(name) and shutil.which(name, path=own_scripts):
        os.environ["PATH"] = os.pathsep.join([own_scripts, *os.get_exec_path()])
    if not shutil.which(name):
        raise ValueError(f"there is no file {name}, and no program of that name on the PATH")
    return name


def _environment(options: dict[str, Any]) -> dict[str, str]:
    """What makes each Python that inherits it run _offstep_launch.startup."""
    paths = [x for x in [os.environ.get("PYTHONPATH")] if x]
    return {
        ledger.OPTIONS_VARIABLE: json.dumps(installed_options() | options),
        "PYTHONPATH": os.pathsep.join([_SITE, *paths]),
    }


def _run_program(command: list[str], options: dict[str, Any]) -> NoReturn:
    supervisor = [sys.executable, "-m", "_offstep_launch.supervisor"]
    os.execv(sys.executable, [*supervisor, json.dumps(_environment(options)), *command])


def _run_here(command: list[str], is_module: bool, options: dict[str, Any]) -> None:
    def end_what_is_left() -> None:
        if os.getpid() == pid and was_interrupted:  # and so not in a forked child
            processes.end_all(folder, [pid])

    folder, pid, was_interrupted = ledger.begin(), os.getpid(), False
    atexit.register(end_what_is_left)  # now, so that the script's own handlers run before it
    os.environ.update(_environment(options), **{ledger.VARIABLE: os.pathsep.join(ledger.folders)})
    offstep.install(**options)
    sys.argv = command
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
            runpy.run_path(command[0], run_name="__main__")
    except KeyboardInterrupt:
        was_interrupted = True
        raise


def main() -> None:
    parser = _parser()
    own, rest = _split(parser, sys.argv[1:])
    options = vars(parser.parse_args(own))
    is_module = rest[:1] == ["-m"]
    command = rest[rest[:1] in (["-m"], ["--"]) :]
    if not command:
        parser.error("give a script, a program, or -m and a module")
    if is_module and not importlib.util.find_spec(command[0].partition(".")[0]):
        parser.error(f"there is no module {command[0]}")
    try:
        Settings(installed_options() | options, takes_all=False)
        program = None if is_module or _is_script(command[0]) else _find_program(command[0])
    except (TypeError, ValueError, OSError) as error:
        parser.error(str(error).removeprefix("offstep: "))
    if program:
        _run_program([program, *command[1:]], options)
    _run_here(command, is_module, options)


if __name__ == "__main__":
    main()
