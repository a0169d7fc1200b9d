"""The weights that are paged to one device, and the buffer there that they pass through."""

from __future__ import annotations

import ctypes
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from offstep._native import abi
from offstep._native.interrupts import uninterrupted
from offstep._native.pager import NativePager
from offstep._paging import host_memory
from offstep._torch import cuda
from offstep._torch.autograd import (
    at_end_of_outermost_backward,
    backward_id,
    edit_count,
    outside_autograd,
)
from offstep._torch.holders import is_viewed_elsewhere
from offstep._torch.tensors import is_alias_of, unobserved

Result = TypeVar("Result")
SMALL_ELEMENTS = 1 << 14  # a smaller tensor stays on the device
_ALIGNMENT_BYTES = 512
_LENT_PASSES_BEFORE_WARNING = 20
_acquire, _release = abi.library.offstep_pager_acquire, abi.library.offstep_pager_release


class Layout:
    """What each use needs to know of a tensor, which is slow to ask of PyTorch."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.shape, self._strides = tensor.dtype, tuple(tensor.shape), tensor.stride()
        self.offset, self.element_bytes = int(tensor.storage_offset()), tensor.itemsize
        self.views: dict[int, Layout] = {}  # by the id of an operator that has no other argument

    def stride(self) -> tuple[int, ...]:
        return self._strides


class PagedWeight:
    """One weight's host memory, which backs its parameter and every view of that."""

    def __init__(self, store: WeightStore, name: str, host: Tensor) -> None:
        self.owner, self.name, self.host = store, name, host
        self.is_mapped = not host_memory.is_allocated_here(host)
        self.memory_message = (
            f"offstep: {name} is paged, so it has no address that lasts. Give code that needs one, "
            "such as a custom kernel, weight.clone()"
        )
        self.first_use: int | None = None  # its place among the store's
        self.watcher: Callable[[], None] | None = None  # is told of each use
        self.casts: weakref.WeakSet[Any] = weakref.WeakSet()  # that are computed when used
        self.room_bytes = room_for_bytes(host.nbytes)
        self.binders: weakref.WeakSet[Any] = weakref.WeakSet()  # that hold it, but are no proxies
        self._edit_count, self._is_lent = 0, False
        cuda.before_pinning([store.number])
        host_memory.set_inherited(host, False)
        native = store.native
        self.index = native.add(name, host, host.data_ptr(), host.nbytes, not self.is_mapped)
        self._remove = weakref.finalize(self, native.remove, self.index)
        self._remove.atexit = False
        self.is_paged = True

    def retire(self) -> None:
        """Leaves the host's memory an ordinary tensor's. Views that remain copy it for each use."""
        self.freeze_casts()

        def remove() -> None:
            self.owner.native.remove(self.index)
            self._remove.detach()
            self.is_paged = False

        uninterrupted(remove)
        host_memory.set_inherited(self.host, True)

    # ---- On the host ----

    def on_host(self, edits: bool = False) -> Tensor:
        """The flat values. Hold the store's turn until an edit is done."""
        if self.watcher:
            self.watcher()
        if edits:
            self.freeze_casts()
            self._edit_count += 1
        if self.is_paged:
            self.owner.native.call("before_host_use", self.index, edits)
        return self.host

    def note_stepped_on_host(self) -> None:
        """Comes both before and after such a write, during which a prefetch may copy a mixture."""
        if self.is_paged:
            self.owner.native.call("before_host_use", self.index, True)

    def lend(self) -> Tensor:
        """The same, for a view that the user gets, and may edit for as long as it lives."""
        self.freeze_casts()
        self._is_lent = True
        return self.on_host()

    def is_lent(self) -> bool:
        return self._is_lent and is_viewed_elsewhere(self.host)

    def doubt_if_lent(self) -> None:
        """Nothing tells of an edit through a view, so the device's copy serves one use only."""
        if self._is_lent:
            self._is_lent = self.is_lent()
            self.owner.lent_in_pass = self.name
            self.owner.native.call("before_host_use", self.index, True)

    def edit_count(self) -> int:
        return self._edit_count + edit_count(self.host)

    def before_step(self) -> None:
        self.freeze_casts()
        if self._is_lent and self.owner.may_warn_of_snapshots and self.is_lent():
            self.owner.may_warn_of_snapshots = False
            warnings.warn(
                f"offstep: this step changes {self.name} in a state dict that other code holds, "
                "since a paged model's state dict views the weights, even after .cpu(). To keep a "
                "snapshot, use copy.deepcopy or clone(). Otherwise delete it, which is faster",
                RuntimeWarning,
                stacklevel=2,
            )

    def freeze_casts(self) -> None:
        """Comes before any write."""
        for cast in list(self.casts) if self.casts else ():
            cast.freeze()

    # ---- As the backing of proxies, for the operators that have no faster way ----

    def stand_in(self) -> Tensor:
        return torch.empty(self.host.numel(), dtype=self.host.dtype, device="meta")

    def load(self) -> Tensor:
        store, host = self.owner, self.host
        if not self.is_paged:
            return host.to(store.device, copy=True)
        return store.use([self], lambda at: store.view(Layout(host), at[0]).clone())

    def store(self, values: Tensor) -> None:
        self.before_step()  # another optimizer's
        with self.owner.turn:
            if self.is_mapped:  # a write would take memory for the file's pages
                values = values.cpu()
                if torch.equal(values.view(torch.uint8), self.on_host().view(torch.uint8)):
                    return
            unobserved(lambda: self.on_host(edits=True).copy_(values))

    def refusal(self, operation: object) -> RuntimeError:
        return RuntimeError(
            f"offstep: {self.name} is paged, and so cannot take {operation}. Use a clone(), and "
            "assign the result to .data. Register a parametrization before you call page()"
        )


class WeightStore:
    """Runs operators on paged weights. One thread at a time has its turn."""

    def __init__(self, device: torch.device, given_bytes: int | None) -> None:
        self.device, self.given_bytes = device, given_bytes
        self.number = abi.HOST if device.type == "cpu" else device.index
        self.native = NativePager(self.number)
        self.turn: Any = threading.RLock()
        self.lent_in_pass = ""
        self.may_warn_of_snapshots = device.type == "cuda"  # on the CPU, .cpu() never copies
        self._buffer: Tensor | None = None
        self._typed: dict[torch.dtype, Tensor] = {}
        self._address = self._bytes = 0
        self._most_needed_bytes = 0  # by one operator
        self._holds: list[tuple[Any, ...]] = []
        self._first_uses = itertools.count()
        self._backward, self._is_pass_open = -1, False
        self._lent_passes = 0

    def budget_bytes(self) -> int:
        if self.given_bytes is not None:
            usable_bytes = self.given_bytes // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES
            return min(usable_bytes, max(self._all_bytes(), self._most_needed_bytes))
        return max(int(self.native.stats().default_bytes), self._most_needed_bytes)

    def _all_bytes(self) -> int:
        return room_for_bytes(self.native.stats().host_bytes) + _ALIGNMENT_BYTES * self.native.count

    def can_hold(self, weights: list[PagedWeight]) -> bool:
        return room_for(weights) <= self._bytes

    def take_buffer(self) -> None:
        self.drop_buffer()
        if size := self.budget_bytes():
            with outside_autograd():
                buffer = unobserved(
                    lambda: torch.empty(size, dtype=torch.uint8, device=self.device)
                )
            cuda.finish_work(self.number)  # which may still be using that memory
            self.native.set_memory(buffer, buffer.data_ptr(), size)
            self._buffer, self._address, self._bytes = buffer, buffer.data_ptr(), size

    def fit_buffer(self) -> None:
        with self.turn:
            if self._bytes not in (0, self.budget_bytes()):
                self.take_buffer()

    def drop_buffer(self) -> None:
        with self.turn:
            self._bytes = 0
            self.native.set_memory(None, None, 0)
            self._buffer, self._typed = None, {}

    def view(self, layout: Layout, address: int) -> Tensor:
        """Inside use(): a tensor on the weight at that address."""
        if (typed := self._typed.get(dtype := layout.dtype)) is None:
            assert self._buffer is not None
            typed = self._typed[dtype] = self._buffer.view(dtype)
        offset = (address - self._address) // layout.element_bytes + layout.offset
        return typed.as_strided(layout.shape, layout.stride(), offset)

    def outside_buffer(self, result: Tensor) -> Tensor:
        """Some operators give a view of an argument without saying so."""
        return result.clone() if is_alias_of(result, self._buffer) else result

    def use(self, weights: list[PagedWeight], action: Callable[[Any], Result]) -> Result:
        """Calls the action with the weights' addresses, which hold for the work that it queues."""
        with self.turn:
            self._prepare(weights)
            count = len(weights)
            indices = (ctypes.c_int32 * count)(*[weight.index for weight in weights])
            addresses, depth = (ctypes.c_void_p * count)(), len(self._holds)
            hold = (self.native.handle, indices, count, cuda.current_stream(self.number))
            try:
                self._holds.append(hold)
                if status := _acquire(*hold, addresses):
                    del self._holds[depth:]
                    if self.number != abi.HOST and cuda.is_capturing():
                        raise _not_in_a_graph(weights[0].name)
                    abi.check(status)
                return action(addresses)
            finally:
                try:
                    self._let_go(depth, weights)
                except BaseException:  # a Ctrl-C must not leave them acquired
                    self._let_go(depth, weights)
                    raise

    def _let_go(self, depth: int, weights: list[PagedWeight]) -> None:
        if len(self._holds) > depth:
            _release(*self._holds[depth])  # an error comes again in the next call
            del self._holds[depth:]
        for weight in weights:
            weight.doubt_if_lent()

    def _prepare(self, weights: list[PagedWeight]) -> None:
        for weight in weights:
            if weight.watcher:
                weight.watcher()
            if weight.first_use is None:
                weight.first_use = next(self._first_uses)
            weight.doubt_if_lent()
        if room_for(weights) > self._bytes:
            self._make_room_for(weights)
        if (backward := backward_id()) != self._backward and backward >= 0:
            self._backward = backward
            at_end_of_outermost_backward(self.end_pass)
        self._is_pass_open = True

    def _make_room_for(self, weights: list[PagedWeight]) -> None:
        names, needed = ", ".join(dict.fromkeys(x.name for x in weights)), room_for(weights)
        if self.number != abi.HOST and cuda.is_capturing():
            raise _not_in_a_graph(names)
        if self.given_bytes is not None and needed > self.given_bytes:
            raise too_small(self.given_bytes, needed, names)
        if self._holds:
            raise RuntimeError(f"offstep: there is no room to page in {names} inside an operator")
        self._most_needed_bytes = max(self._most_needed_bytes, needed)
        self.take_buffer()

    def end_pass(self) -> None:
        with self.turn:
            if not self._is_pass_open:
                return
            self._is_pass_open = False
            self.native.call("end_pass")
            lent, self.lent_in_pass = self.lent_in_pass, ""
            self._lent_passes = self._lent_passes + 1 if lent else 0
            if self._lent_passes == _LENT_PASSES_BEFORE_WARNING:
                warnings.warn(
                    f"offstep: for {self._lent_passes} passes, other code has held a view of the "
                    f"paged weight {lent}, so each use has had to wait for a new copy. Delete what "
                    "holds it, such as a state dict that has been saved, or keep a deepcopy",
                    RuntimeWarning,
                    stacklevel=2,
                )


def room_for_bytes(size: int) -> int:
    return -(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def room_for(weights: list[PagedWeight]) -> int:
    return weights[0].room_bytes if len(weights) == 1 else sum(x.room_bytes for x in set(weights))


def _not_in_a_graph(names: str) -> RuntimeError:
    return RuntimeError(
        f"offstep: a CUDA graph cannot capture a use of {names}, which is paged, and so has "
        "another address each time. Capture only modules whose weights stay on the device"
    )


def too_small(given_bytes: int, needed_bytes: int, names: str) -> ValueError:
    return ValueError(
        f"offstep: gpu_bytes is {given_bytes}, but one operator needs {needed_bytes} bytes for "
        f"{names}. Raise gpu_bytes, or leave it out"
    )
