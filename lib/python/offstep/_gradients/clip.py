"""The limit that clip_grad_norm_ leaves for the next step."""

import math
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from offstep._gradients.hooks import weakly
from offstep._params.checks import is_plain
from offstep._torch.autograd import at_end_of_backward, reconnect_gradient_hooks
from offstep._torch.dtensor import is_dtensor
from offstep._torch.fsdp import is_fsdp_module


def _is_in_grad(param: Tensor, gradient: weakref.ref[Tensor]) -> bool:
    return param.grad is not None and param.grad is gradient()


class PendingClip:
    """Keeps a limit for as long as the gradients that it was for.

    Scaling in the step's own pass costs nothing. But a backward that comes first adds gradients
    which the limit was not for, so the clip is then applied at once, as torch would have done.
    """

    def __init__(self) -> None:
        self._turn = threading.RLock()  # autograd has a thread for each GPU
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._forward_hook: RemovableHandle | None = None
        self.drop()

    def drop(self) -> None:
        self._limit: float | None = None
        self._factor = 1.0
        self._gradients: dict[int, tuple[Tensor, weakref.ref[Tensor]]] = {}  # by id(param)
        self._is_applied = False  # to each gradient that has left _gradients
        self._are_edited = False
        if self._forward_hook:
            self._forward_hook.remove()

    def record(self, params: Iterable[Tensor], limit: float, norm: float) -> None:
        limit = min(limit, self.limit() or math.inf)
        self.drop()
        self._limit, self._factor = limit, limit / (norm + 1e-6) if norm < math.inf else math.nan
        if limit == math.inf:
            return
        if torch.__future__.get_swap_module_params_on_conversion():
            return self._apply_at_once(params)  # torch swaps no tensor that has a weak reference
        on_freed = weakly(self._on_freed)
        for param in params:
            if (gradient := param.grad) is not None:
                self._gradients[id(param)] = (param, weakref.ref(gradient, on_freed))
            if id(param) in self._hooks:
                reconnect_gradient_hooks(param)
            elif param.requires_grad:
                hook = unserializable_hook(weakly(self._before_gradient, id(param)))
                self._hooks[id(param)] = (param, param.register_hook(hook))
        # FSDP runs no such hook.
        if any(is_dtensor(param) for param, _ in self._gradients.values()):
            register = nn.modules.module.register_module_forward_pre_hook
            self._forward_hook = register(weakly(self._before_forward))

    def limit(self) -> float | None:
        """The limit for the gradients as they are now. Infinity only asks for the norm."""
        if self._is_applied:
            self._scale(list(self._gradients))
        elif self._gradients and self._are_dropped():
            self.drop()
        return self._limit

    def _are_dropped(self) -> bool:
        """A loop's variable may still hold some."""
        pairs = self._gradients.values()
        if self._are_edited or any(_is_in_grad(*pair) for pair in pairs):
            return False
        return any(gradient() is None for _, gradient in pairs)

    def _on_freed(self, freed: Any) -> None:
        """Tells `p.grad = f(p.grad)`, an edit, from zero_grad() and new gradients. Only a
        parameter whose gradient was freed earlier can be asked, as this one's is half gone."""
        for param, gradient in () if self._is_applied else self._gradients.values():
            if gradient is not freed and gradient() is None:
                self._are_edited |= param.grad is not None
                return

    def _before_gradient(self, key: int, _: Any) -> None:
        if self._gradients:
            with self._turn:
                # ZeRO-2 may add to any sum from now on. Other tensors have streams of their own.
                first = [] if self._is_applied else self._gradients.items()
                if first:
                    at_end_of_backward(weakly(self.limit))  # which scales the rest
                self._apply([key, *(k for k, (_, x) in first if not is_plain(x()))])

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if is_fsdp_module(module):
            self._apply(list(self._gradients))

    def _apply(self, keys: list[int]) -> None:
        # A limit that no norm reaches still has the step skip gradients that are not finite.
        self._limit = sys.float_info.max if math.isnan(self._factor) else math.inf
        self._is_applied = True
        self._scale(keys)

    def _scale(self, keys: list[int]) -> None:
        for key in keys:
            if key in self._gradients:
                param, gradient = self._gradients.pop(key)
                if self._are_edited or _is_in_grad(param, gradient):
                    self._scale_gradient(param)

    def _scale_gradient(self, param: Tensor) -> None:
        if self._factor < 1 and param.grad is not None:
            with torch.no_grad():
                param.grad.mul_(self._factor)

    def _apply_at_once(self, params: Iterable[Tensor]) -> None:
        self._apply([])
        for param in params:
            self._scale_gradient(param)

    def close(self) -> None:
        self.drop()
        while self._hooks:
            self._hooks.popitem()[1][1].remove()
