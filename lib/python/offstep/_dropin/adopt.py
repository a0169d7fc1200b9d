"""Takes over a trainer's own optimizer, and chooses its ZeRO stage."""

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

from offstep._classes.wrapped import Unfit
from offstep._dist.groups import find_ddp, rank_count, start_from_rank_0
from offstep._dropin import left_alone, report, roll_call
from offstep._dropin.convert import convert, name_of
from offstep._dropin.settings import Settings, warn_of_changes
from offstep._optim.base import HostOptimizer
from offstep._options import Options
from offstep._params.index import TORCH_ADAMW, params_in
from offstep._torch.autograd import outside_autograd
from offstep._torch.dtensor import is_dtensor

_adopted: weakref.WeakSet[HostOptimizer] = weakref.WeakSet()


def params_of(optimizer: Any) -> Iterator[Tensor]:
    return params_in(optimizer.param_groups)


def unwrapped(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers both keep the real one as `.optimizer`."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def is_adopted(optimizer: HostOptimizer) -> bool:
    return optimizer in _adopted


def is_sharded(optimizer: HostOptimizer) -> bool:
    return optimizer._session.process_group is not None or any(
        map(is_dtensor, params_of(optimizer))
    )


def group_of(optimizer: HostOptimizer) -> Any:
    """The ranks that must save it together, if it is sharded."""
    return (optimizer._session.process_group or dist.group.WORLD) if is_sharded(optimizer) else None


def on_first_forward(
    optimizer: HostOptimizer, action: Callable[[HostOptimizer, nn.Module], None]
) -> Any:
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


def take_over(optimizer: Any, settings: Settings, *kinds: Any) -> bool:
    """Converts another's optimizer to one of `kinds`, or else leaves it alone, and says why."""
    name, params = name_of(optimizer), list(params_of(optimizer))
    reason = None if settings.takes_all else left_alone.reason_in(optimizer.param_groups, params)
    try:
        if not reason:
            convert(optimizer, settings, *kinds)
            return True
    except Unfit as error:
        if settings.takes_all:
            raise
        reason = error.cause
    left_alone.leave(name, reason, params)
    return False


def apply(
    optimizer: HostOptimizer, settings: Settings, options: Options, group: Any, zero2: bool
) -> None:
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


def adopt(optimizer: Any, settings: Settings, reduces: bool) -> HostOptimizer | None:
    """`reduces` says that the framework has left out DDP."""
    optimizer = unwrapped(optimizer)
    name = type(optimizer).__name__
    if not isinstance(optimizer, HostOptimizer):
        if type(optimizer) is not TORCH_ADAMW and not settings.any_optimizer:
            reason = f"it is {name}, and not torch.optim.AdamW, and any_optimizer is not set"
            left_alone.explain("the trainer's optimizer", reason)
            return None
        name = name_of(optimizer)
        if not take_over(optimizer, settings):
            return None
    assert isinstance(optimizer, HostOptimizer)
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
        on_first_forward(optimizer, HostOptimizer.overlap_forward)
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
                f"the gradient of {left[0]}. Freeze it, or give it to an optimizer that the "
                "framework prepares, or do not shard"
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
