"""Keeps the tensors that forward saves for backward in pinned host memory."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offstep._paging.saved import EditCheck, Kept
from offstep._paging.store import SMALL_ELEMENTS
from offstep._torch import cuda
from offstep._torch.autograd import edit_count
from offstep._torch.holders import base_of
from offstep._torch.tensors import is_lazy, unobserved

_IN_FLIGHT = 2  # so many may be on their way out, and so many come back ahead of their use


def _span(tensor: Tensor) -> int:
    """The elements from its first to its last. Copying them all keeps its strides."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


class _Parked:
    """A run of one storage's elements, which one saved tensor views, or several."""

    def __init__(self, values: Tensor, source: Tensor) -> None:
        self.host = torch.empty_like(values, device="cpu", pin_memory=values.is_cuda)
        self.source = weakref.ref(source)  # while this lives, its address means the same values
        self.earlier: weakref.ref[_Parked] | None = None
        self.on_device: Tensor | None = values
        self.left: Any = None  # the events that end its copies
        self.arrived: Any = None


class ActivationStore:
    """Fetches ahead of backward, which asks in roughly the opposite order to forward's."""

    def __init__(self, device: torch.device, number: int) -> None:
        self._device, self._number = device, number
        self._stream = cuda.side_stream(device)  # one, so that no copy overtakes an earlier one
        self._parked: weakref.WeakValueDictionary[Any, _Parked] = weakref.WeakValueDictionary()
        self._all: weakref.WeakSet[_Parked] = weakref.WeakSet()
        self._latest: weakref.ref[_Parked] | None = None
        self._leaving: deque[tuple[_Parked, Any]] = deque()
        self._back: deque[weakref.ref[_Parked]] = deque()

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack())

    def host_bytes(self) -> int:
        return sum(parked.host.nbytes for parked in list(self._all))

    def _is_worth_parking(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        if not is_plain or tensor.is_nested or tensor.device != self._device:
            return False
        if tensor.numel() < SMALL_ELEMENTS or is_lazy(tensor) or tensor.is_conj():
            return False
        stays_anyway = isinstance(base_of(tensor), torch.nn.Parameter)
        return not stays_anyway and SMALL_ELEMENTS <= _span(tensor) <= 4 * tensor.numel()

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if not self._is_worth_parking(tensor):
            return Kept(tensor)
        key = (tensor.data_ptr(), tensor.dtype, span := _span(tensor), edit_count(tensor))
        parked, source = self._parked.get(key), base_of(tensor)
        if parked is None or parked.source() is not source:
            values = unobserved(lambda: tensor.detach().as_strided((span,), (1,)))
            parked = self._parked[key] = unobserved(lambda: self._park(values, source))
        check, layout = EditCheck(tensor), (tensor.shape, tensor.stride())

        def unpack() -> Tensor:
            check.require_unedited()
            return unobserved(lambda: self._bring_back(parked).as_strided(*layout))

        return unpack

    def _park(self, values: Tensor, source: Tensor) -> _Parked:
        self._all.add(parked := _Parked(values, source))
        parked.earlier, self._latest = self._latest, weakref.ref(parked)
        parked.left = cuda.copy_aside(parked.host, values, self._stream)
        self._leaving.append((parked, cuda.stream_of(self._number)))
        self.let_go(_IN_FLIGHT)
        return parked

    def let_go(self, kept_count: int = 0) -> None:
        while len(self._leaving) > kept_count:
            parked, stream = self._leaving[0]
            cuda.follow(stream, parked.left)  # since that stream may reuse the memory at once
            parked.on_device = None
            self._leaving.popleft()

    def _bring_back(self, parked: _Parked) -> Tensor:
        while self._leaving:  # backward needs these first, so they stay
            self._back.append(weakref.ref(self._leaving[0][0]))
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
            values = torch.empty_like(parked.host, device=self._device)
            parked.arrived = cuda.copy_aside(values, parked.host, self._stream)
            cuda.keep_for(self._stream, values)  # backward may drop it unused
            parked.on_device = values
            self._back.append(weakref.ref(parked))
        return parked.on_device


def _before(parked: _Parked) -> _Parked | None:
    return parked.earlier() if parked.earlier else None
