"""Moves gradients to the host as backward makes them."""

from __future__ import annotations

import threading
import weakref
from collections import deque

import torch
from torch import Tensor

from offstep import _cuda
from offstep._binding import Binding
from offstep._placeholder import OffloadedGradient
from offstep._slot import Slot
from offstep._tensors import address_of_gradient, as_flat, laid_out_like, require_gradient_of

# Backward waits once this many buckets of gradients are still on the device, being copied.
_HELD_BUCKETS = 8

_backward_id = torch._C._current_graph_task_id  # -1 outside backward


class Sum:
    """A placeholder's way to the host's sum.

    It holds nothing strongly: a cycle through .grad is one that the garbage collector cannot see.
    """

    def __init__(self, offloader: Offloader, slot: Slot) -> None:
        self.name = slot.name
        self.mode = offloader.binding.options.mode
        self._offloader = weakref.ref(offloader)
        self._key = id(slot.param)

    def _find(self) -> tuple[Offloader, Slot]:
        offloader = self._offloader()
        if offloader is None or offloader.sums.get(self._key) is not self:
            raise RuntimeError(
                f"offstep: with {self.mode}=True, this earlier gradient of {self.name} is gone. "
                "To keep a gradient, clone() it"
            )
        return offloader, offloader.binding.slots[self._key]

    def add(self, gradient: Tensor) -> None:
        offloader, slot = self._find()
        # Outside backward this may be any tensor, even the weight, as in p.grad.add_(p).
        offloader.send(slot, gradient if _backward_id() >= 0 else gradient.clone())

    def scale(self, factor: float) -> None:
        offloader, slot = self._find()
        offloader.binding.engine.call("scale_sum", slot.index, factor)

    def zero(self) -> None:
        offloader, slot = self._find()
        offloader.binding.engine.call("reset_sum", slot.index, True)

    def norm(self) -> float:
        offloader, slot = self._find()
        return offloader.binding.engine.norm("sum_norm", slot.index)

    def read(self) -> Tensor:
        offloader, slot = self._find()
        values = torch.empty_like(slot.param, dtype=torch.float32, device="cpu")
        offloader.binding.engine.call("read_sum", slot.index, as_flat(values).data_ptr())
        return values


class Offloader:
    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.sums: dict[int, Sum] = {}  # by id(param)
        self.settles_after_backward = binding.options.step_in_backward
        # The caching allocator would reuse a gradient's memory at once, under its copy.
        self._held: deque[tuple[Slot, Tensor]] = deque()
        self._held_bytes = 0
        self._most_held_bytes = _HELD_BUCKETS * binding.engine.stats().bucket_bytes
        self._backward = -1
        self._turn = threading.RLock()  # autograd has a thread for each GPU

    def holds(self, slot: Slot) -> bool:
        """Whether .grad is the placeholder of this slot's sum."""
        gradient = slot.param.grad
        current = self.sums.get(id(slot.param))
        return isinstance(gradient, OffloadedGradient) and gradient.host_sum is current

    def take(self, slot: Slot) -> None:
        """Makes the host's sum be whatever .grad now is."""
        if self.holds(slot):
            return
        gradient = slot.param.grad
        if gradient is not None:
            require_gradient_of(slot.param, gradient, slot.name)
        if id(slot.param) in self.sums:
            self.binding.engine.call("reset_sum", slot.index, False)
            del self.sums[id(slot.param)]
        if gradient is not None:
            self.send(slot, gradient)
            self.sums[id(slot.param)] = host_sum = Sum(self, slot)
            slot.param.grad = OffloadedGradient(slot.param, host_sum)

    def take_all(self) -> list[Slot]:
        """Returns the slots that have a gradient."""
        for slot in self.binding.slots.values():
            self.take(slot)
        return self.with_sums()

    def with_sums(self) -> list[Slot]:
        return [slot for key, slot in self.binding.slots.items() if key in self.sums]

    def send(self, slot: Slot, gradient: Tensor) -> None:
        require_gradient_of(slot.param, gradient, slot.name)
        binding = self.binding
        with self._turn, torch.no_grad():
            gradient = laid_out_like(slot.param, gradient)
            if binding.options.step_in_backward and id(slot.param) not in self.sums:
                binding.begin_update([slot])
            _cuda.announce_stream(binding.engine, slot.device)
            self._held.append((slot, gradient))
            self._held_bytes += gradient.nbytes
            binding.engine.call("gradient_ready", slot.index, address_of_gradient(gradient))

            backward = _backward_id()
            if backward != self._backward and backward >= 0:
                self._backward = backward
                torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
            # Outside backward the tensor is the caller's, who may change it next.
            self._release(self._most_held_bytes if backward >= 0 else -1)

    def _release(self, kept_bytes: int) -> None:
        while self._held and self._held_bytes > kept_bytes:
            self.binding.engine.call("before_gradient_write", self._held[0][0].index)
            self._held_bytes -= self._held.popleft()[1].nbytes

    def _after_backward(self) -> None:
        with self._turn:
            self._release(-1)
            if self.settles_after_backward:
                self.binding.settle()

    def drop_sums(self) -> None:
        for slot in self.binding.slots.values():
            if self.holds(slot):
                slot.param.grad = None
        self.sums.clear()
