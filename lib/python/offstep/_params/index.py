"""Follows which parameters are in param_groups, and where."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

TORCH_ADAMW = torch.optim.AdamW  # which install() replaces
CLASS = "optimizer_class"  # a group's key


def is_external(group: dict[str, Any]) -> bool:
    """Whether a class of its own steps the group on its device, and not the engine."""
    kind = group.get(CLASS)
    return isinstance(kind, type) and kind not in (TORCH_ADAMW, torch.optim.Adam)


def _kind_of(group: dict[str, Any]) -> tuple[bool, bool]:
    return (False, True) if is_external(group) else (group["amsgrad"], False)


class ParamPosition(NamedTuple):
    """A parameter, and where it is in param_groups."""

    param: Tensor
    number: int  # among the parameters of all groups; a repeated one keeps its first
    group: int
    amsgrad: bool
    is_external: bool
    name: str


def params_in(groups: list[dict[str, Any]]) -> Iterator[Tensor]:
    return (param for group in groups for param in group["params"])


def name_of(group: dict[str, Any], group_index: int, position: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return f"parameter {names[position]!r}"
    shape = tuple(group["params"][position].shape)
    return f"parameter {position} of group {group_index} (shape {shape})"


def positions_in(groups: list[dict[str, Any]]) -> dict[int, ParamPosition]:
    """By id(param)."""
    positions: dict[int, ParamPosition] = {}
    numbers = itertools.count()
    for index, group in enumerate(groups):
        for at, param in enumerate(group["params"]):
            where = (next(numbers), index, *_kind_of(group), name_of(group, index, at))
            positions.setdefault(id(param), ParamPosition(param, *where))
    return positions


class ParamIndex:
    """Keeps the positions of an optimizer's parameters until its groups change."""

    def __init__(self) -> None:
        self.positions: dict[int, ParamPosition] = {}
        self.count = 0
        self.generation = 0  # changes whenever the positions do
        self._seen: list[tuple[Any, list[int]]] = []

    def refresh(self, groups: list[dict[str, Any]]) -> None:
        seen = [(_kind_of(group), list(map(id, group["params"]))) for group in groups]
        if seen != self._seen:
            self.generation += 1
            self.positions, self.count = positions_in(groups), sum(len(ids) for _, ids in seen)
            self._seen = seen

    def params(self) -> Iterator[Tensor]:
        return (position.param for position in self.positions.values())
