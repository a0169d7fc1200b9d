"""Puts gradient hooks on whatever parameters an optimizer has when training starts."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from offstep._native.interrupts import uninterrupted
from offstep._torch.autograd import backward_id, is_last_gradient_hook, reconnect_gradient_hooks

# A parameter has one hook, the latest optimizer's. One that was dropped, and that the garbage
# collector has not yet found, would otherwise take its successor's gradients.
_hook_of: weakref.WeakValueDictionary[int, RemovableHandle] = weakref.WeakValueDictionary()


def weakly(method: Any, *first: Any) -> Callable[..., Any]:
    owner, function = weakref.ref(method.__self__), method.__func__  # a WeakMethod is slower

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or (alive := owner()) is None:
            return None
        return function(alive, *first, *arguments)

    call.is_offsteps = True  # type: ignore[attr-defined]
    return call


class GradientHooks:
    """Calls back after each gradient, and at the first forward of any module. It holds both
    callbacks weakly, so that hooks never keep an optimizer alive."""

    def __init__(
        self, on_gradient: Callable[[Tensor], None], on_first_forward: Callable[..., None]
    ) -> None:
        self._hook = weakly(on_gradient)
        self._handles: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._on_first_forward = weakly(on_first_forward)
        self._first_forward: RemovableHandle | None = None
        self._await_forward()  # trainers swap tensors in param_groups, and tell nobody

    def _await_forward(self) -> None:
        if self._first_forward is None:
            register = torch.nn.modules.module.register_module_forward_pre_hook
            self._first_forward = register(self._on_first_forward)

    def training_started(self) -> None:
        if self._first_forward:
            self._first_forward.remove()
        self._first_forward = None

    def step_ended(self) -> None:
        """With this flag, loading or moving the model disconnects the hooks, and tells nobody."""
        if torch.__future__.get_swap_module_params_on_conversion():
            self._await_forward()

    def watch(self, params: Iterable[Tensor]) -> None:
        """Watches these parameters, and no others. Other code's hooks run first, and so see each
        gradient as torch gives it. Frozen parameters are watched, as they may be unfrozen."""
        is_in_backward = backward_id() >= 0  # a hook may be running, so none can be replaced
        watched = {id(param): param for param in params}
        for key, param in watched.items():
            known = self._handles.get(key)
            if known and is_in_backward and _hook_of.get(key) is known[1]:
                continue
            if not (known and is_last_gradient_hook(*known)):
                self._add_hook(param)
            if key in self._handles and not is_in_backward:
                reconnect_gradient_hooks(param)
        for key in self._handles.keys() - watched.keys():
            self._handles.pop(key)[1].remove()

    def _add_hook(self, param: Tensor) -> None:
        is_frozen = not param.requires_grad
        if is_frozen and (param.is_inference() or not param.is_floating_point()):
            return
        if (rival := _hook_of.get(id(param))) is not None:
            rival.remove()

        def add() -> None:
            try:
                handle = param.requires_grad_().register_post_accumulate_grad_hook(self._hook)
                _hook_of[id(param)], self._handles[id(param)] = handle, (param, handle)
            finally:
                param.requires_grad_(not is_frozen)

        uninterrupted(add)

    def close(self) -> None:
        self.training_started()
        self.watch(())
