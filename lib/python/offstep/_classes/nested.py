"""State of any shape: tensors and other values, in dicts, lists, tuples and deques."""

import copy
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Path = tuple[Any, ...]  # the keys and positions that lead to a value


def map_tensors(value: Any, function: Callable[[Path, Tensor], Any], path: Path = ()) -> Any:
    """Copies the containers. Any other object is kept as it is, with whatever it holds."""
    if isinstance(value, Tensor):
        return function(path, value)
    if isinstance(value, dict):
        made = copy.copy(value)
        made.update((key, map_tensors(x, function, (*path, key))) for key, x in value.items())
        return made
    if not isinstance(value, list | tuple | deque):
        return value
    items = [map_tensors(x, function, (*path, at)) for at, x in enumerate(value)]
    if isinstance(value, deque):
        return deque(items, value.maxlen)
    return getattr(value, "_make", type(value))(items)


def tensors_in(value: Any) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    map_tensors(value, found.__setitem__)
    return found


def cloned(value: Any) -> Any:
    return map_tensors(value, lambda _, tensor: tensor.detach().clone())


def are_alike(first: Any, second: Any, margin: float = 0) -> bool:
    """`margin` is a share of the largest magnitude. Objects of other kinds are not compared."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and _are_close(first, second.to(first.device), margin)
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=margin) or all(map(math.isnan, (first, second)))
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        same_keys = first.keys() == second.keys()
        return same_keys and all(are_alike(x, second[key], margin) for key, x in first.items())
    if isinstance(first, list | tuple | deque):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(are_alike(*pair, margin) for pair in pairs)
    return not isinstance(first, str) or first == second


def changes(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in new.items() if key not in old or not are_alike(x, old[key])}


def opened(value: Any, depth: int = 6) -> Any:
    """With each object as the dict of its attributes, so that are_alike() compares those too."""
    if depth == 0 or isinstance(value, Tensor) or callable(value):
        return value
    if isinstance(value, list | tuple | deque):
        return [opened(x, depth - 1) for x in value]
    inside = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return value if inside is None else {key: opened(x, depth - 1) for key, x in inside.items()}


def _are_close(first: Tensor, second: Tensor, margin: float) -> bool:
    first, second = (x.detach().to("cpu", torch.complex128) for x in (first, second))
    largest = float(first.abs().nan_to_num(0, 0, 0).max()) if first.numel() else 0
    return torch.allclose(first, second, rtol=0, atol=margin * largest, equal_nan=True)
