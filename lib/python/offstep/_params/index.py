"""Follows which parameters are in param_groups, and where."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor


class Place(NamedTuple):
    param: Tensor
    number: int  # among the parameters of all groups; a repeated one keeps its first
    group: int
    amsgrad: bool
    name: str


def name_of(group: dict[str, Any], group_index: int, position: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return f"parameter {names[position]!r}"
    shape = tuple(group["params"][position].shape)
    return f"parameter {position} of group {group_index} (shape {shape})"


class Roster:
    def __init__(self) -> None:
        self.places: dict[int, Place] = {}  # by id(param)
        self.count = 0
        self._seen: list[tuple[Any, list[int]]] = []

    def refresh(self, groups: list[dict[str, Any]]) -> None:
        seen = [(group["amsgrad"], list(map(id, group["params"]))) for group in groups]
        if seen == self._seen:
            return
        places: dict[int, Place] = {}
        number = 0
        for index, group in enumerate(groups):
            for position, param in enumerate(group["params"]):
                name = name_of(group, index, position)
                places.setdefault(id(param), Place(param, number, index, group["amsgrad"], name))
                number += 1
        self.places, self.count, self._seen = places, number, seen

    def params(self) -> Iterator[Tensor]:
        return (place.param for place in self.places.values())
