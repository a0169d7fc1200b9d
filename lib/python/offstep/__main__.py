"""Runs an unedited training script with torch.optim.AdamW replaced by offstep's."""

import argparse
import importlib.util
import os
import runpy
import sys
from typing import Any

import offstep
from offstep._dropin.imports import when_imported
from offstep._options import DROP_IN_OPTIONS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m offstep",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]",
        description=__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"offstep {offstep.__version__}")
    for name, option in DROP_IN_OPTIONS.items():
        reading = {"action": "store_true"} if option["kind"] is bool else {"type": option["kind"]}
        parser.add_argument(f"--{name.replace('_', '-')}", help=option["meaning"], **reading)
    return parser


def _split(parser: argparse.ArgumentParser, words: list[str]) -> int:
    """Where the script's own words begin. argparse would drop a "--" among them."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-m", "--"):
        action = parser._option_string_actions.get(words[at])
        at += 2 if action and action.nargs is None else 1
    return at


def _relaunch_through_here(own_words: list[str]) -> None:
    """Lightning starts its other ranks by running the script again."""

    def through_here(command: list[str]) -> list[str]:
        return [command[0], "-m", "offstep", *own_words, *command[1:]]

    def patch(module: Any) -> None:
        plain, with_hydra = module._basic_subprocess_cmd, module._hydra_subprocess_cmd

        def hydra_command(*arguments: Any, **options: Any) -> tuple[list[str], str]:
            command, folder = with_hydra(*arguments, **options)
            return through_here(command), folder

        module._basic_subprocess_cmd = lambda: through_here(plain())
        module._hydra_subprocess_cmd = hydra_command

    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{package}.strategies.launchers.subprocess_script", patch)


def main() -> None:
    parser, words = _parser(), sys.argv[1:]
    at = _split(parser, words)
    options = vars(parser.parse_args(words[:at]))
    is_module = words[at : at + 1] == ["-m"]
    command = words[at + (words[at : at + 1] in (["-m"], ["--"])) :]
    if not command:
        parser.error("give a script, or -m and a module")
    if is_module and not importlib.util.find_spec(command[0].partition(".")[0]):
        parser.error(f"there is no module {command[0]}")
    if not is_module and not os.path.exists(command[0]):
        parser.error(f"there is no file {command[0]}")
    try:
        offstep.install(**options)
    except (TypeError, ValueError) as error:
        parser.error(str(error).removeprefix("offstep: "))
    _relaunch_through_here(words[:at])

    sys.argv = command
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main()
