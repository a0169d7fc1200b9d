"""What only PyTorch knows about a checkpoint. The engine keeps it, as text, in the manifest."""

import ctypes
import json
import os
from typing import Any

import torch
from torch import Tensor

from offstep._native import abi
from offstep._params.index import ParamPosition
from offstep._state.hyperparameters import plain

_NOT_SETTINGS = ("params", "param_names")


def _encoded(value: Any, subject: str) -> Any:
    """As JSON, with every container tagged, so that it comes back as the same type."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and value.numel() in (1, 2):  # a number, or betas
        return {"tensor": [value.tolist(), str(value.dtype).removeprefix("torch.")]}
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [_encoded(item, subject) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_encoded(x, subject) for x in pair] for pair in value.items()]}
    raise TypeError(
        f"offstep: {subject} holds a {type(value).__name__}, and a checkpoint pickles nothing. "
        "Use numbers, strings, lists and dicts, or remove it before saving"
    )


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, items),) = value.items()
    if kind == "tensor":
        return torch.tensor(items[0], dtype=vars(torch)[items[1]], device="cpu")
    if kind == "dict":
        return {_decoded(key): _decoded(item) for key, item in items}
    return {"tuple": tuple, "list": list}[kind](map(_decoded, items))


def _names(groups: list[dict[str, Any]]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


def notes_on(groups: list[dict[str, Any]]) -> dict[str, Any]:
    settings = [
        {
            str(key): _encoded(plain(value), f"{key!r} in parameter group {index}")
            for key, value in group.items()
            if key not in _NOT_SETTINGS
        }
        for index, group in enumerate(groups)
    ]
    sizes = [len(group["params"]) for group in groups]
    return {"param_groups": settings, "group_sizes": sizes, "names": _names(groups)}


class SavedNotes:
    """The notes in a checkpoint's folder. Those that a C program saved say nothing."""

    def __init__(self, folder: bytes) -> None:
        text = ctypes.c_char_p()
        abi.check(abi.library.offstep_read_notes(folder, text))
        self._cannot = f"offstep: cannot load {os.fsdecode(folder)}"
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
                {key: _decoded(value) for key, value in group.items() if key not in _NOT_SETTINGS}
                for group in notes["param_groups"]
            ]
            self.names = list(map(str, notes["names"]))
            self.group_sizes, self.bound = notes["group_sizes"], set(notes["bound"])
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ValueError(f"{self._cannot}: its notes are not valid ({error})") from None

    def wants(self, position: ParamPosition) -> bool:
        return position.param.requires_grad if self.bound is None else position.number in self.bound

    def require_fit(self, groups: list[dict[str, Any]]) -> None:
        sizes, names = [len(group["params"]) for group in groups], _names(groups)
        if self.group_sizes not in (None, sizes):
            raise ValueError(
                f"{self._cannot}: its parameter groups have sizes {self.group_sizes}, but this "
                f"optimizer's have {sizes}"
            )
        if names != self.names and sorted(names) == sorted(self.names):  # wrappers rename them all
            saved, live = next(x for x in zip(self.names, names, strict=True) if x[0] != x[1])
            raise ValueError(
                f"{self._cannot}: it has the same parameters in another order, with {saved!r} "
                f"where this optimizer has {live!r}"
            )
