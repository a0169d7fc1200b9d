"""A gradient that has left the device, as its placeholders reach it."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

from offstep._gradients.device_sum import DeviceSum
from offstep._params.bound import BoundParam

# A list of all the gradients, kept by accident, must not cost a copy of them all at every step.
_MOST_COPIED_BYTES = 64 << 20


class HostSum:
    """One parameter's summed gradient on the host. If someone still holds a placeholder when the
    sum is dropped, it goes on as a copy, like a `.grad` that was kept.

    It holds nothing strongly: a cycle through .grad is one that the garbage collector cannot see.
    """

    def __init__(self, offloaded: Any, bound: BoundParam) -> None:
        self.name, self.mode, self.form = bound.name, offloaded.name, bound.form
        self.had_graph = False  # from create_graph=True
        self.on_device: DeviceSum | None = None  # of which the host has at most a copy
        self._offloaded, self._bound = weakref.ref(offloaded), weakref.ref(bound)
        self._copy: Tensor | None = None

    @property
    def is_current(self) -> bool:
        offloaded, bound = self._offloaded(), self._bound()
        return bool(offloaded and bound and offloaded.sums.get(bound) is self)

    def _find(self) -> tuple[Any, Any]:
        if not self.is_current:
            raise RuntimeError(
                f"offstep: with {self.mode}=True, this earlier gradient of {self.name} is gone. "
                "To keep a gradient, clone() it"
            )
        return self._offloaded(), self._bound()

    def _on_host(self) -> tuple[Any, Any]:
        offloaded, bound = self._find()
        offloaded.bring_to_host(bound)
        return offloaded, bound

    def call(self, name: str, *arguments: Any) -> None:
        """Edits the sum."""
        offloaded, bound = self._on_host()
        offloaded.engine.call(name, bound.index, *arguments)
        self.on_device = None

    def add(self, gradient: Tensor) -> None:
        offloaded, bound = self._find()
        offloaded.add(bound, bound.readable(gradient))

    def replace(self, placeholder: Tensor, gradient: Tensor) -> bool:
        """Does what assigning to `.data` does, if the placeholder is `.grad` itself."""
        bound = self._bound()
        if bound is None or bound.param.grad is not placeholder:
            return False
        bound.param.grad = gradient.detach()
        return True

    def norm(self) -> float:
        if self.had_graph and torch.is_grad_enabled():
            raise RuntimeError(
                f"offstep: the ranks have reduced the gradient of {self.name}, so it has lost the "
                "graph that create_graph=True gave it. Build a penalty from torch.autograd.grad, "
                "or measure the gradient under torch.no_grad()"
            )
        offloaded, bound = self._on_host()
        return float(offloaded.engine.ask(ctypes.c_double, "sum_norm", bound.index))

    def _read(self) -> Tensor:
        offloaded, bound = self._on_host()
        offloaded.require_readable(bound)
        values = torch.empty(self.form.shape.numel(), dtype=torch.float32, device="cpu")
        offloaded.read(bound, values)
        return values

    def outlive_the_sum(self) -> None:
        size = self.form.shape.numel() * 4
        if self._copy is None and size + sum(_copied_bytes.values()) <= _MOST_COPIED_BYTES:
            with torch.inference_mode(False):
                self._copy, _copied_bytes[self] = self._read(), size

    # What a proxy needs.

    @property
    def memory_message(self) -> str:
        return (
            f"offstep: with {self.mode}=True the gradient of {self.name} is on the host, and "
            ".grad has no memory to give. Use a clone() of it"
        )

    def stand_in(self) -> Tensor:
        return torch.empty(self.form.shape.numel(), dtype=self.form.dtype, device="meta")

    def load(self) -> Tensor:
        values = self._read() if self._copy is None or self.is_current else self._copy
        return values.to(self.form.dtype).to(self.form.device, copy=values is self._copy)

    def store(self, values: Tensor) -> None:
        if self._copy is not None and not self.is_current:
            self._copy.copy_(values)
        else:
            offloaded, bound = self._on_host()
            self.on_device = None
            offloaded.overwrite(bound, values.as_strided(self.form.shape, self.form.strides))

    def refusal(self, operation: object) -> RuntimeError:
        return RuntimeError(
            f"offstep: with {self.mode}=True the gradient of {self.name} is on the host, and "
            f"{operation} is not supported on it. Use a clone(), and assign that to .grad. With "
            "sharding, offstep averages gradients, so drop any all-reduce of your own"
        )


_copied_bytes: weakref.WeakKeyDictionary[HostSum, int] = weakref.WeakKeyDictionary()
