"""Turns an optimizer that exists into one of offstep's, in place."""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor

from _offstep_launch import ledger
from offstep._classes.groups import Classes, require_outside_autograd
from offstep._classes.nested import map_tensors
from offstep._classes.wrapped import Unfit, making_optimizer
from offstep._dropin.settings import Settings
from offstep._optim.adamw import AdamW
from offstep._optim.offloaded import Offloaded
from offstep._params.index import CLASS, TORCH_ADAMW
from offstep._state.hyperparameters import class_name
from offstep._state.state_dict import DECOUPLED
from offstep._torch.dtensor import local_of
from offstep._torch.optim import change_class, own_attributes, set_unscales_in_step

_LOW_BIT_ADAMW = re.compile(r"(bitsandbytes|torchao)\..*\.(Paged)?AdamW(\d+bit|Fp8)?")


def name_of(optimizer: Any) -> str:
    """As a script spells it."""
    kind = type(optimizer)
    is_torchs = kind.__module__.startswith("torch.optim")
    return f"torch.optim.{kind.__name__}" if is_torchs else class_name(kind)


def _require_own_methods(optimizer: Any) -> None:
    """A wrapper of one would go on calling the old class. change_class() remakes a scheduler's."""
    for name in vars(optimizer).keys() & {"step", "state_dict", "load_state_dict"}:
        method = vars(optimizer)[name]
        link = "__wrapped__" if hasattr(method, "_wrapped_by_lr_sched") else "__func__"
        if getattr(method, link, None) is not getattr(type(optimizer), name):
            raise ValueError(
                f"offstep: something has replaced this optimizer's {name}(), and would be lost. "
                f"Use register_{name}_pre_hook() or its post hook, or start from an offstep.AdamW"
            )


def _from_low_bit_adamw(optimizer: Any) -> str | None:
    """Gives it torch's keys. Returns the type of moments that stands for its own."""
    kind, given = type(optimizer), getattr(optimizer, "args", None)
    if getattr(given, "percentile_clipping", 100) != 100 or getattr(given, "max_unorm", 0):
        raise Unfit(kind, "clips in a way of its own, which offstep's AdamW does not have")
    if any(optimizer.state.values()):
        raise Unfit(kind, "has state already, in a format of its own")
    with making_optimizer():
        defaults = TORCH_ADAMW([torch.empty(0, device="cpu")]).defaults
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(defaults | group)
    is_plain = getattr(given, "optim_bits", 8) == 32 and not optimizer.is_paged
    return None if is_plain else "int8"


def _on_host(_: Any, tensor: Tensor) -> Tensor:
    is_short = tensor.dtype in (torch.bfloat16, torch.float16)
    return local_of(tensor).to("cpu", torch.float32 if is_short else tensor.dtype)


def _classes_for(optimizer: Any) -> Classes:
    """Raises before it changes anything."""
    kind, classes = type(optimizer), Classes()
    if kind is torch.optim.Adam:
        marks = {CLASS: kind, DECOUPLED: False}
    else:
        marks = {CLASS: kind}
        classes.adopt(optimizer)
        groups = [group | marks for group in optimizer.param_groups if group["params"]]
        for group in groups:
            classes.traits(group, groups, {})
        entries = {key: x for key, x in optimizer.state.items() if isinstance(key, Tensor)}
        optimizer.state.clear()
        optimizer.state.update((key, map_tensors(x, _on_host)) for key, x in entries.items())
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(marks | group | {CLASS: kind})
    return classes


def convert(optimizer: Any, settings: Settings, adamw: Any = AdamW, other: Any = Offloaded) -> None:
    """It becomes one of those two classes. Raises Unfit if its own class cannot be offloaded."""
    kind, options = type(optimizer), settings.options
    _require_own_methods(optimizer)
    for group in optimizer.param_groups:
        require_outside_autograd(group)
    if _LOW_BIT_ADAMW.fullmatch(class_name(kind)):
        moments = _from_low_bit_adamw(optimizer)
        options = dataclasses.replace(options, moments=options.moments or moments)
    elif kind is not TORCH_ADAMW:
        adamw, optimizer._classes = other, _classes_for(optimizer)
    classes = vars(optimizer).get("_classes") or Classes()
    for name in own_attributes(optimizer).keys() - {"_classes"}:
        if hasattr(adamw, name) or classes.holding(name):
            delattr(optimizer, name)
    # Frameworks clip and count skipped steps by whether the optimizer says that it unscales.
    set_unscales_in_step(optimizer, bool(optimizer.defaults.get("fused")))
    change_class(optimizer, adamw)
    optimizer._restart(options, None)
    optimizer._validate_groups()
    ledger.note(ledger.TOOK_OVER, f"{kind.__module__}.{kind.__name__}")
