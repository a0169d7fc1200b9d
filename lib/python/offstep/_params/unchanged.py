"""Checks all the parameters at once, for the usual step in which nothing about them has changed.

These run no Python for any one tensor. When one fails, BoundParam's own methods find out why.
"""

from collections.abc import Collection, Iterable
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

from torch import Tensor

from offstep._params.bound import BoundParam
from offstep._params.checks import is_plain
from offstep._params.index import ParamIndex
from offstep._torch.tensors import form_check

_grad = attrgetter("param.grad")


class _Forms:
    """The types, devices, shapes and strides of some tensors that were last found to be right."""

    def __init__(self) -> None:
        self.params: list[BoundParam] = []
        self._check: Any = None

    def still_hold(self, params: list[BoundParam], tensors: list[Tensor]) -> bool:
        return self._check is not None and params == self.params and self._check(*tensors)

    def remember(self, params: list[BoundParam], tensors: list[Tensor]) -> None:
        """The check cannot see inside a wrapper, such as a DTensor or a paged weight."""
        self._check = None
        self.params = params
        if tensors and all(map(is_plain, tensors)):
            self._check = form_check(tensors)


class UnchangedParams:
    """Tells that every parameter still has the place, form and address that the engine was told."""

    def __init__(self) -> None:
        self._forms = _Forms()
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._generation: int | None = None

    def hold(self, bound: Iterable[BoundParam], index: ParamIndex) -> bool:
        params = list(bound)
        return (
            index.generation == self._generation
            and self._forms.still_hold(params, self._tensors)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def remember(self, bound: Iterable[BoundParam], index: ParamIndex) -> None:
        """Each must have been checked by itself."""
        self.forget()  # until the rest is noted, in case of a Ctrl-C
        params = list(bound)
        self._tensors = [x.param for x in params]
        self._addresses = [x.address for x in params]
        self._forms.remember(params, self._tensors)
        self._generation = index.generation

    def forget(self) -> None:
        """Must come before any change to a BoundParam's address."""
        self._generation = None


class ReadableGradients:
    """Gives each gradient as BoundParam.readable_grad() does."""

    def __init__(self) -> None:
        self._forms = _Forms()

    def of(self, params: Collection[BoundParam]) -> tuple[list[BoundParam], list[Tensor]]:
        """Those that have a gradient, and their gradients."""
        found = list(map(_grad, params))
        everyone = list(params)
        if self._forms.still_hold(everyone, found):  # a missing gradient fails this check
            return everyone, found
        has_one = list(map(is_not, found, repeat(None)))
        owners, gradients = list(compress(params, has_one)), list(compress(found, has_one))
        if self._forms.still_hold(owners, gradients):
            return owners, gradients
        readable = [x for x in map(BoundParam.readable_grad, owners) if x is not None]
        if all(map(is_, readable, gradients)):
            self._forms.remember(owners, gradients)
        return owners, readable
