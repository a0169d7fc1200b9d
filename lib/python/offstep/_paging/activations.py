"""Keeps the tensors that forward saves for backward in pinned host memory.

A storage leaves only once nothing but saved tensors holds it. Its memory could not be freed any
sooner, and after that nothing can write it.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offstep._paging.saved import EditCheck, Kept
from offstep._paging.store import SMALL_ELEMENTS
from offstep._torch import cuda
from offstep._torch.autograd import saving_with
from offstep._torch.holders import base_of, is_viewed_elsewhere
from offstep._torch.tensors import is_lazy, unobserved

_IN_FLIGHT = 2  # so many may be on their way out, and so many come back ahead of their use


class _Parked:
    """The bytes of one storage, which one saved tensor views, or several."""

    def __init__(self, tensor: Tensor, stream: Any, earlier: weakref.ref[_Parked] | None) -> None:
        flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        self.on_device: Tensor | None = flat.set_(tensor.untyped_storage())
        self.host: Tensor | None = None
        self.stream, self.earlier = stream, earlier  # that made it; and what was saved before it
        self.left: Any = None  # the events that end its copies
        self.arrived: Any = None


class ActivationStore:
    """Fetches ahead of backward, which asks in roughly the opposite order to forward's."""

    def __init__(self, device: torch.device, number: int) -> None:
        self._device, self._number = device, number
        self._stream = cuda.side_stream(device)  # one, so that no copy overtakes an earlier one
        self._in_use: weakref.WeakValueDictionary[int, _Parked] = weakref.WeakValueDictionary()
        self._on_host: weakref.WeakSet[_Parked] = weakref.WeakSet()
        self._latest: weakref.ref[_Parked] | None = None
        self._leaving: deque[_Parked] = deque()
        self._back: deque[weakref.ref[_Parked]] = deque()

    def during(self, forward: Callable[[], Any]) -> Any:
        result = saving_with(self._pack, forward)
        self._send_unused()
        return result

    def host_bytes(self) -> int:
        return sum(parked.host.nbytes for parked in list(self._on_host) if parked.host is not None)

    def _is_worth_parking(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        if not is_plain or tensor.is_nested or tensor.device != self._device:
            return False
        if is_lazy(tensor) or tensor.is_conj() or isinstance(base_of(tensor), torch.nn.Parameter):
            return False
        count, rest = divmod(tensor.untyped_storage().nbytes(), tensor.itemsize)
        return count >= SMALL_ELEMENTS and not rest and tensor.untyped_storage().resizable()

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        self._send_unused()
        if not self._is_worth_parking(tensor):
            return Kept(tensor)
        address = tensor.untyped_storage().data_ptr()
        if (parked := self._in_use.get(address)) is None:
            stream = cuda.stream_of(self._number)
            parked = unobserved(lambda: _Parked(tensor, stream, self._latest))
            self._in_use[address], self._latest = parked, weakref.ref(parked)
        check, dtype = EditCheck(tensor), tensor.dtype
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset())

        def unpack() -> Tensor:
            check.require_unedited()
            return unobserved(lambda: self._bring_back(parked).view(dtype).as_strided(*layout))

        return unpack

    def _send_unused(self) -> None:
        for address, parked in list(self._in_use.items()):
            if parked.on_device is not None and not is_viewed_elsewhere(parked.on_device):
                del self._in_use[address]
                unobserved(functools.partial(self._send, parked, parked.on_device))

    def _send(self, parked: _Parked, values: Tensor) -> None:
        parked.host = torch.empty_like(values, device="cpu", pin_memory=values.is_cuda)
        parked.left = cuda.copy_aside(parked.host, values, self._stream, parked.stream)
        self._on_host.add(parked)
        self._leaving.append(parked)
        self.let_go(_IN_FLIGHT)

    def let_go(self, kept_count: int = 0) -> None:
        while len(self._leaving) > kept_count:
            parked = self._leaving[0]
            cuda.follow(parked.stream, parked.left)  # since it may reuse the memory at once
            parked.on_device = None
            self._leaving.popleft()

    def _bring_back(self, parked: _Parked) -> Tensor:
        while self._leaving:  # backward needs these first, so they stay
            self._back.append(weakref.ref(self._leaving[0]))
            self._leaving.popleft()
        values, coming = self._fetch(parked), [parked]
        while len(coming) <= _IN_FLIGHT and (earlier := _before(coming[-1])):
            self._fetch(earlier)
            coming.append(earlier)
        cuda.follow(cuda.stream_of(self._number), parked.arrived)
        # A graph that is retained keeps its saved tensors, which must not all stay here.
        while len(self._back) > 2 * _IN_FLIGHT + 1:
            if (old := self._back.popleft()()) is not None and old not in coming:
                old.on_device = None
        return values

    def _fetch(self, parked: _Parked) -> Tensor:
        if parked.on_device is None:
            assert parked.host is not None
            values = torch.empty_like(parked.host, device=self._device)
            current = cuda.stream_of(self._number)
            parked.arrived = cuda.copy_aside(values, parked.host, self._stream, current)
            cuda.keep_for(self._stream, values)  # backward may drop it unused
            parked.on_device = values
            self._back.append(weakref.ref(parked))
        return parked.on_device


def _before(parked: _Parked) -> _Parked | None:
    return parked.earlier() if parked.earlier else None
