"""Sees each optimizer of any class as it is made."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from _offstep_launch import ledger
from offstep._classes.wrapped import is_making_optimizer, making_optimizer
from offstep._optim.base import HostOptimizer


def note_other_optimizers() -> None:
    """The warning that nothing was taken over names them."""
    original = torch.optim.Optimizer.__init__

    @functools.wraps(original)
    def noting(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        if not (isinstance(self, HostOptimizer) or is_making_optimizer()):
            kind = type(self)
            ledger.note(ledger.OTHER_OPTIMIZER, f"{kind.__module__}.{kind.__name__}")

    torch.optim.Optimizer.__init__ = noting  # type: ignore[method-assign]


@functools.cache
def after_each_constructor(action: Callable[[Any], None]) -> None:
    """Leaves out offstep's own, those that another makes as it is made, and a framework's wrappers,
    which have no groups of their own."""

    @functools.cache
    def wrap(kind: Any) -> None:
        original = kind.__init__

        @functools.wraps(original)
        def constructing(self: Any, *arguments: Any, **options: Any) -> None:
            is_outermost = type(self) is kind and not is_making_optimizer()
            with making_optimizer():
                original(self, *arguments, **options)
            if is_outermost and "param_groups" in vars(self):
                action(self)

        kind.__init__ = constructing

    def new(kind: Any, *_: Any, **__: Any) -> Any:
        if not issubclass(kind, HostOptimizer):
            wrap(kind)
        return object.__new__(kind)

    torch.optim.Optimizer.__new__ = staticmethod(new)  # type: ignore[assignment]
