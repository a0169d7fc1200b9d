"""Reads a state dict, ours or the original class's, and checks that it fits the optimizer."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from offstep._params.index import CLASS, is_external, positions_in
from offstep._state.entry import require_loadable
from offstep._state.hyperparameters import class_name, require_same_class

DECOUPLED = "decoupled_weight_decay"
# Each is an option of some of torch's classes, and nothing that a scheduler or a user adds.
_TELLING_OPTIONS = frozenset({
    "amsgrad", "betas", "eps", "momentum_decay", "nesterov", "dampening", "centered", "rho",
    "lr_decay", "lambd", "etas", "beta2_decay", "ns_steps",
})  # fmt: skip


def groups_from(loaded: Mapping[str, Any], optimizer: Any) -> list[dict[str, Any]]:
    if "offstep" in loaded:
        raise ValueError(
            f"offstep: this state dict only stands for the folder {loaded['offstep']}, which "
            "is missing or was not read. Resume with offstep.attach(), or pass it to load()"
        )
    if not {"state", "param_groups"} <= loaded.keys():
        raise ValueError("offstep: an optimizer's state dict has 'state' and 'param_groups'")
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in loaded["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(
            f"offstep: the state dict's parameter groups have sizes {saved_sizes}, "
            f"but this optimizer's have {sizes}"
        )
    groups = []
    for index, (live, saved) in enumerate(
        zip(optimizer.param_groups, loaded["param_groups"], strict=True)
    ):
        if CLASS in saved:
            require_same_class(saved, live, index)
        elif is_external(live):
            _require_no_other_options(saved, live, index)
        keys = (
            live.keys() - {"initial_lr", "rounding_step"}
            if CLASS in live
            else {*optimizer.defaults, "param_names"}
        )
        kept = {key: value for key, value in live.items() if key in keys}
        own = {key: live[key] for key in ("params", CLASS) if key in live}
        group = {**kept, **copy.deepcopy({k: v for k, v in saved.items() if k != CLASS}), **own}
        if not is_external(live) and (DECOUPLED in live or DECOUPLED in saved):
            _require_same_decay(saved, live, index)
            group[DECOUPLED] = live.get(DECOUPLED, True)
        groups.append(group)
    return groups


def _require_no_other_options(saved: Mapping[str, Any], live: dict[str, Any], index: int) -> None:
    for key in sorted(_TELLING_OPTIONS & saved.keys() - live.keys()):
        raise ValueError(
            f"offstep: parameter group {index} of the state dict has {key!r}, so it was not "
            f"saved by {class_name(live[CLASS])}. Nothing has been loaded"
        )


def _require_same_decay(saved: Mapping[str, Any], live: Mapping[str, Any], index: int) -> None:
    decoupled = live.get(DECOUPLED, True)
    if saved.get(DECOUPLED, decoupled) != decoupled and saved.get("weight_decay"):
        raise ValueError(
            f"offstep: parameter group {index} was saved with {DECOUPLED}={not decoupled}, but "
            f"here it is {decoupled}. Adam's L2 decay and AdamW's are applied differently"
        )


def entries_from(loaded: Mapping[str, Any], groups: list[dict[str, Any]]) -> dict[Tensor, Any]:
    positions = positions_in(groups)
    params = {
        key: param
        for saved, group in zip(loaded["param_groups"], groups, strict=True)
        for key, param in zip(saved["params"], group["params"], strict=True)
    }
    entries = {}
    for key, entry in loaded["state"].items():
        if key not in params:
            if isinstance(key, str) and any(map(is_external, groups)):
                continue  # a class may keep some state for no parameter
            raise ValueError(f"offstep: the state dict has state for {key!r}, which is in no group")
        if not (
            (position := positions[id(params[key])]).is_external and isinstance(entry, Mapping)
        ):
            require_loadable(entry, position)
        if entry:
            entries[params[key]] = dict(entry)
    return entries
