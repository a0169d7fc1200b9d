"""Puts gradient hooks on whatever parameters an optimizer has when training starts."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from offstep._torch.autograd import has_gradient_hook

# A parameter has one hook, the latest optimizer's. One that was dropped, and that the garbage
# collector has not yet found, would otherwise take its successor's gradients.
_hook_of: weakref.WeakValueDictionary[int, RemovableHandle] = weakref.WeakValueDictionary()


def weakly(method: Any) -> Callable[..., None]:
    owner, function = weakref.ref(method.__self__), method.__func__  # a WeakMethod is slower

    def call(*arguments: Any) -> None:
        if not torch.compiler.is_compiling() and (alive := owner()) is not None:
            function(alive, *arguments)

    return call


class GradientHooks:
    """Calls back after each gradient, and at the first forward of any module. It holds both
    callbacks weakly, so that hooks never keep an optimizer alive."""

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
            if known and has_gradient_hook(*known):
                self._handles[id(param)] = old.pop(id(param))
                continue
            if (rival := _hook_of.get(id(param))) is not None:
                rival.remove()
            handle = _hook_of[id(param)] = param.register_post_accumulate_grad_hook(self._hook)
            self._handles[id(param)] = (param, handle)
        for _, handle in old.values():
            handle.remove()

    def close(self) -> None:
        self.training_started()
        self.watch(())
