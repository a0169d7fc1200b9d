"""Runs as each Python under the launcher starts, and installs offstep if it imports PyTorch."""

from __future__ import annotations

import os
import sys

from _offstep_launch import ledger
from _offstep_launch.imports import watch, when_imported

# install() patches these. Any of them may be the module that first imports torch.
PATCHED = (
    "accelerate.accelerator",
    "transformers.modeling_utils",
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
    "deepspeed",
)
_options: list[str] = []  # as they were when this process started


def _leave_alone(why: str) -> None:
    reason = f"{sys.executable} {why}"
    if ledger.note(ledger.LEFT_ALONE, reason):
        ledger.say(f"warning: {reason}, so it runs with PyTorch's own optimizer")


def _after_torch(_: object) -> None:
    try:
        __import__("offstep")
    except (ImportError, OSError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "offstep"
        _leave_alone("does not have offstep" if is_absent else f"cannot load offstep ({error})")


def _after_offstep(_: object) -> None:
    import json

    install = getattr(sys.modules.get("offstep._dropin.install"), "install_as_child", None)
    if install:
        install(json.loads(_options[0]), ledger.folders)
    else:
        _leave_alone("has an older offstep than the launcher's")


def _has_offstep() -> bool:
    folders = (os.path.join(folder, "offstep") for folder in sys.path)
    return any(os.path.isfile(os.path.join(folder, "__init__.py")) for folder in folders)


def start() -> None:
    if _options:
        return
    _options.append(os.environ.get(ledger.OPTIONS_VARIABLE, "{}"))
    if "sitecustomize" in sys.modules and not _has_offstep():
        ledger.note(ledger.LACKS_OFFSTEP, sys.executable)
    for name in PATCHED:
        watch(name)
    when_imported("offstep", _after_offstep)
    when_imported("torch", _after_torch)
