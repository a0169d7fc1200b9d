"""Brings a chunk's state to its parameters' device, and back to optimizer.state."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from offstep._classes.chunks import Chunk, Due
from offstep._classes.nested import Path, map_tensors, tensors_in
from offstep._classes.pinned import (
    Block,
    DeviceCopy,
    Region,
    allocate_blocks,
    host_bytes_at,
    layout_of,
)
from offstep._params.bound import BoundParam
from offstep._state.rule import Entries
from offstep._torch import cuda
from offstep._torch.tensors import copy_each


def weights_of(bound: BoundParam) -> Tensor:
    """Flat, and by address, as the engine has them. No guard sees this use, which is the step."""
    size, device = bound.form.shape.numel() * bound.form.dtype.itemsize, bound.form.device
    if size == 0:
        return torch.empty(0, dtype=bound.form.dtype, device=device)
    if device.type == "cuda":
        return cuda.bytes_at(bound.address, size, device).view(bound.form.dtype)
    return host_bytes_at(bound.address, size).view(bound.form.dtype)


@dataclass
class Fetched:
    """What a chunk's step works on. All of it is on the device, or on its way there."""

    chunk: Chunk
    weights: list[Tensor]
    states: list[dict[str, Any]]
    sums: dict[BoundParam, Tensor]
    copies: dict[str, DeviceCopy] = field(default_factory=dict)
    event: Any = None  # that ends its last copy


class Transfer:
    """For parameters in host memory, whose state is stepped where it is."""

    def __init__(self, entries: Callable[[], Entries]) -> None:
        self._entries = entries
        self._paged: dict[BoundParam, None] = {}  # whose weights are being written
        self.counts: Counter[str] = Counter()
        self.waited_seconds = 0.0

    def computing(self, overlaps: bool) -> contextlib.AbstractContextManager[Any]:
        """The calls below, but for those that wait, go inside this."""
        return contextlib.nullcontext()

    def fetch(self, chunk: Chunk, summed: list[Due], host_paths: set[Path]) -> Fetched:
        """Starts to bring the chunk's state, and the host's gradients of `summed`."""
        self._begin_writing_paged(chunk)
        found = ((x.bound, x.on_host) for x in summed if x.on_host)
        sums = {bound: _typed(host_bytes_at(*x.region[:2]), x.dtype) for bound, x in found}
        states = [dict(self._entry(due.bound)) for due in chunk]
        return Fetched(chunk, [weights_of(due.bound) for due in chunk], states, sums)

    def receive(self, fetched: Fetched, dues: list[Due]) -> None:
        """Afterwards it can be used, and so can the gradients and weights of these."""

    def put_back(self, fetched: Fetched, host_paths: set[Path]) -> None:
        for due, state in zip(fetched.chunk, fetched.states, strict=True):
            self._set_entry(due.bound, state)

    def end(self) -> None:
        """Follows the last chunk of a run, or an exception."""

    def wait_for(self, bound: BoundParam) -> None:
        """For weights that are not paged. If they are in the present run, that must have ended."""

    def wait(self) -> None:
        for bound in self._paged:
            if bound.paged:
                bound.paged.note_stepped_on_host()
        self._paged.clear()

    def pinned_bytes(self) -> int:
        return 0

    def _begin_writing_paged(self, chunk: Chunk) -> None:
        for due in chunk:
            if weight := due.bound.paged:
                self._paged[due.bound] = None
                weight.note_stepped_on_host()

    def _entry(self, bound: BoundParam) -> dict[str, Any]:
        return self._entries().get(bound.param) or {}

    def _set_entry(self, bound: BoundParam, state: dict[str, Any]) -> None:
        if state or bound.param in self._entries():
            entry = self._entries().setdefault(bound.param, {})
            entry.update(state)
            for key in entry.keys() - state.keys():
                del entry[key]


def _typed(memory: Tensor, dtype: torch.dtype) -> Tensor:
    return memory.view(dtype) if memory.numel() else memory.to(dtype)


def _paged_region(bound: BoundParam) -> Region:
    assert bound.paged
    return Region(bound.address, bound.paged.host.nbytes, bound.paged)


class Streamed(Transfer):
    """For a GPU. One chunk's state goes up and another's comes down while a third is stepped.

    Every buffer belongs to the compute stream, which waits for a buffer's copies before it is
    freed. So the GPU holds three chunks however far the host runs ahead, and the host never waits.
    """

    def __init__(self, entries: Callable[[], Entries], device: torch.device) -> None:
        super().__init__(entries)
        self._device = device
        self._up, self._down, self._side = (cuda.side_stream(device) for _ in range(3))
        self._compute: Any = None  # until the next wait()
        self._blocks: dict[BoundParam, Block] = {}
        self._replaced: list[Block] = []  # which a copy may still be reading
        self._arriving: deque[Fetched] = deque()
        self._leaving: deque[Fetched] = deque()
        self._stepped: dict[BoundParam, Any] = {}  # the event after which each has its new weights
        self._ended: Any = None
        self._stalls: list[tuple[Any, Any]] = []
        self._blocked_seconds = 0.0

    def computing(self, overlaps: bool) -> contextlib.AbstractContextManager[Any]:
        """The caller's own stream can reuse the memory that backward has freed."""
        if self._compute is None:
            self._compute = self._side if overlaps else cuda.stream_of(self._device.index)
        return torch.cuda.stream(self._compute)

    def _stall_for(self, event: Any) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self._compute)
        self._compute.wait_event(event)
        end.record(self._compute)
        self._stalls.append((start, end))

    def _sleeping_event(self, stream: Any) -> Any:
        """Spinning would take a core from the workers."""
        return stream.record_event(torch.cuda.Event(blocking=True))

    def fetch(self, chunk: Chunk, summed: list[Due], host_paths: set[Path]) -> Fetched:
        while len(self._leaving) > 1:
            self._stall_for(self._leaving[0].event)  # its memory is about to be reused
            self._leaving.popleft()
        params = [due.bound for due in chunk]
        self._adopt(params, host_paths)
        self._begin_writing_paged(chunk)
        on_host = {x.bound: x.on_host for x in summed if x.on_host}
        state = DeviceCopy([self._blocks[x].region for x in params], self._device)
        paged = DeviceCopy([_paged_region(x) for x in params if x.paged], self._device)
        sums = DeviceCopy([x.region for x in on_host.values()], self._device)
        fetched = Fetched(
            chunk,
            [
                paged.flat(_paged_region(x), x.form.dtype) if x.paged else weights_of(x)
                for x in params
            ],
            [self._on_device(x, state) for x in params],
            {bound: sums.flat(*x) for bound, x in on_host.items()},
            {"state": state, "paged": paged, "sums": sums},
        )
        self._arriving.append(fetched)
        self._up.wait_stream(self._compute)  # whose kernels may still be using that memory
        with torch.cuda.stream(self._up):
            for copy in fetched.copies.values():
                for there, here in copy.pairs():
                    there.copy_(here, non_blocking=True)
                    self.counts.update(bytes_to_device=here.nbytes, copies=1)
        fetched.event = self._up.record_event()
        return fetched

    def _adopt(self, params: list[BoundParam], host_paths: set[Path]) -> None:
        """Moves each entry that was loaded, or that the user has changed, to pinned memory."""
        foreign = {}
        for bound in params:
            found = tensors_in(self._entry(bound))
            tensors = {path: x for path, x in found.items() if path not in host_paths}
            block = self._blocks.get(bound)
            if block is None or not block.is_at(block.region.address, tensors):
                foreign[bound] = tensors
        self._renew_blocks({bound: layout_of(tensors) for bound, tensors in foreign.items()})
        for bound, tensors in foreign.items():
            views = {path: self._blocks[bound].view(path).copy_(x) for path, x in tensors.items()}
            self._set_entry(bound, map_tensors(self._entry(bound), views.get))

    def _renew_blocks(self, layouts: dict[BoundParam, Any]) -> None:
        new = allocate_blocks(self._device.index, list(layouts.values()))
        self._blocks.update(zip(layouts, new, strict=True))

    def _on_device(self, bound: BoundParam, copy: DeviceCopy) -> dict[str, Any]:
        region, layout = self._blocks[bound]

        def view(path: Path, tensor: Tensor) -> Tensor:
            return copy.view(region, layout[path]) if path in layout else tensor

        state: dict[str, Any] = map_tensors(self._entry(bound), view)
        return state

    def receive(self, fetched: Fetched, dues: list[Due]) -> None:
        for stream in {due.stream for due in dues} - {self._compute}:
            self._compute.wait_stream(stream)  # which makes gradients, and reads the weights
        for due in dues:
            if due.gradient is not None and due.stream != self._compute:
                cuda.keep_for(self._compute, due.gradient)
        self._stall_for(fetched.event)  # the state is still on its way

    def put_back(self, fetched: Fetched, host_paths: set[Path]) -> None:
        params = [due.bound for due in fetched.chunk]
        found = list(map(tensors_in, fetched.states))
        host_paths.update(path for some in found for path, x in some.items() if not x.is_cuda)
        tensors = {
            bound: {path: x for path, x in some.items() if x.is_cuda}
            for bound, some in zip(params, found, strict=True)
        }
        host_paths.difference_update(path for some in tensors.values() for path in some)
        state, renewed = self._gathered(fetched.copies["state"], tensors)
        self._down.wait_stream(self._compute)  # which is still stepping them
        self._stepped.update(dict.fromkeys(params, self._sleeping_event(self._compute)))
        fetched.copies = {"state": state, "paged": fetched.copies["paged"]}
        with torch.cuda.stream(self._down):
            for copy in fetched.copies.values():
                for there, here in copy.pairs():
                    here.copy_(there, non_blocking=True)
                    self.counts.update(bytes_to_host=here.nbytes, copies=1)
        for bound, new in zip(params, fetched.states, strict=True):
            self._show(bound, new, bound in renewed)
        self._leaving.append(Fetched([], [], [], {}, fetched.copies, self._down.record_event()))
        self._arriving.popleft()

    def _gathered(
        self, old: DeviceCopy, tensors: dict[BoundParam, dict[Path, Tensor]]
    ) -> tuple[DeviceCopy, set[BoundParam]]:
        """The buffer to copy down, and those whose state has new shapes. A class that has only
        worked in place has left all in the old one."""
        blocks = self._blocks
        if all(
            blocks[x].is_at(old.address_of(blocks[x].region), own) for x, own in tensors.items()
        ):
            return old, set()
        layouts = {bound: layout_of(own) for bound, own in tensors.items()}
        changed = {x: layout for x, layout in layouts.items() if layout != blocks[x].layout}
        self._replaced += [blocks[bound] for bound in changed]
        self._renew_blocks(changed)
        new = DeviceCopy([blocks[bound].region for bound in tensors], self._device)
        targets = [
            new.view(blocks[x].region, leaf) for x in tensors for leaf in layouts[x].values()
        ]
        if targets:
            copy_each(targets, [x for own in tensors.values() for x in own.values()])
        return new, set(changed)

    def _show(self, bound: BoundParam, state: dict[str, Any], is_renewed: bool) -> None:
        block, old = self._blocks[bound], tensors_in(self._entry(bound))

        def on_host(path: Path, tensor: Tensor) -> Tensor:
            if not tensor.is_cuda:
                return tensor
            return block.view(path) if is_renewed else old[path]

        self._set_entry(bound, map_tensors(state, on_host))

    def end(self) -> None:
        # Before their memory is freed. An exception may have kept some copies out of _leaving.
        self._stall_for(self._down.record_event())
        self._compute.wait_stream(self._up)  # the same, if an exception has left some unstepped
        self._ended = self._sleeping_event(self._compute)
        self._leaving.clear()
        self._arriving.clear()

    def _block_on(self, event: Any) -> None:
        start = time.perf_counter()
        event.synchronize()
        self._blocked_seconds += time.perf_counter() - start

    def wait_for(self, bound: BoundParam) -> None:
        if bound in self._stepped:
            self._block_on(self._stepped[bound])
            del self._stepped[bound]

    def wait(self) -> None:
        if self._ended is not None:
            self._block_on(self._ended)
            stalled = sum(start.elapsed_time(end) for start, end in self._stalls) / 1e3
            is_aside = self._compute is self._side  # and so held up only those who waited for it
            self.waited_seconds += min(stalled, self._blocked_seconds) if is_aside else stalled
            self._compute = self._ended = None
            self._stalls, self._replaced, self._stepped, self._blocked_seconds = [], [], {}, 0.0
        super().wait()

    def pinned_bytes(self) -> int:
        regions = (block.region for block in self._blocks.values())
        return sum(x.size for x in regions if getattr(x.owner, "is_pinned", False))
