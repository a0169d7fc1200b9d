"""Lets forward start while the step is still running.

A module's hook waits for its own parameters. Any other use of a weight that is still on its way,
such as a parent reading a child's, is caught by a guard. What no guard would catch, step() waits
for: weights that have other views, and state that someone holds.
"""

import atexit
import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from offstep._params.bound import BoundParam
from offstep._torch import cuda
from offstep._torch.fsdp import UnshardGuards
from offstep._torch.holders import is_viewed_elsewhere
from offstep._torch.modules import own_parameters, runs_as_one
from offstep._torch.tensors import never_compiled, without_subclass_hooks
from offstep._weights.delivery import WeightDelivery
from offstep._weights.guards import Guards, Use, announce_use, can_guard
from offstep._weights.paged import in_order_of_use
from offstep._weights.updates import Updates

_STEPS_BEFORE_WARNING = 20  # what is held only for a few steps costs little
_captured = WeakIdKeyDictionary()  # parameters that a CUDA graph reads, with no hook to wait


def _await_each(params: Iterable[Tensor | None], use: Use = Use.POSSIBLE) -> None:
    is_capturing = cuda.is_capturing()
    for param in params:
        announce_use(param, use)
        if is_capturing and param is not None:
            _captured[param] = True


def _await_for_state_dict(module: nn.Module, *_: Any) -> None:
    _await_each(module.parameters(), Use.ALIAS)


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

    def __init__(
        self, updates: Updates, bound: dict[int, BoundParam], is_state_held: Callable[[], bool]
    ) -> None:
        super().__init__(updates)
        self._bound, self._is_state_held, self.turn = bound, is_state_held, updates.turn
        self._handles: list[RemovableHandle] = []
        self._seen: set[nn.Module] = set()
        self._guards = Guards(self._use, updates.turn)
        self._used: list[BoundParam] = []  # in the order that forward asked for them
        self._order: list[BoundParam] = []
        self._fsdp = UnshardGuards(announce_use)
        self._has_warned_of_capture = False
        self._held = ""  # what this step has waited for, because someone else holds it
        self._steps_held = 0
        _overlapped.add(self)
        cuda.before_each_replay(_end_all_steps)

    def watch(self, model: nn.Module) -> None:
        self.models += [model] * (model not in self.models)
        self._handles += _hook(model, self._seen)
        self._fsdp.watch(model)

    def before_step(self) -> None:
        """Has the weights sent back in the order that the last forward used them."""
        used, self._used = self._used + in_order_of_use(list(self._bound.values())), []
        if used and used != self._order:
            self._updates.set_order([x for x in used if self._bound.get(id(x.param)) is x])
            self._order = used
        held, self._held = self._held, ""
        self._steps_held = self._steps_held + 1 if held else 0
        if self._steps_held == _STEPS_BEFORE_WARNING:
            warnings.warn(
                f"offstep: for {self._steps_held} steps, step() has waited in spite of "
                f"overlap_forward, because other code holds {held}. To get the overlap back, "
                "delete what holds it, such as a state dict that has been saved, or keep a copy",
                RuntimeWarning,
                stacklevel=2,
            )

    def hand_over(self, params: list[BoundParam]) -> None:
        is_captured = bool(_captured) and any(bound.param in _captured for bound in params)
        if is_captured or self._is_state_held():
            self.wait()
            self._held = "" if is_captured else "the optimizer's state"
            return self._warn_of_capture() if is_captured else None
        self._fsdp.refresh()
        with without_subclass_hooks():
            for bound in params:
                if bound not in self._guards and not self._guard(bound):
                    self._updates.wait_for(bound)
                    self._used.append(bound)  # or the next step() would wait for all the others

    def _guard(self, bound: BoundParam) -> bool:
        if bound.paged:
            return not bound.paged.is_lent()
        # On a GPU, unpacking is a kernel, which only step() can put before every reader.
        if (bound.pack and bound.local.is_cuda) or not can_guard(bound):
            return False
        if is_viewed_elsewhere(bound.local, self._fsdp.tensors_on(bound.param)):
            self._held = f"a view of {bound.name}"
            return False
        self._guards.put(bound)
        self._updates.lock(
            bound,
            f"offstep: compiled code has asked for the memory of {bound.name} while its new "
            "weights were on their way. Pass that code param.detach(), which waits for them",
        )
        return True

    def _warn_of_capture(self) -> None:
        if not self._has_warned_of_capture:
            self._has_warned_of_capture = True
            warnings.warn(
                "offstep: a CUDA graph has captured this model, and a replay cannot wait for "
                "weights, so step() now waits for them all. torch.cuda.make_graphed_callables, "
                "called before overlap_forward, keeps the overlap",
                RuntimeWarning,
                stacklevel=2,
            )

    def _use(self, bound: BoundParam, use: Use) -> bool:
        self._updates.wait_for(bound)
        if Use.ALIAS in use:  # through which the weights may be edited, on any stream
            self._updates.wait_for_checksums()
        if cuda.is_capturing():
            _captured[bound.param] = True
        self._used.append(bound)
        return True

    def wait(self) -> None:
        with self.turn:
            super().wait()
            self._guards.lift_all()

    def close(self) -> None:
        _overlapped.discard(self)
        self._guards.lift_all()
        self._fsdp.close()
        for handle in self._handles:
            handle.remove()
        self._seen, self._used, self._order, self.models = set(), [], [], []


_overlapped: weakref.WeakSet[Overlapped] = weakref.WeakSet()


def _end_all_steps() -> None:
    """For readers that cannot wait: a forked child, a graph's replay, and exit handlers."""
    for delivery in list(_overlapped):
        with contextlib.suppress(RuntimeError):  # the optimizer's next call raises it again
            delivery.wait()


_forking = threading.local()


def _before_fork() -> None:
    """No other thread may start a step either, until the child has its copy of the weights."""
    _forking.turns = contextlib.ExitStack()
    for delivery in list(_overlapped):
        _forking.turns.enter_context(delivery.turn)
    _end_all_steps()


def _after_fork() -> None:
    _forking.turns.close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
atexit.register(_end_all_steps)
