"""Checks another class's entries in a state dict, and makes this rank's copies of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offstep._classes import precision, trial
from offstep._classes.holdings import Holdings
from offstep._classes.nested import Path, map_tensors, tensors_in
from offstep._classes.pinned import require_host_room
from offstep._classes.wrapped import ROUNDING_STEP, keywords_of, require_streamable
from offstep._params.bound import BoundParam
from offstep._params.index import CLASS
from offstep._params.shards import is_sharded_like
from offstep._state.average import warn_of_dropped_average
from offstep._state.entry import Part, own_part
from offstep._state.hyperparameters import class_name
from offstep._state.rule import Entries
from offstep._torch.dtensor import is_dtensor, local_of

# Versions of PyTorch differ in which of these a group has.
_SWITCHES = {
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "maximize",
    "decoupled_weight_decay",
}
_OWN_KEYS = {precision.MASTER, precision.AVERAGE}


def _require_same_options(saved: Mapping[str, Any], group: dict[str, Any], index: int) -> None:
    """Tells another class's state dict, which has no name in it."""
    wanted = (keywords_of(group[CLASS]) & group.keys()) - _SWITCHES - {"seed", ROUNDING_STEP}
    for key in sorted(wanted - saved.keys()):
        raise ValueError(
            f"offstep: parameter group {index} of the state dict has no {key!r}, so it was not "
            f"saved by {class_name(group[CLASS])}. Nothing has been loaded"
        )


def _copied(bound: BoundParam, entry: dict[str, Any], leaves: dict[Path, Any]) -> dict[str, Any]:
    """On the host, in the types that the class gives to fp32 weights, and in the weights' order."""

    def copy(path: Path, tensor: Tensor) -> Tensor:
        is_like_param = tensor.shape == bound.param.shape
        if is_dtensor(tensor) and is_like_param and not is_sharded_like(bound.param, tensor):
            raise ValueError(
                f"offstep: the state of {bound.name} is sharded as the parameter is not"
            )
        if bound.shard and is_like_param and not is_dtensor(tensor):
            if bound.shard.layout:
                raise ValueError(f"offstep: the state of {bound.name} must be sharded as it is")
            tensor = own_part(tensor, bound, Part(bound.shard.first, bound.local.numel(), False))
        tensor = local_of(tensor).detach()
        dtype = leaves[path].dtype if path in leaves else tensor.dtype
        if path not in leaves and dtype in (torch.bfloat16, torch.float16):
            dtype = torch.float32
        if not is_like_param:
            return tensor.to("cpu", dtype, copy=True)
        return torch.empty_strided(*bound.form[2:], dtype=dtype, device="cpu").copy_(tensor)

    made: dict[str, Any] = map_tensors(entry, copy)
    return made


def _require_steppable(
    holdings: Holdings, bound: BoundParam, entry: dict[str, Any], traits: trial.Traits
) -> None:
    """A state that is unlike the trial's may only be that of a larger tensor, so it is tried."""
    group, found = holdings.groups[bound.group], tensors_in(entry)
    for key in entry.keys() & _OWN_KEYS:
        if getattr(entry[key], "shape", None) != bound.form.shape:
            raise ValueError(f"offstep: the state of {bound.name} has the wrong shape in {key!r}")
    theirs = {key: value for key, value in entry.items() if key not in _OWN_KEYS}
    leaves = traits.leaves.get(len(bound.form.shape), {})
    if not theirs or all(
        path in found and (found[path].shape == bound.form.shape or not leaf.is_like_param)
        for path, leaf in leaves.items()
    ):
        return
    try:
        trial.try_state(holdings.classes.of(group), group, bound.local, theirs, traits.host_paths)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"offstep: {class_name(group[CLASS])} cannot step {bound.name} from the state dict's "
            f"entry ({error!r}). It is another class's, or another model's. Nothing has been loaded"
        ) from error


def drop_unused(holdings: Holdings, bound: BoundParam, entry: dict[str, Any]) -> bool:
    """Drops offstep's own keys if its options have no use for them. Says if one was the average."""
    unused = (entry.keys() & _OWN_KEYS) - set(
        precision.own_keys(bound.form.dtype, holdings.options)
    )
    for key in unused:
        del entry[key]
    return precision.AVERAGE in unused


def copy_in(holdings: Holdings, entries: Entries, saved_groups: list[dict[str, Any]]) -> None:
    """Changes only `entries`, which are not live yet."""
    groups = holdings.external_groups()
    for index, group in groups.items():
        if CLASS not in saved_groups[index]:
            _require_same_options(saved_groups[index], group, index)
    loaded = [bound for bound in holdings.params.values() if entries.get(bound.param)]
    held = tensors_in([entries[bound.param] for bound in loaded if holdings.holds(bound)])
    size = sum(local_of(x).numel() * max(4, x.itemsize) for x in held.values())
    require_host_room(size, "the loaded state, beside any that it replaces,")
    traits = {
        x: holdings.classes.traits_so_far(groups[x], holdings.groups)
        for x in {x.group for x in loaded}
    }
    has_dropped_average = False
    for bound in loaded:  # every rank checks every entry, so that all fail or none
        found = traits[bound.group]
        given = entries.pop(bound.param)
        require_streamable(groups[bound.group][CLASS], map_tensors(given, lambda _, x: local_of(x)))
        entry = _copied(bound, given, found.leaves.get(len(bound.form.shape), {}))
        _require_steppable(holdings, bound, entry, found)
        has_dropped_average |= drop_unused(holdings, bound, entry)
        if holdings.holds(bound):
            entries[bound.param] = entry
    if has_dropped_average:
        warn_of_dropped_average()
