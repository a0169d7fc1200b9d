"""One parameter's entry in optimizer.state: what it may hold, and its views of the engine."""

import ctypes
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._native import abi
from offstep._native.engine import StateLease
from offstep._options import number
from offstep._params.bound import BoundParam
from offstep._params.checks import is_plain
from offstep._params.index import ParamPosition
from offstep._params.shards import from_byte_pairs, is_sharded_like, shard_of
from offstep._state.int8 import Int8Array, Int8Moment, address_of
from offstep._torch.dtensor import as_byte_pairs, is_dtensor, local_of, sharded_like
from offstep._torch.forks import hide_from_children
from offstep._torch.holders import are_referenced_elsewhere, is_viewed_elsewhere, tensors_behind

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
REMAINDER, EMA = "master_remainder", "ema"
ARRAYS = (*MOMENTS, REMAINDER, EMA)


class Part(NamedTuple):
    """The run of a tensor's elements, in their order in memory, whose state this rank holds."""

    first: int
    length: int
    is_flat: bool  # it has no shape of its own


Averages = dict[BoundParam, tuple[Tensor, Part]]


def local_address(value: Tensor) -> int:
    return address_of(local_of(value))


def require_loadable(
    entry: Any, position: ParamPosition | BoundParam, part: Part | None = None
) -> None:
    """Raises unless this is AdamW's state for the parameter. An empty entry means a fresh start.

    It may be whole, sharded as the parameter is, or the `part` that this rank holds.
    """
    subject, param = f"offstep: the state of {position.name}", position.param
    if not isinstance(entry, Mapping):
        raise TypeError(f"{subject} must be a dict, not {type(entry).__name__}")
    if not entry:
        return
    for key in ("step", *MOMENTS[: 2 + position.amsgrad]):
        if key not in entry:
            raise ValueError(f"{subject} has no {key!r}")
    step = number(f"the step count of {position.name}", entry["step"])
    if not (0 <= step <= 2**53 and step.is_integer()):
        raise ValueError(f"{subject} has {step} as its step count")
    for key in entry.keys() & ARRAYS:
        value = from_byte_pairs(entry[key], param)
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        dense = dense and (is_plain(local_of(value)) or isinstance(local_of(value), Int8Moment))
        if not dense or value.is_meta or (key != REMAINDER and not value.is_floating_point()):
            raise TypeError(f"{subject} needs a dense floating-point tensor as {key!r}")
        if is_dtensor(value) and not (is_dtensor(param) and is_sharded_like(param, value)):
            raise ValueError(
                f"{subject} is sharded in {key!r} as the parameter is not. To reshard, load "
                "through torch.distributed.checkpoint"
            )
        if is_dtensor(param) and not is_dtensor(value) and shard_of(param, position.name).layout:
            raise ValueError(f"{subject} must be sharded as the parameter is, in {key!r}")
        is_part = part is not None and part.is_flat and value.shape == (part.length,)
        if value.shape != param.shape and not is_part:
            raise ValueError(
                f"{subject} has shape {tuple(value.shape)} in {key!r}, but the parameter has "
                f"shape {tuple(position.param.shape)}"
            )


def view_of(state: abi.State, key: str, like: Tensor, part: Part, lease: StateLease) -> Tensor:
    shape, strides = ((part.length,), (1,)) if part.is_flat else (like.shape, like.stride())
    moments = torch.float32 if state.moment_dtype == abi.FP32 else torch.bfloat16
    address = getattr(state, key)
    dtype = {REMAINDER: torch.int16, EMA: torch.float32}.get(key, moments)
    if part.length == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if key in MOMENTS and state.moment_dtype == abi.INT8:
        array = Int8Array(address, part.length, key != "exp_avg", lease)
        return Int8Moment.of(array, shape, strides)
    buffer: Any = (ctypes.c_char * (part.length * dtype.itemsize)).from_address(address)
    buffer.lease = lease
    view = torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)
    return hide_from_children(view.detach())


def own_part(value: Tensor, bound: BoundParam, part: Part) -> Tensor:
    if is_dtensor(value) or value.shape != bound.param.shape or not (bound.shard or part.is_flat):
        return local_of(value)
    flat = value.permute(bound.order).reshape(-1)[part.first : part.first + part.length]
    return flat if part.is_flat else flat.view(bound.local.shape)


def wrapped(bound: BoundParam, key: str, view: Tensor) -> Tensor:
    """A fresh alias, so that assigning to an entry's .data cannot move the engine's view."""
    wrap = as_byte_pairs if bound.shard and key == REMAINDER else sharded_like
    return wrap(bound.param, view.detach())


def is_held(entry: Mapping[str, Any], views: dict[str, Tensor]) -> bool:
    keys = [key for key in ("step", *views) if isinstance(entry.get(key), Tensor)]
    if are_referenced_elsewhere(map(entry.get, keys)):
        return True
    if are_referenced_elsewhere(map(local_of, map(entry.get, keys))):
        return True
    return any(
        are_referenced_elsewhere(map(attrgetter("backing"), [views[key]]), owners=2)
        if isinstance(views[key], Int8Moment)
        else is_viewed_elsewhere(views[key], tensors_behind(views[key], local_of(entry[key])))
        for key in views.keys() & keys
    )
