"""What only PyTorch knows about a checkpoint. The engine keeps it, as text, in the manifest."""

import ctypes
import json
import os
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offstep._native import abi
from offstep._params.index import CLASS, ParamPosition, is_external
from offstep._state.hyperparameters import class_name, plain, require_same_class

_NOT_SETTINGS = ("params", "param_names")


def encoded(value: Any, subject: str, on_array: Callable[[Tensor], Any] | None = None) -> Any:
    """As JSON, with every container tagged, so that it comes back as the same type. `on_array`
    describes the tensors that are kept elsewhere."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and on_array and value.ndim > 0:
        return {"array": on_array(value)}
    if isinstance(value, Tensor) and value.numel() in (1, 2):  # a number, or betas
        return {"tensor": [value.tolist(), type_name(value.dtype)]}
    if isinstance(value, torch.dtype):
        return {"dtype": type_name(value)}
    if isinstance(value, deque):
        return {"deque": [value.maxlen, *(encoded(item, subject, on_array) for item in value)]}
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [encoded(item, subject, on_array) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[encoded(x, subject, on_array) for x in pair] for pair in value.items()]}
    if isinstance(number := plain(value), int | float) and number is not value:
        return number
    raise TypeError(
        f"offstep: {subject} holds a {type(value).__name__}, and a checkpoint pickles nothing. "
        "Use numbers, strings, lists and dicts, or remove it before saving"
    )


def decoded(value: Any, on_array: Any = None) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, items),) = value.items()
    if kind == "array":
        return on_array(items)
    if kind == "tensor":
        return torch.tensor(items[0], dtype=type_named(items[1]), device="cpu")
    if kind == "dtype":
        return type_named(items)
    if kind == "dict":
        return {decoded(key): decoded(item, on_array) for key, item in items}
    if kind == "deque":
        return deque((decoded(item, on_array) for item in items[1:]), items[0])
    return {"tuple": tuple, "list": list}[kind](decoded(item, on_array) for item in items)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch)[name], torch.dtype):
        raise TypeError(f"{name} is no type")
    return dtype


def encoded_settings(group: dict[str, Any], index: int) -> dict[str, Any]:
    """A function among another class's options is code, which a new optimizer has again."""
    return {
        str(key): class_name(value)
        if key == CLASS
        else encoded(plain(value), f"{key!r} in parameter group {index}")
        for key, value in group.items()
        if key == CLASS or not (key in _NOT_SETTINGS or (callable(value) and is_external(group)))
    }


def _names(groups: list[dict[str, Any]]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


def notes_on(groups: list[dict[str, Any]]) -> dict[str, Any]:
    settings = [encoded_settings(group, index) for index, group in enumerate(groups)]
    sizes = [len(group["params"]) for group in groups]
    return {"param_groups": settings, "group_sizes": sizes, "names": _names(groups)}


class SavedNotes:
    """The notes in a checkpoint's folder. Those that a C program saved say nothing."""

    def __init__(self, folder: bytes) -> None:
        text = ctypes.c_char_p()
        abi.check(abi.library.offstep_read_notes(folder, text))
        self.cannot = f"offstep: cannot load {os.fsdecode(folder)}"
        self.settings: list[dict[str, Any]] = []
        self.group_sizes: list[int] | None = None
        self.names: list[str] = []
        self.bound: set[int] | None = None
        self.all: dict[str, Any] = {}
        if not (text.value or b"").startswith(b'{"torch": {"param_groups"'):
            return
        try:
            self.all = notes = json.loads(text.value or b"")["torch"]
            self.settings = [
                {key: decoded(value) for key, value in group.items() if key not in _NOT_SETTINGS}
                for group in notes["param_groups"]
            ]
            self.names = list(map(str, notes["names"]))
            self.group_sizes, self.bound = notes["group_sizes"], set(notes["bound"])
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ValueError(f"{self.cannot}: its notes are not valid ({error})") from None

    def wants(self, position: ParamPosition) -> bool:
        return position.param.requires_grad if self.bound is None else position.number in self.bound

    def require_fit(self, groups: list[dict[str, Any]]) -> None:
        sizes, names = [len(group["params"]) for group in groups], _names(groups)
        if self.group_sizes not in (None, sizes):
            raise ValueError(
                f"{self.cannot}: its parameter groups have sizes {self.group_sizes}, but this "
                f"optimizer's have {sizes}"
            )
        for index, group in enumerate(groups):
            require_same_class(self.settings[index] if self.settings else {}, group, index)
        if names != self.names and sorted(names) == sorted(self.names):  # wrappers rename them all
            saved, live = next(x for x in zip(self.names, names, strict=True) if x[0] != x[1])
            raise ValueError(
                f"{self.cannot}: it has the same parameters in another order, with {saved!r} "
                f"where this optimizer has {live!r}"
            )
