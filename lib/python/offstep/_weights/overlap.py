"""Lets forward start while the step is still running.

A module's hook waits for its own parameters. Any other use of a parameter that is still on its
way, such as a parent reading a child's weight, is caught by the parameter itself: until it
arrives, its class is one that intercepts torch functions.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from offstep._params.bound import BoundParam
from offstep._torch import cuda
from offstep._torch.fsdp import UnshardGuards
from offstep._torch.modules import own_parameters, runs_as_one
from offstep._torch.tensors import leaves_of, never_compiled, without_subclass_hooks
from offstep._weights.delivery import WeightDelivery
from offstep._weights.updates import Updates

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
    """The class of a parameter whose new weights are in flight. Any use of it waits for them."""

    def __new__(cls, *arguments: Any) -> Any:
        return nn.Parameter(*arguments)  # a copy is not pending

    @classmethod
    @never_compiled
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        if name not in _METADATA:
            for value in leaves_of((args, kwargs)):
                _await(value, name in ("data", "detach"))
            if not any(isinstance(value, cls) for value in leaves_of((args, kwargs))):
                return func(*args, **kwargs)
        with without_subclass_hooks():
            return func(*args, **kwargs)


def _await_each(params: Iterable[Tensor | None], makes_alias: bool = False) -> None:
    for param in params:
        _await(param, makes_alias)


def _await_for_state_dict(module: nn.Module, *_: Any) -> None:
    _await_each(module.parameters(), makes_alias=True)


@never_compiled
def _await_own(module: nn.Module, *_: Any) -> None:
    _await_each(own_parameters(module))


@never_compiled
def _await_all(module: nn.Module, *_: Any) -> None:
    _await_each(module.parameters())


def _hook(module: nn.Module, seen: set[nn.Module]) -> Iterator[RemovableHandle]:
    if module in seen:
        return
    seen.add(module)
    is_one = runs_as_one(module)
    if is_one or own_parameters(module):
        hook = _await_all if is_one else _await_own
        yield module.register_forward_pre_hook(hook, prepend=True)
        yield module.register_state_dict_pre_hook(_await_for_state_dict)
    if not is_one:
        for child in module.children():
            yield from _hook(child, seen)


class Overlapped(WeightDelivery):
    """Lets step() return early, and makes each reader wait for the weights that it reads."""

    overlaps = True

    def __init__(self, updates: Updates, bound: dict[int, BoundParam]) -> None:
        super().__init__(updates)
        self._bound = bound
        self._handles: list[RemovableHandle] = []
        self._seen: set[nn.Module] = set()
        self._pending: set[BoundParam] = set()
        self._used: list[BoundParam] = []  # in the order that forward asked for them
        self._order: list[BoundParam] = []
        self._fsdp = UnshardGuards(_await)
        self._has_warned = False

    def watch(self, model: nn.Module) -> None:
        self._handles += _hook(model, self._seen)
        self._fsdp.watch(model)

    def before_step(self) -> None:
        """Has the weights sent back in the order that the last forward used them."""
        self._fsdp.refresh()
        used, self._used = self._used, []
        if used and used != self._order:
            self._updates.set_order([x for x in used if self._bound.get(id(x.param)) is x])
            self._order = used

    def hand_over(self, params: list[BoundParam]) -> None:
        if _captured and any(bound.param in _captured for bound in params):
            self.wait()
            return self._warn_of_capture()
        for bound in params:
            if bound in self._pending:
                continue
            # A parameter of any other class is its owner's business, and cannot be guarded.
            is_foreign = type(bound.param) is not nn.Parameter and not self._fsdp.covers(
                bound.param
            )
            # Unpacking is a kernel, which only the step's own stream puts before every reader.
            if is_foreign or bound.pack:
                self._updates.wait_for(bound)
                continue
            self._pending.add(bound)
            _waits[id(bound.param)] = functools.partial(self._use, bound)
            if not bound.shard:
                bound.param.__class__ = PendingParameter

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

    def _use(self, bound: BoundParam, makes_alias: bool) -> None:
        self._updates.wait_for(bound)
        if makes_alias:  # through which the weights may be edited, on any stream
            self._updates.wait_for_checksums()
        self._used.append(bound)
        self._unguard([bound])

    def _unguard(self, params: Iterable[BoundParam]) -> None:
        for bound in list(params):
            if not bound.shard:
                bound.param.__class__ = nn.Parameter
            _waits.pop(id(bound.param), None)
            self._pending.discard(bound)

    def wait(self) -> None:
        super().wait()
        self._unguard(self._pending)

    def close(self) -> None:
        self._unguard(self._pending)
        self._fsdp.close()
        for handle in self._handles:
            handle.remove()
        self._seen, self._used, self._order = set(), [], []
