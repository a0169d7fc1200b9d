"""Follows which parameters are in param_groups, and where."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

from offstep import _cuda
from offstep._dtensor import local_of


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

    def warn_if_gradients_cannot_fit(self) -> bool:
        weights: Counter[int] = Counter()
        gradients: Counter[int] = Counter()
        for place in self.places.values():
            size = local_of(place.param).numel() * place.param.element_size()
            weights[_cuda.device_number(place.param)] += size
            gradients[_cuda.device_number(place.param)] += size * place.param.requires_grad
        for device, size in weights.items():
            room = _cuda.memory_bytes(device)
            if room is not None and size + gradients[device] > room:
                warnings.warn(
                    f"offstep: GPU {device} has {room / 1e9:.3g} GB, which cannot hold "
                    f"{size / 1e9:.3g} GB of weights and {gradients[device] / 1e9:.3g} GB of "
                    "gradients. Pass offload_gradients=True",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return True
        return False
