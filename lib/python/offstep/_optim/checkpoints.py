"""save() and load(). The engine does the work; what only torch knows goes in the notes."""

from __future__ import annotations

import ctypes
import json
import os
from typing import Any

import torch
from torch import Tensor

from offstep._native import abi
from offstep._optim.binding import Binding
from offstep._optim.session import Binder, outside_autograd
from offstep._params.index import Place

_NOT_SETTINGS = ("params", "param_names")


def _encoded(value: Any, subject: str) -> Any:
    """As JSON, with every container tagged, so that it comes back as the same type."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        return {"tensor": [value.tolist(), str(value.dtype).removeprefix("torch.")]}
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [_encoded(item, subject) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_encoded(x, subject) for x in pair] for pair in value.items()]}
    if getattr(value, "shape", None) == ():  # NumPy's scalars
        return _encoded(value.item(), subject)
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


def _folder(path: Any) -> bytes:
    try:
        folder = os.fsencode(path)
    except TypeError:
        raise TypeError(
            f"offstep: path must name a folder, not be a {type(path).__name__}"
        ) from None
    if not folder or b"\0" in folder:
        raise ValueError(f"offstep: {path!r} is not a path")
    return folder


def _names(groups: list[dict[str, Any]]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


def save(binder: Binder, path: Any, allows_pending_sums: bool = False) -> None:
    binder.refuse_in_join("save")
    folder, groups = _folder(path), binder.optimizer.param_groups
    settings = [
        {
            str(key): _encoded(value, f"{key!r} in parameter group {index}")
            for key, value in group.items()
            if key not in _NOT_SETTINGS
        }
        for index, group in enumerate(groups)
    ]
    binding = binder.bind_for_saving()
    if binder.offloader:
        binder.offloader.notice_dropped()
    notes = {
        "param_groups": settings,
        "group_sizes": [len(group["params"]) for group in groups],
        "names": _names(groups),
        "bound": [slot.index for slot in binding.slots.values()],
    }
    binding.engine.call("save", folder, json.dumps({"torch": notes}).encode(), allows_pending_sums)


class _Notes:
    """Those of a checkpoint that a C program saved say nothing."""

    def __init__(self, folder: bytes) -> None:
        text = ctypes.c_char_p()
        abi.check(abi.library.offstep_read_notes(folder, text))
        self.settings: list[dict[str, Any]] = []
        self.group_sizes: list[int] | None = None
        self.names: list[str] = []
        self.bound: set[int] | None = None
        if not (text.value or b"").startswith(b'{"torch": {"param_groups"'):
            return
        try:
            notes = json.loads(text.value or b"")["torch"]
            self.settings = [
                {key: _decoded(value) for key, value in group.items() if key not in _NOT_SETTINGS}
                for group in notes["param_groups"]
            ]
            self.names = list(map(str, notes["names"]))
            self.group_sizes, self.bound = notes["group_sizes"], set(notes["bound"])
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ValueError(
                f"offstep: cannot load {os.fsdecode(folder)}: its notes are not valid ({error})"
            ) from None

    def wants(self, place: Place) -> bool:
        return place.param.requires_grad if self.bound is None else place.number in self.bound


def _settings_in_engine(binding: Binding, index: int) -> dict[str, Any]:
    group = binding.engine.read_group(index)
    settings = {key: getattr(group, key) for key in ("lr", "eps", "weight_decay")}
    if group.seed:
        settings["seed"] = group.seed
    if group.l2_decay:
        settings["decoupled_weight_decay"] = False
    return {**settings, "betas": (group.beta1, group.beta2), "maximize": bool(group.maximize)}


def load(binder: Binder, path: Any) -> None:
    folder, optimizer = _folder(path), binder.optimizer
    groups = optimizer.param_groups
    # If one rank cannot read the notes, it must still meet the others, so that they fail too.
    binding = binder.bind_shared()
    try:
        notes = _Notes(folder)
    except (OSError, ValueError):
        if binding.collectives:
            binding.engine.load(folder)
        raise
    sizes = [len(group["params"]) for group in groups]
    if notes.group_sizes not in (None, sizes):
        raise ValueError(
            f"offstep: cannot load {os.fsdecode(folder)}: its parameter groups have sizes "
            f"{notes.group_sizes}, but this optimizer's have {sizes}"
        )
    names = _names(groups)
    if names != notes.names and sorted(names) == sorted(notes.names):  # wrappers rename them all
        saved, live = next(
            pair for pair in zip(notes.names, names, strict=True) if len(set(pair)) > 1
        )
        raise ValueError(
            f"offstep: cannot load {os.fsdecode(folder)}: it has the same parameters in another "
            f"order, with {saved!r} where this optimizer has {live!r}"
        )
    binding = binder.bind(groups, optimizer.state, notes.wants)

    def finish() -> None:
        with outside_autograd():
            binding.state.show_loaded(optimizer.state)
        for index, group in enumerate(groups):
            group.pop("seed", None)
            group.update(
                notes.settings[index] if notes.settings else _settings_in_engine(binding, index)
            )

    binder.replicas.doubt_weights()
    binding.engine.load(folder, finish)
