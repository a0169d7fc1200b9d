"""optimizer.state, as views of the engine's memory."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, MutableMapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._native import abi
from offstep._native.engine import Engine, Lease
from offstep._options import number
from offstep._params.bound import Slot
from offstep._params.checks import is_plain
from offstep._params.index import Place
from offstep._params.shards import (
    as_byte_pairs,
    from_byte_pairs,
    is_dtensor,
    is_sharded_like,
    local_of,
    shard_of,
    sharded_like,
)
from offstep._state.int8 import Int8Array, Int8Moment, address_of

Entries = MutableMapping[Tensor, Any]

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_ARRAYS = (*_MOMENTS, "master_remainder")


class Part(NamedTuple):
    """Of a tensor's elements, in the order that they lie in memory."""

    first: int
    length: int
    is_flat: bool  # it has no shape of its own


class _Shown(NamedTuple):
    """How to tell that an entry is still the engine's own. Every step asks, for every tensor."""

    values_of: Callable[[Any], tuple[Tensor, ...]]
    address_of: Callable[[Tensor], int]
    addresses: list[int]


def _local_address(value: Tensor) -> int:
    return address_of(local_of(value))


def require_loadable(entry: Any, place: Place | Slot, part: Part | None = None) -> None:
    """Raises unless this is AdamW's state for the parameter. An empty entry means a fresh start.

    It may be whole, sharded as the parameter is, or the `part` that this rank holds.
    """
    subject, param = f"offstep: the state of {place.name}", place.param
    if not isinstance(entry, Mapping):
        raise TypeError(f"{subject} must be a dict, not {type(entry).__name__}")
    if not entry:
        return
    for key in ("step", *_MOMENTS[: 2 + place.amsgrad]):
        if key not in entry:
            raise ValueError(f"{subject} has no {key!r}")
    step = number(f"the step count of {place.name}", entry["step"])
    if not (0 <= step <= 2**53 and step.is_integer()):
        raise ValueError(f"{subject} has {step} as its step count")
    for key in entry.keys() & _ARRAYS:
        value = from_byte_pairs(entry[key], param)
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        dense = dense and (is_plain(local_of(value)) or isinstance(local_of(value), Int8Moment))
        if not dense or value.is_meta or (key in _MOMENTS and not value.is_floating_point()):
            raise TypeError(f"{subject} needs a dense floating-point tensor as {key!r}")
        if is_dtensor(value) and not (is_dtensor(param) and is_sharded_like(param, value)):
            raise ValueError(
                f"{subject} is sharded in {key!r} as the parameter is not. To reshard, load "
                "through torch.distributed.checkpoint"
            )
        if is_dtensor(param) and not is_dtensor(value) and shard_of(param, place.name).layout:
            raise ValueError(f"{subject} must be sharded as the parameter is, in {key!r}")
        is_part = part is not None and part.is_flat and value.shape == (part.length,)
        if value.shape != param.shape and not is_part:
            raise ValueError(
                f"{subject} has shape {tuple(value.shape)} in {key!r}, but the parameter has "
                f"shape {tuple(place.param.shape)}"
            )


def _view(state: abi.State, key: str, like: Tensor, part: Part, lease: Lease) -> Tensor:
    shape, strides = ((part.length,), (1,)) if part.is_flat else (like.shape, like.stride())
    moments = torch.float32 if state.moment_dtype == abi.FP32 else torch.bfloat16
    address, dtype = getattr(state, key), moments if key in _MOMENTS else torch.int16
    if part.length == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if key in _MOMENTS and state.moment_dtype == abi.INT8:
        array = Int8Array(address, part.length, key != "exp_avg", lease)
        return Int8Moment.of(array, shape, strides)
    buffer: Any = (ctypes.c_char * (part.length * dtype.itemsize)).from_address(address)
    buffer.lease = lease
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)


def _own_part(value: Tensor, slot: Slot, part: Part) -> Tensor:
    if is_dtensor(value) or value.shape != slot.param.shape or not (slot.shard or part.is_flat):
        return local_of(value)
    flat = value.permute(slot.order).reshape(-1)[part.first : part.first + part.length]
    return flat if part.is_flat else flat.view(slot.local.shape)


class StateViews:
    """Shows the engine's state in optimizer.state, and takes over whatever else is put there.

    So resetting or replacing an entry counts, as it does with torch's optimizers.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.views: dict[Slot, dict[str, Tensor]] = {}
        self.parts: dict[Slot, Part] = {}
        self._shown: dict[Slot, _Shown] = {}
        self._exact_steps = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._steps = self._exact_steps.float()  # torch's type; entries view its elements

    def add(self, slots: list[Slot], index_count: int, has_peers: bool) -> None:
        lease = Lease(self._engine)
        for slot in slots:
            state = self._engine.state_of(slot.index)
            part = Part(state.first_element, state.element_count, slot.sliced and has_peers)
            self.parts[slot] = part
            self.views[slot] = {
                key: _view(state, key, slot.local, part, lease)
                for key in _ARRAYS
                if getattr(state, key)
            }
        known = len(self._steps)
        if index_count > known:
            # In place, so that the entries' views follow. take_over() notes their new addresses.
            for counters in (self._exact_steps, self._steps):
                counters.resize_(index_count)[known:] = 0

    def _read_steps(self) -> None:
        exact = self._exact_steps
        self._engine.call("get_step_counts", exact.data_ptr(), exact.numel())
        self._steps.copy_(exact)

    def take_over(self, entries: Entries) -> None:
        """Copies in every entry that is not the engine's own. Needs the engine at rest."""
        recounted = set((self._steps != self._exact_steps.float()).nonzero().flatten().tolist())
        foreign = [
            slot
            for slot in self.views
            if not self._is_own(slot, entries.get(slot.param)) or slot.index in recounted
        ]
        for slot in foreign:
            require_loadable(entries.get(slot.param, {}), slot, self.parts[slot])
        for slot in foreign:
            self._load(slot, entries.get(slot.param, {}))
        if foreign:
            self._read_steps()
            self._show([slot for slot in foreign if entries.get(slot.param)], entries)

    def show_stepped(self, entries: Entries) -> None:
        """Brings the step counts up to date, and gives an entry to each tensor that has one."""
        self._read_steps()
        if len(self._shown) < len(self.views):
            steps = self._exact_steps.tolist()
            self._show([s for s in self.views if s not in self._shown and steps[s.index]], entries)

    def show_loaded(self, entries: Entries) -> None:
        """After the engine has replaced all its state."""
        for slot in self.views:
            entries.pop(slot.param, None)
        self._shown.clear()
        self.show_stepped(entries)

    def show_fresh(self, slots: list[Slot], entries: Entries) -> None:
        """Gives these an entry, though they have taken no step."""
        self._show([slot for slot in slots if slot not in self._shown], entries)

    def _is_own(self, slot: Slot, entry: Any) -> bool:
        shown = self._shown.get(slot)
        if shown is None:
            return not entry
        values_of, address, addresses = shown
        try:
            return [*map(address, values_of(entry))] == addresses
        except (KeyError, TypeError, AttributeError, RuntimeError):
            return False

    def _load(self, slot: Slot, entry: Mapping[str, Any]) -> None:
        self._shown.pop(slot, None)
        for key, view in self.views[slot].items():
            value = from_byte_pairs(entry.get(key), slot.param)
            # torch's own load casts every tensor to the parameter's type, which ruins a master.
            if value is None or (key not in _MOMENTS and value.dtype != view.dtype):
                view.zero_()
                continue
            value = _own_part(value, slot, self.parts[slot])
            if address_of(value) != address_of(view) or value.stride() != view.stride():
                view.copy_(value)
        self._engine.call("set_step_count", slot.index, int(entry.get("step", 0)))

    def _show(self, slots: list[Slot], entries: Entries) -> None:
        for slot in slots:
            # Fresh aliases, so that assigning to an entry's .data cannot move the engine's views.
            own = {"step": self._steps[slot.index]}
            for key, view in self.views[slot].items():
                wrap = as_byte_pairs if slot.shard and key not in _MOMENTS else sharded_like
                own[key] = wrap(slot.param, view.detach())
            entry = entries.setdefault(slot.param, {})
            for key in _ARRAYS:
                entry.pop(key, None)
            entry.update(own)
            is_usual = all(type(value) is Tensor for value in own.values())
            address = Tensor.data_ptr if is_usual else _local_address
            self._shown[slot] = _Shown(itemgetter(*own), address, [*map(address, own.values())])
