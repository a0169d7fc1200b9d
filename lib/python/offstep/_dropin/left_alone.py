"""What install() does with a trainer or an optimizer that offstep cannot stand in for."""

import sys
import weakref
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from _offstep_launch import ledger
from offstep._dist.groups import find_ddp, rank_count
from offstep._dropin import report
from offstep._params.checks import DTYPES
from offstep._params.index import CLASS, TORCH_ADAMW
from offstep._torch.fsdp import is_fsdp1
from offstep._torch.optim import change_class, set_unscales_in_step


class Process:
    """Whether this process's training has been left to something else."""

    reason: str | None = None
    options: Collection[str] = ()  # that install() was given
    # Stand-ins that have been given nothing that their original class would not take, with that.
    returnable: ClassVar[weakref.WeakKeyDictionary[Any, type]] = weakref.WeakKeyDictionary()


def explain(what: str, reason: str) -> None:
    if ledger.note(ledger.LEFT_ALONE, reason):
        unused = ", ".join(
            x
            for x in Process.options
            if x != "any_optimizer" and (Process.reason or "page" not in x)
        )
        ledger.say(
            f"left {what} alone, because {reason}" + f". It runs without {unused}" * bool(unused)
        )


def leave(name: str, reason: str, params: list[Tensor]) -> None:
    """Raises if the script relies on offstep for something that changes the result."""
    needed = [x for x in ("max_grad_norm", "skip_nonfinite") if x in Process.options]
    if "shard" in Process.options and rank_count() > 1:
        needed += ["shard"] * (not any(map(is_fsdp1, params)) and find_ddp(params) is None)
    if needed and not Process.reason:
        raise ValueError(
            f"offstep: cannot take over this {name}, because {reason}. Left alone, it "
            f"would train without {' or '.join(needed)}. Remove that cause, or the option"
        )
    explain(name, reason)


def reason_in(groups: Iterable[dict[str, Any]], params: Iterable[Tensor]) -> str | None:
    """Why offstep cannot stand in for an optimizer with these options and parameters."""
    for group in groups:
        for name in filter(group.get, ("capturable", "differentiable")):
            return f"{name}=True needs the step to run inside PyTorch"
    for param in params:
        if is_fsdp1(param):
            return "FSDP1 has flattened the parameters (offstep works with FSDP2)"
        if param.device.type not in ("cpu", "cuda", "meta"):
            return f"a parameter is on a device of type {param.device.type}"
        if param.requires_grad and param.dtype not in DTYPES:
            return f"a parameter is of type {param.dtype}"
    return None


def _give_back(optimizer: Any, kind: type) -> None:
    report.cancel(optimizer)
    optimizer._stop_watching()
    optimizer.close()
    change_class(optimizer, kind)
    set_unscales_in_step(optimizer, bool(optimizer.defaults.get("fused")))
    del optimizer._session, optimizer._options
    if classes := vars(optimizer).pop("_classes", None):
        for wrapped in classes.wrapped.values():
            vars(optimizer).update(wrapped.shared.attributes)
        for group in (optimizer.defaults, *optimizer.param_groups):
            del group[CLASS]


def stand_down(reason: str) -> None:
    """From now on, and for those that have not stepped yet, torch.optim.AdamW is torch's."""
    Process.reason, stand_in = reason, torch.optim.AdamW
    explain("the trainer", reason)
    for module in (torch.optim, sys.modules["torch.optim.adamw"]):
        module.AdamW = TORCH_ADAMW  # type: ignore[attr-defined]
    # DeepSpeed makes this list as it is imported.
    known = getattr(
        sys.modules.get("deepspeed.runtime.zero.utils"), "ZERO_SUPPORTED_OPTIMIZERS", []
    )
    known[:] = [TORCH_ADAMW if kind is stand_in else kind for kind in known]
    for optimizer in list(Process.returnable):
        if not optimizer.state:
            _give_back(optimizer, Process.returnable.pop(optimizer))
