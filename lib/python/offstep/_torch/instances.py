"""Finds live objects that PyTorch keeps no list of."""

import gc
from collections.abc import Collection
from typing import Any


def with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(with_subclasses, type.__subclasses__(kind)))


def instances_of(kinds: Collection[type]) -> list[Any]:
    """An instance refers to its class. gc.get_objects() would also hold any tuple that another
    thread is still filling, and that thread would then get a SystemError."""
    return [x for x in gc.get_referrers(*kinds) if type(x) in kinds]
