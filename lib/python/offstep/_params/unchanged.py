"""Checks all the parameters at once, for the usual step in which nothing about them has changed.

These run no Python for any one tensor. When they fail, BoundParam's own methods find out why.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import compress, repeat
from operator import attrgetter, eq, is_, is_not

import torch
from torch import Tensor, nn

from offstep._params.bound import BoundParam
from offstep._params.index import ParamPosition
from offstep._torch.tensors import are_any_lazy

_PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
_FACTS = (attrgetter("dtype"), attrgetter("device"), attrgetter("shape"), Tensor.stride)


def _each(name: str, owners: Iterable[object]) -> Iterable[object]:
    return map(attrgetter(name), owners)


def _have_forms_of(tensors: list[Tensor], params: Iterable[BoundParam]) -> bool:
    if not _PLAIN_TYPES.issuperset(map(type, tensors)):
        return False
    if not all(map(is_, _each("layout", tensors), repeat(torch.strided))):
        return False
    forms = zip(*(map(fact, tensors) for fact in _FACTS), strict=True)
    return all(map(eq, forms, _each("form", params)))


def are_as_bound(bound: Mapping[int, BoundParam], positions: Mapping[int, ParamPosition]) -> bool:
    """Whether every parameter has the place, the form and the address that the engine was told."""
    params = list(map(attrgetter("param"), bound.values()))
    return (
        all(map(is_, map(positions.get, bound), _each("position", bound.values())))
        and not any(_each("paged", bound.values()))
        and _have_forms_of(params, bound.values())
        and all(map(eq, map(Tensor.data_ptr, params), _each("address", bound.values())))
    )


def readable_grads(params: Collection[BoundParam]) -> tuple[list[BoundParam], list[Tensor]]:
    """Those that have a gradient, and each gradient as BoundParam.readable_grad() gives it."""
    found = list(map(attrgetter("param.grad"), params))
    has_one = list(map(is_not, found, repeat(None)))
    owners, gradients = list(compress(params, has_one)), list(compress(found, has_one))
    is_plain = not any(_each("shard", owners)) and _have_forms_of(gradients, owners)
    if is_plain and not are_any_lazy(gradients):
        return owners, gradients
    return owners, [x for x in map(BoundParam.readable_grad, owners) if x is not None]
