"""Runs an unedited training script with torch.optim.AdamW replaced by offstep's."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
from typing import Any

import offstep
from offstep._dropin.imports import when_imported

_SWITCHES = {
    "offload-gradients": "move each gradient to the host during backward",
    "step-in-backward": "also step each tensor as its gradient arrives",
    "overlap-forward": "start forward while the step is still running",
    "shard": "slice the state over the ranks",
    "master-weights": "keep bf16 weights to fp32 precision",
    "skip-nonfinite": "skip a step whose gradients are not all finite",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m offstep",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]",
        description=__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"offstep {offstep.__version__}")
    for name, meaning in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    parser.add_argument("--moments", metavar="TYPE", help="bf16, fp32 or int8")
    parser.add_argument("--transfer", choices=["auto", "stream", "in_place"])
    parser.add_argument("--max-grad-norm", type=float, metavar="LIMIT", help="clip every step")
    for name in ("threads", "bucket-bytes", "seed"):
        parser.add_argument(f"--{name}", type=int, metavar="N")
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
