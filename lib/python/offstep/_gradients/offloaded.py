"""Moves gradients to the host as backward makes them."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offstep._gradients.placeholder import OffloadedGradient
from offstep._optim.binding import Binding
from offstep._params.bound import Slot
from offstep._params.checks import (
    address_of_gradient,
    as_flat,
    laid_out_like,
    mark_written,
    require_gradient_of,
)
from offstep._params.shards import local_of, sharded_like
from offstep._torch import cuda
from offstep._weights.edits import notice_edits

# Backward waits once this many buckets of gradients are still on the device, being copied.
_HELD_BUCKETS = 8

backward_id = torch._C._current_graph_task_id  # -1 outside backward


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
        offloader.add(slot, gradient)

    def replace(self, placeholder: Tensor, gradient: Tensor) -> bool:
        offloader, slot = self._find()
        if slot.param.grad is not placeholder:
            return False
        offloader.forget(slot)
        slot.param.grad = gradient
        return True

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
        values = torch.empty_like(slot.local, dtype=torch.float32, device="cpu")
        offloader.binding.engine.call("read_sum", slot.index, as_flat(values).data_ptr())
        return values


class Offloader:
    def __init__(self, binding: Binding, on_stepped: Callable[[list[Slot]], None]) -> None:
        """`on_stepped` is called when a backward that stepped tensors has ended."""
        self.binding = binding
        self._on_stepped = on_stepped
        self.sums: dict[int, Sum] = {}  # by id(param)
        # The caching allocator would reuse a gradient's memory at once, under its copy.
        self._held: deque[tuple[Slot, Tensor]] = deque()
        self._held_bytes = 0
        self.most_held_bytes = _HELD_BUCKETS * binding.engine.stats().bucket_bytes
        self._backward = -1
        # What will tell of the end of a backward. Autograd drops these if it raises instead.
        self._endings: weakref.WeakSet[Any] = weakref.WeakSet()
        self._turn = threading.RLock()  # autograd has a thread for each GPU

    def holds(self, slot: Slot) -> bool:
        """Whether .grad is the placeholder of this slot's sum."""
        gradient = local_of(slot.param.grad)
        current = self.sums.get(id(slot.param))
        return isinstance(gradient, OffloadedGradient) and gradient.host_sum is current

    def take(self, slot: Slot) -> None:
        """Makes the host's sum be whatever .grad now is."""
        if self.holds(slot):
            return
        gradient = slot.param.grad
        if gradient is not None:
            gradient = slot.local_gradient(gradient)
        self.forget(slot)
        if gradient is not None:
            if self.binding.options.step_in_backward:
                self._begin_update(slot)
            # Noted first, so that an interrupt cannot leave the host a sum that nothing knows of.
            placeholder = self._new_placeholder(slot)
            self.send(slot, gradient)
            slot.param.grad = placeholder

    def _new_placeholder(self, slot: Slot) -> Tensor:
        self.sums[id(slot.param)] = host_sum = Sum(self, slot)
        return sharded_like(slot.param, OffloadedGradient(slot.local, host_sum))

    def add(self, slot: Slot, gradient: Tensor) -> None:
        # Another branch of the graph may share this tensor, and overwrite it next. Outside backward
        # it may be any tensor, even the weight, as in p.grad.add_(p).
        read_at_once = backward_id() >= 0 and gradient.nbytes > self.most_held_bytes
        self.send(slot, gradient if read_at_once else gradient.clone())

    def notice_dropped(self) -> None:
        """Forgets the sums whose placeholder is no longer .grad."""
        for slot in self.with_sums():
            if not self.holds(slot):
                self.forget(slot)

    def forget(self, slot: Slot) -> None:
        if id(slot.param) in self.sums:
            self.binding.engine.call("reset_sum", slot.index, False)
            del self.sums[id(slot.param)]

    def _begin_update(self, slot: Slot) -> None:
        binding, in_backward = self.binding, backward_id() >= 0
        # Comparing checksums waits for the GPU, so a backward compares them all at its start.
        if not (in_backward and binding.unguarded):
            waiting = [s for key, s in binding.slots.items() if key not in self.sums]
            notice_edits(binding.engine, waiting if in_backward else [slot])
        binding.unguarded |= in_backward
        binding.begin_update([slot])
        # Views of one buffer share a version, and backward has yet to use the others.
        if not in_backward or slot.local.nbytes == slot.local.untyped_storage().nbytes():
            mark_written([slot.param])

    def take_all(self) -> list[Slot]:
        """Returns the slots that have a gradient."""
        for slot in self.binding.slots.values():
            self.take(slot)
        return self.with_sums()

    def with_sums(self) -> list[Slot]:
        return [slot for key, slot in self.binding.slots.items() if key in self.sums]

    def send(self, slot: Slot, gradient: Tensor) -> None:
        require_gradient_of(slot.local, gradient, slot.name)
        binding = self.binding
        with self._turn, torch.no_grad():
            gradient = laid_out_like(slot.local, gradient)
            self._held.append((slot, gradient))
            self._held_bytes += gradient.nbytes
            address, stream = address_of_gradient(gradient), cuda.current_stream(slot.device)
            binding.engine.call("gradient_ready", slot.index, address, stream)

            backward = backward_id()
            if backward >= 0:
                self._await_end_of_backward()
            # Outside backward the tensor is the caller's, who may change it next.
            self._release(self.most_held_bytes if backward >= 0 else -1)

    def _release(self, kept_bytes: int) -> None:
        while self._held and self._held_bytes > kept_bytes:
            self.binding.engine.call("before_gradient_write", self._held[0][0].index)
            self._held_bytes -= self._held.popleft()[1].nbytes

    def _await_end_of_backward(self) -> None:
        if backward_id() != self._backward:
            self._backward = backward_id()
            callback = functools.partial(self._after_backward)
            self._endings.add(callback)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _after_backward(self) -> None:
        outer = torch._C._current_autograd_node()
        later = [node for node, _ in outer.next_functions if node is not None] if outer else []
        if later:
            # That was the inner backward of a reentrant checkpoint. The outer one goes on, and is
            # met again at its next node.
            def resume(*_: Any) -> None:
                handle.remove()
                self._await_end_of_backward()

            self._endings.add(resume)
            handle = later[0].register_prehook(resume)
            return
        with self._turn:
            self._end_backward()

    def _end_backward(self) -> None:
        self._release(-1)
        if self.binding.unguarded:
            self.binding.unguarded = False
            stepped = self.with_sums()
            with torch._C.DisableTorchFunctionSubclass():
                mark_written([slot.param for slot in stepped])
            self._on_stepped(stepped)

    def drop_sums(self) -> None:
        for slot in self.binding.slots.values():
            if self.holds(slot):
                slot.param.grad = None
        self.sums.clear()
