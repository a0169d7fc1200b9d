"""Puts gradient hooks on whatever parameters an optimizer has when training starts."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

# A parameter has one hook, the latest optimizer's. One that was dropped, and that the garbage
# collector has not yet found, would otherwise take its successor's gradients.
_hook_of: weakref.WeakValueDictionary[int, RemovableHandle] = weakref.WeakValueDictionary()


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if not torch.compiler.is_compiling() and (alive := reference()):
            alive(*arguments)

    return call


class GradientHooks:
    """Holds both callbacks weakly, so that hooks never keep an optimizer alive."""

    def __init__(
        self, on_gradient: Callable[[Tensor], None], on_first_forward: Callable[..., None]
    ) -> None:
        self._hook = weakly(on_gradient)
        self._handles: dict[int, tuple[Tensor, RemovableHandle]] = {}
        # Trainers swap tensors in param_groups after construction, and tell nobody.
        self._first_forward = torch.nn.modules.module.register_module_forward_pre_hook(
            weakly(on_first_forward)
        )

    def training_started(self) -> None:
        self._first_forward.remove()

    def watch(self, params: Iterable[Tensor]) -> None:
        """Watches these parameters, and no others."""
        old, self._handles = self._handles, {}
        for param in params:
            if not param.requires_grad:
                continue
            known = old.get(id(param))
            if known is not None and self._is_live(*known):
                self._handles[id(param)] = old.pop(id(param))
                continue
            if (rival := _hook_of.get(id(param))) is not None:
                rival.remove()
            handle = _hook_of[id(param)] = param.register_post_accumulate_grad_hook(self._hook)
            self._handles[id(param)] = (param, handle)
        for _, handle in old.values():
            handle.remove()

    @staticmethod
    def _is_live(param: Tensor, handle: RemovableHandle) -> bool:
        return handle.id in (param._post_accumulate_grad_hooks or ())

    def close(self) -> None:
        self.training_started()
        self.watch(())


def find_ddp(params: Iterable[Tensor]) -> DistributedDataParallel | None:
    """DDP leaves no mark on its parameters, so it is sought out."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    ours = set(map(id, params))

    def search() -> DistributedDataParallel | None:
        wrappers = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
        return next((x for x in wrappers if not ours.isdisjoint(map(id, x.parameters()))), None)

    if search() is None:
        return None
    gc.collect()  # it may have been dropped
    return search()


def refuse_ddp(params: Iterable[Tensor], mode: str) -> None:
    if find_ddp(params) is not None:
        raise RuntimeError(
            f"offstep: {mode}=True would take gradients before DistributedDataParallel has "
            f"averaged them. Use {mode}=False, or leave out DDP and pass a process_group "
            "(with offstep.attach, shard=True does both)"
        )
