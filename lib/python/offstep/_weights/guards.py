"""Catches every use of a weight for a while, and calls back before that use goes on.

A guarded tensor has a class that intercepts torch functions, and the dispatcher sends that class
whatever goes round them. Views of the tensor that exist already are not guarded.
"""

from __future__ import annotations

import enum
import os
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from offstep._native.interrupts import uninterrupted
from offstep._params.bound import BoundParam
from offstep._torch.dtensor import local_of
from offstep._torch.interception import (
    can_intercept,
    intercept,
    is_called_by_parameter_constructor,
)
from offstep._torch.tensors import leaves_of, never_compiled, without_subclass_hooks

# These never touch the values. zero_grad() must not wait, nor must model.dtype.
_METADATA = frozenset({
    "grad", "requires_grad", "requires_grad_", "is_leaf", "dtype", "device", "is_cuda", "is_meta",
    "layout", "shape", "ndim", "size", "dim", "stride", "numel", "element_size", "nbytes",
    "is_floating_point", "is_cpu", "is_sparse", "is_complex", "is_contiguous", "get_device",
    "nelement", "ndimension", "grad_fn", "__hash__", "__len__",
})  # fmt: skip

_guards_of: dict[int, dict[Guards, BoundParam]] = {}  # by the id of the local tensor
_changing = threading.RLock()  # held while a tensor changes class, and never around another lock
os.register_at_fork(
    before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_changing.release
)


class Use(enum.Flag):
    """What is about to be done with a weight."""

    POSSIBLE = 0  # a module or a function has it, but may raise before reading it
    CERTAIN = enum.auto()  # an operator has it
    ALIAS = enum.auto()


def announce_use(value: Any, use: Use = Use.POSSIBLE) -> None:
    """Calls back the owners of all the guards on this value."""
    if guards := _guards_of.get(id(local_of(value))):
        for owner, bound in list(guards.items()):
            with owner.turn:
                if bound in owner and owner.on_use(bound, use):
                    owner.lift(bound)


class _Guarded(Tensor):
    """What the classes of guarded tensors have in common."""

    @classmethod
    @never_compiled
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        if name in _METADATA:
            with without_subclass_hooks():
                return func(*args, **kwargs or {})
        use = Use.ALIAS if name in ("data", "detach") else Use.POSSIBLE
        return _call_unguarded(func, args, kwargs or {}, use)

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        use = Use.CERTAIN | Use.ALIAS if func.is_view else Use.CERTAIN
        return _call_unguarded(func, args, kwargs or {}, use)

    # zero_grad() comes here for every tensor, and __torch_function__ is several times slower.
    @property
    def grad(self) -> Any:
        with without_subclass_hooks():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        with without_subclass_hooks():
            _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def as_subclass(self, cls: Any) -> Any:
        announce_use(self, Use.CERTAIN | Use.ALIAS)  # its alias must not come from Python
        return Tensor.as_subclass(self, cls)

    def detach(self) -> Any:
        alias = Tensor.detach(self)
        return nn.Parameter(alias) if is_called_by_parameter_constructor() else alias


_GRAD: Any = Tensor.grad


def _call_unguarded(func: Any, args: Any, kwargs: dict[str, Any], use: Use) -> Any:
    values = leaves_of((args, kwargs))
    for value in values:
        announce_use(value, use)
    if any(isinstance(value, _Guarded) for value in values):  # a guard stays, or this is a copy
        with without_subclass_hooks():
            return func(*args, **kwargs)
    return func(*args, **kwargs)


class PendingParameter(_Guarded, nn.Parameter):
    """The class of a parameter while it is guarded."""

    def __new__(cls, *arguments: Any) -> Any:
        return nn.Parameter(*arguments)  # a copy is not guarded


class PendingTensor(_Guarded):
    """The class of a plain tensor, such as a DTensor's shard, while it is guarded."""


_GUARDED: dict[type, type] = {nn.Parameter: PendingParameter, Tensor: PendingTensor}
_GUARDED |= {guarded: guarded for guarded in _GUARDED.values()}
_PLAIN: dict[type, type] = {PendingParameter: nn.Parameter, PendingTensor: Tensor}


def can_guard(bound: BoundParam) -> bool:
    """A tensor of any other class is its owner's business."""
    return type(bound.local) in _GUARDED and can_intercept()


class Guards:
    """One owner's guards. Each lasts until `on_use`, which is called with `turn` held, returns
    True. It must do that, or raise, for a use that is certain."""

    def __init__(self, on_use: Callable[[BoundParam, Use], bool], turn: threading.RLock) -> None:
        self.on_use, self.turn = on_use, turn
        self._tensors: dict[BoundParam, Tensor] = {}

    def __contains__(self, bound: BoundParam) -> bool:
        return bound in self._tensors

    def put(self, bound: BoundParam) -> None:
        def put() -> None:
            self._tensors[bound] = tensor
            _guards_of.setdefault(id(tensor), {})[self] = bound
            tensor.__class__ = _GUARDED[type(tensor)]
            intercept(tensor, True)

        tensor = bound.local
        with _changing, without_subclass_hooks():
            uninterrupted(put)

    def lift(self, bound: BoundParam) -> None:
        def lift() -> None:
            if not _guards_of.get(id(tensor), {}).keys() - {self}:
                intercept(tensor, False)
                tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
                _guards_of.pop(id(tensor), None)
            _guards_of.get(id(tensor), {}).pop(self, None)
            self._tensors.pop(bound, None)

        with _changing, without_subclass_hooks():
            if bound in self._tensors:
                tensor = self._tensors[bound]
                uninterrupted(lift)

    def lift_all(self) -> None:
        for bound in list(self._tensors):
            self.lift(bound)
