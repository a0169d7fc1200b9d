"""Lets forward start while the step is still running.

A module's hook waits for its own parameters. Any other use of a parameter that is still on its
way, such as a parent reading a child's weight, is caught by the parameter itself: until it
arrives, its class is one that intercepts torch functions.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from offstep._optim.binding import Binding
from offstep._params.bound import Slot
from offstep._torch import cuda
from offstep._torch.fsdp import UnshardGuards

# These never touch the values. zero_grad() must not wait, nor must model.dtype.
_METADATA = frozenset({
    "grad", "requires_grad", "requires_grad_", "is_leaf", "dtype", "device", "is_cuda", "is_meta",
    "layout", "shape", "ndim", "size", "dim", "stride", "numel", "element_size", "nbytes",
    "is_floating_point", "__hash__", "__len__",
})  # fmt: skip

_waits: dict[int, Callable[[bool], None]] = {}  # by id(param)
_captured = WeakIdKeyDictionary()  # parameters that a CUDA graph reads, with no hook to wait


def _await(value: Any, makes_alias: bool = False) -> None:
    if wait := _waits.get(id(value)):
        wait(makes_alias)
    if isinstance(value, nn.Parameter) and cuda.is_capturing():
        _captured[value] = True


class PendingParameter(nn.Parameter):
    def __new__(cls, *arguments: Any) -> Any:
        return nn.Parameter(*arguments)  # a copy is not pending

    @classmethod
    @_disable_dynamo
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        if name not in _METADATA:
            for value in tree_leaves((args, kwargs)):
                _await(value, name in ("data", "detach"))
            if not any(isinstance(value, cls) for value in tree_leaves((args, kwargs))):
                return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _await_each(params: Iterable[Tensor | None], makes_alias: bool = False) -> None:
    for param in params:
        _await(param, makes_alias)


def _await_for_state_dict(module: nn.Module, *_: Any) -> None:
    _await_each(module.parameters(), makes_alias=True)


@_disable_dynamo
def _await_own(module: nn.Module, *_: Any) -> None:
    _await_each(module._parameters.values())


@_disable_dynamo
def _await_all(module: nn.Module, *_: Any) -> None:
    _await_each(module.parameters())


def _is_opaque(module: nn.Module) -> bool:
    """Compiled or graphed code reads all its weights when it starts, and calls no hook inside."""
    is_graphed = getattr(vars(module).get("forward"), "__module__", None) == "torch.cuda.graphs"
    return is_graphed or hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def _hook(module: nn.Module, seen: set[nn.Module]) -> Iterator[RemovableHandle]:
    if module in seen:
        return
    seen.add(module)
    opaque = _is_opaque(module)
    if opaque or module._parameters:
        hook = _await_all if opaque else _await_own
        yield module.register_forward_pre_hook(hook, prepend=True)
        yield module.register_state_dict_pre_hook(_await_for_state_dict)
    if not opaque:
        for child in module.children():
            yield from _hook(child, seen)


class Overlap:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._seen: set[nn.Module] = set()
        self._pending: set[Slot] = set()
        self._used: list[Slot] = []  # in the order that forward asked for them
        self._order: list[Slot] = []
        self._fsdp = UnshardGuards(_await)
        self._has_warned = False

    def watch(self, model: nn.Module) -> None:
        self._handles += _hook(model, self._seen)
        self._fsdp.watch(model)

    def send_in_order_of_use(self, binding: Binding) -> None:
        self._fsdp.refresh()
        used, self._used = self._used, []
        if used and used != self._order:
            binding.set_order(slot for slot in used if binding.slots.get(id(slot.param)) is slot)
            self._order = used

    def guard(self, binding: Binding, slots: list[Slot]) -> None:
        if _captured and any(slot.param in _captured for slot in slots):
            binding.settle()
            self._warn_of_capture()
            return
        for slot in slots:
            if slot in self._pending:
                continue
            # Any other class is its owner's business.
            is_foreign = type(slot.param) is not nn.Parameter and not self._fsdp.covers(slot.param)
            # Unpacking is a kernel, which only the step's own stream puts before every reader.
            if is_foreign or slot.packed_weights is not None:
                binding.await_weights(slot)
                continue
            self._pending.add(slot)
            _waits[id(slot.param)] = functools.partial(self._use, binding, slot)
            if not slot.shard:
                slot.param.__class__ = PendingParameter

    def _warn_of_capture(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "offstep: a CUDA graph has captured this model, and a replay cannot wait for "
                "weights, so step() now waits for them all. torch.cuda.make_graphed_callables, "
                "called before overlap_forward, keeps the overlap",
                RuntimeWarning,
                stacklevel=2,
            )

    def _use(self, binding: Binding, slot: Slot, makes_alias: bool) -> None:
        binding.await_weights(slot)
        if makes_alias and not cuda.is_capturing():
            binding.finish_checksums()
        self._used.append(slot)
        self._unguard(slot)

    def _unguard(self, slot: Slot) -> None:
        param: Tensor = slot.param
        if not slot.shard:
            param.__class__ = nn.Parameter
        _waits.pop(id(param), None)
        self._pending.discard(slot)

    def unguard_all(self) -> None:
        for slot in list(self._pending):
            self._unguard(slot)

    def close(self) -> None:
        self.unguard_all()
        self._fsdp.close()
        for handle in self._handles:
            handle.remove()
