"""Turns a trainer's own torch.optim.AdamW into offstep's, in place, and chooses its ZeRO stage."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from offstep._dist.groups import find_ddp, rank_count, start_from_rank_0
from offstep._dropin import left_alone, report, roll_call
from offstep._dropin.left_alone import TORCH_ADAMW
from offstep._dropin.settings import Settings, warn_of_changes
from offstep._optim.adamw import AdamW
from offstep._options import Options
from offstep._params.index import params_in
from offstep._torch.autograd import outside_autograd
from offstep._torch.dtensor import is_dtensor
from offstep._torch.optim import change_class, set_unscales_in_step

_adopted: weakref.WeakSet[AdamW] = weakref.WeakSet()


def params_of(optimizer: Any) -> Iterator[Tensor]:
    return params_in(optimizer.param_groups)


def unwrapped(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers both keep the real one as `.optimizer`."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def is_adopted(optimizer: AdamW) -> bool:
    return optimizer in _adopted


def is_sharded(optimizer: AdamW) -> bool:
    return optimizer._session.process_group is not None or any(
        map(is_dtensor, params_of(optimizer))
    )


def group_of(optimizer: AdamW) -> Any:
    """The ranks that must save it together, if it is sharded."""
    return (optimizer._session.process_group or dist.group.WORLD) if is_sharded(optimizer) else None


def on_first_forward(optimizer: AdamW, action: Callable[[AdamW, nn.Module], None]) -> Any:
    """Waits for the first module that holds any of the optimizer's parameters."""
    reference = weakref.ref(optimizer, lambda _: handle.remove())

    def hook(module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or (alive := reference()) is None:
            return
        if not set(map(id, params_of(alive))).isdisjoint(map(id, module.parameters())):
            handle.remove()
            action(alive, module)

    handle = nn.modules.module.register_module_forward_pre_hook(hook)
    return handle


def _require_torchs_methods(optimizer: Any) -> None:
    """A wrapper of one would go on calling torch's. change_class() remakes a scheduler's."""
    for name in vars(optimizer).keys() & {"step", "state_dict", "load_state_dict"}:
        method = vars(optimizer)[name]
        link = "__wrapped__" if hasattr(method, "_wrapped_by_lr_sched") else "__func__"
        if getattr(method, link, None) is not getattr(TORCH_ADAMW, name):
            raise ValueError(
                f"offstep: something has replaced this optimizer's {name}(), and would be lost. "
                f"Use register_{name}_pre_hook() or its post hook, or start from an offstep.AdamW"
            )


def _become_offsteps(optimizer: Any, settings: Settings) -> None:
    _require_torchs_methods(optimizer)
    for group in optimizer.param_groups:
        if group.get("capturable") or group.get("differentiable"):
            raise ValueError("offstep: capturable and differentiable must be False")
    # Frameworks clip and count skipped steps by whether the optimizer says that it unscales.
    set_unscales_in_step(optimizer, bool(optimizer.defaults.get("fused")))
    change_class(optimizer, AdamW)
    optimizer._restart(settings.options, None)
    optimizer._validate_groups()


def apply(optimizer: AdamW, settings: Settings, options: Options, group: Any, zero2: bool) -> None:
    """Puts the settings over the optimizer's own options and group, and keeps the rest of those."""
    given = dict(settings.given)
    if zero2:
        given |= {"offload_gradients": True, "reduce_gradients": True}
        if group is not None and group.size() != rank_count():
            raise ValueError(
                f"offstep: shard=True averages gradients over all {rank_count()} ranks, but the "
                f"optimizer's process_group has {group.size()}. Leave out one of the two"
            )
        group = group or dist.group.WORLD
    wanted = dataclasses.replace(options, **Options.among(given))
    if group and wanted.step_in_backward and not all(map(is_dtensor, params_of(optimizer))):
        raise ValueError("offstep: step_in_backward works on several ranks only with FSDP2")
    optimizer._restart(wanted, group)
    warn_of_changes({k: v for k, v in vars(options).items() if v != getattr(Options, k)}, given)
    for param_group in (optimizer.defaults, *optimizer.param_groups) if "seed" in given else ():
        warn_of_changes({"seed": param_group.get("seed") or settings.seed}, given)
        param_group["seed"] = settings.seed


def adopt(optimizer: Any, settings: Settings, reduces: bool) -> AdamW | None:
    """`reduces` says that the framework has left out DDP."""
    optimizer = unwrapped(optimizer)
    name = type(optimizer).__name__
    if type(optimizer) is TORCH_ADAMW:
        reason = left_alone.reason_in(optimizer.param_groups, params_of(optimizer))
        if reason and not settings.takes_all:
            left_alone.leave_adamw(reason, list(params_of(optimizer)))
            return None
        name = "torch.optim.AdamW"
        _become_offsteps(optimizer, settings)
    elif not isinstance(optimizer, AdamW):
        if settings.takes_all:
            raise TypeError(
                f"offstep: the trainer's optimizer is {type(optimizer).__name__}, and offstep "
                'stands in only for torch.optim.AdamW (with Transformers, optim="adamw_torch")'
            )
        reason = f'it is {name}, and not torch.optim.AdamW (with Transformers, optim="adamw_torch")'
        left_alone.explain("the trainer's optimizer", reason)
        return None
    assert isinstance(optimizer, AdamW)
    # install() may have guessed at the stage, which the framework knows better.
    own = vars(optimizer).pop(
        "_before_guess", (optimizer._options, optimizer._session.process_group)
    )
    zero2 = reduces and not any(map(is_dtensor, params_of(optimizer)))
    apply(optimizer, settings, own[0], own[1], zero2)
    _adopted.add(optimizer)
    report.start(optimizer, name, settings.given, in_framework=True)
    if group := group_of(optimizer):
        roll_call.prepare(group, params_of(optimizer))
    if settings.overlap_forward:
        on_first_forward(optimizer, AdamW.overlap_forward)
    return optimizer


_checked: weakref.WeakSet[Any] = weakref.WeakSet()
_without_ddp: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _require_reduction(optimizer: Any, *_: Any) -> None:
    if optimizer in _checked:
        return
    stepped = set(map(id, params_of(optimizer)))
    reduced = {id(param) for ours in _adopted if is_sharded(ours) for param in params_of(ours)}
    for model in _without_ddp:
        named = model.named_parameters()
        left = [name for name, param in named if param.requires_grad and id(param) not in reduced]
        is_stepped = not stepped.isdisjoint(map(id, model.parameters()))
        if left and is_stepped and find_ddp(model.parameters()) is None:  # a later run may wrap it
            raise RuntimeError(
                "offstep: shard=True has left out DistributedDataParallel, so nothing averages "
                f"the gradient of {left[0]}. Freeze it, or give it to an AdamW that the framework "
                "prepares, or do not shard"
            )
    _checked.add(optimizer)


@functools.cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_require_reduction)


def stand_in_for_ddp(model: nn.Module) -> None:
    """Does what DDP does at the start, and sees to it that no gradient goes unreduced."""
    _watch_all_optimizers()
    _without_ddp.add(model)
    named = list(itertools.chain(model.named_parameters(), model.named_buffers()))
    with outside_autograd():
        start_from_rank_0(named, dist.group.WORLD)
