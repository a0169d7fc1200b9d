"""AdamW's hyperparameters, as the engine takes them and as they are saved."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offstep._native import abi
from offstep._options import DROP_IN_OPTIONS, flag, number
from offstep._params.index import CLASS, TORCH_ADAMW

_KEYS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "seed")
_PLAIN = frozenset({type(None), bool, int, float, str, Tensor})


def native_group(group: dict[str, Any]) -> abi.Group:
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"offstep: betas must be a pair of numbers, not {betas!r}")
    flag("amsgrad", group["amsgrad"])
    return abi.Group(
        lr=number("lr", group["lr"]),
        beta1=number("betas[0]", betas[0]),
        beta2=number("betas[1]", betas[1]),
        eps=number("eps", group["eps"]),
        weight_decay=number("weight_decay", group["weight_decay"]),
        seed=DROP_IN_OPTIONS["seed"]["check"]("seed", group.get("seed", 0)),
        maximize=flag("maximize", group["maximize"]),
        l2_decay=not group.get("decoupled_weight_decay", True),
    )


def plain(value: Any) -> Any:
    """Gives any kind of number, sequence or mapping as Python's own. The rest stays as it is."""
    if type(value) in _PLAIN or isinstance(value, Tensor | bytes):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if getattr(value, "shape", None) == () and type(value.item()) in _PLAIN:  # NumPy's scalars
        return value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if hasattr(value, "__len__") and hasattr(value, "__getitem__"):
        items = [plain(value[i]) for i in range(len(value))]
        return items if isinstance(value, list) else tuple(items)
    return float(value) if hasattr(value, "__float__") else value


def normalize(group: dict[str, Any], is_live: bool = True) -> None:
    """So that whatever trains can be saved, and read by torch.load(weights_only=True). A live group
    keeps its arrays, since their owner may go on editing them in place."""
    for key in _KEYS:
        value: Any = group.get(key)
        if type(value) in _PLAIN or (is_live and _is_array(value)):
            continue
        if not (type(value) in (tuple, list) and _PLAIN.issuperset(map(type, value))):
            group[key] = plain(value)


def class_name(kind: Any) -> str:
    """What saved state has in place of a class. One that has none is AdamW's."""
    kind = kind or TORCH_ADAMW
    return f"{kind.__module__}.{kind.__qualname__}" if isinstance(kind, type) else str(kind)


def make_savable(group: dict[str, Any]) -> None:
    """For a copy of a live group."""
    normalize(group, is_live=False)
    if isinstance(group.get(CLASS), type):
        group[CLASS] = class_name(group[CLASS])


def require_same_class(saved: Mapping[str, Any], live: dict[str, Any], index: int) -> None:
    names = {class_name(x.get(CLASS)) for x in (saved, live)}
    if len(names) > 1 and names != {class_name(TORCH_ADAMW), class_name(torch.optim.Adam)}:
        raise ValueError(
            f"offstep: parameter group {index} was saved by {class_name(saved.get(CLASS))}, but "
            f"here it belongs to {class_name(live.get(CLASS))}. Nothing has been loaded"
        )


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__setitem__")
