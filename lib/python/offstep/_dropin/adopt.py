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

from offstep._dist.groups import find_ddp, start_from_rank_0
from offstep._dropin.script import require_script_saves_on_all_ranks
from offstep._dropin.settings import Settings
from offstep._optim.adamw import AdamW
from offstep._options import Options
from offstep._params.index import params_in
from offstep._torch.autograd import outside_autograd
from offstep._torch.dtensor import is_dtensor
from offstep._torch.optim import change_class, set_unscales_in_step

TORCH_ADAMW = torch.optim.AdamW
_adopted: weakref.WeakSet[AdamW] = weakref.WeakSet()


def rank_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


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


def on_first_forward(optimizer: AdamW, action: Callable[[AdamW, nn.Module], None]) -> None:
    """Waits for the first module that holds any of the optimizer's parameters."""
    reference = weakref.ref(optimizer, lambda _: handle.remove())

    def hook(module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or (alive := reference()) is None:
            return
        if not set(map(id, params_of(alive))).isdisjoint(map(id, module.parameters())):
            handle.remove()
            action(alive, module)

    handle = nn.modules.module.register_module_forward_pre_hook(hook)


def _become_offsteps(optimizer: Any, settings: Settings) -> None:
    for group in optimizer.param_groups:
        if group.get("capturable") or group.get("differentiable"):
            raise ValueError("offstep: capturable and differentiable must be False")
    # Frameworks clip and count skipped steps by whether the optimizer says that it unscales.
    set_unscales_in_step(optimizer, bool(optimizer.defaults.get("fused")))
    change_class(optimizer, AdamW)
    optimizer._restart(settings.options, None)
    optimizer._validate_groups()


def run_zero2(optimizer: AdamW, options: Options) -> None:
    require_script_saves_on_all_ranks()
    options = dataclasses.replace(options, offload_gradients=True, reduce_gradients=True)
    if options.step_in_backward:
        raise ValueError("offstep: step_in_backward works on several ranks only with FSDP2")
    optimizer._restart(options, dist.group.WORLD)


def adopt(optimizer: Any, settings: Settings, reduces: bool) -> AdamW | None:
    """`reduces` says that the framework has left out DDP."""
    optimizer = unwrapped(optimizer)
    if type(optimizer) is TORCH_ADAMW:
        _become_offsteps(optimizer, settings)
    elif not isinstance(optimizer, AdamW):
        if settings.takes_all:
            raise TypeError(
                f"offstep: the trainer's optimizer is {type(optimizer).__name__}, and offstep "
                'stands in only for torch.optim.AdamW (with Transformers, optim="adamw_torch")'
            )
        return None
    assert isinstance(optimizer, AdamW)
    if is_adopted(optimizer):
        return optimizer
    _adopted.add(optimizer)
    if "seed" in settings.given:
        for group in (optimizer.defaults, *optimizer.param_groups):
            group["seed"] = settings.seed
    # install() has made a first guess at the stage, which the framework knows better.
    guessed = vars(optimizer).get("_guesses_stage", False)
    options = settings.over(settings.options if guessed else optimizer._options)
    if reduces and not any(map(is_dtensor, params_of(optimizer))):
        run_zero2(optimizer, options)
    else:
        optimizer._restart(options, None if guessed else optimizer._session.process_group)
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
