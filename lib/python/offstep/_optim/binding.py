"""One engine, and the parameters that are registered with it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from offstep._dist.collectives import Collectives
from offstep._native import abi
from offstep._native.engine import Engine
from offstep._options import Options
from offstep._params.bound import Slot
from offstep._params.checks import (
    address_of_gradient,
    laid_out_like,
    realign,
    require_steppable,
)
from offstep._params.index import Place, Roster
from offstep._params.shards import local_of
from offstep._state.adamw import Entries, StateViews
from offstep._torch import cuda
from offstep._weights.edits import Mirror, assign_mirrors, packs_first, require_disjoint


class Binding:
    def __init__(
        self,
        options: Options,
        entries: Callable[[], Entries],
        collectives: Collectives | None = None,
        slices: bool = False,
    ) -> None:
        self.options = options
        self._entries = entries
        self.collectives = collectives
        self.slices = slices and collectives is not None
        self._devices: set[int] = set()
        if collectives and collectives.device.type == "cuda":
            self._devices.add(collectives.device.index)
        self._before_pinning()
        self.engine = Engine(options, collectives)
        self.slots: dict[int, Slot] = {}  # by id(param)
        self.state = StateViews(self.engine)
        self._unsettled = False
        # Set while a backward that steps has not ended. If it never does, because it raised, the
        # weights were the caller's to edit before their checksums could be taken.
        self.unguarded = False
        # Whose new weights are on their way, each with the stream that its step was taken on.
        self._returning: dict[Mirror, Any] = {}
        self._checksum_streams: set[Any] = set()  # with checksums queued after step() returned

    def _before_pinning(self) -> None:
        """Pinning memory while any collective is in flight, DDP's too, can deadlock."""
        cuda.finish_all_work(self._devices)

    def fits(self, roster: Roster, on_any_device: bool) -> bool:
        places = roster.places
        return all(
            slot.still_fits(places.get(key), on_any_device) for key, slot in self.slots.items()
        )

    def follow_moves(self) -> None:
        moved = [slot for slot in self.slots.values() if slot.local.data_ptr() != slot.address]
        if not moved:
            return
        try:
            for slot in moved:
                require_steppable(slot.local, slot.name)
                realign(slot.param)
                slot.address = slot.local.data_ptr()
                self.engine.call("set_weights", slot.index, slot.weights_address)
            require_disjoint(self.slots.values())
        except BaseException:
            for slot in moved:
                slot.address = -1  # so that the next call looks again
            raise

    def add(self, places: list[Place], index_count: int) -> None:
        for place in places:
            require_steppable(local_of(place.param), place.name)
        slots = [Slot(place, self.slices) for place in places]
        require_disjoint([*self.slots.values(), *slots])
        everything = self.options.transfer == "stream"
        assign_mirrors(
            [slot for slot in slots if everything or slot.device != abi.HOST],
            # FSDP reads weights on streams of its own, and parcels do the packing of slices.
            may_pack=not (self.options.step_in_backward or self.collectives),
            pack_gradients=not self.options.offloads,
        )
        described = (abi.Tensor * len(slots))(*(s.describe() for s in packs_first(slots)))
        self._devices.update(slot.device for slot in slots)
        self._before_pinning()
        self.engine.call("add_tensors", described, len(described))
        self.state.add(slots, index_count, bool(self.collectives and self.collectives.size > 1))
        self.slots.update((id(slot.param), slot) for slot in slots)
        if self.collectives and self.collectives.device.type == "cpu":
            self.collectives.targets += [slot.param for slot in slots if slot.sliced]

    def set_order(self, first: Iterable[Slot]) -> None:
        indices = [slot.index for slot in packs_first(first)]
        self.engine.call("set_order", (ctypes.c_int32 * len(indices))(*indices), len(indices))

    def announce_streams(self) -> None:
        for device in self._devices:
            self.engine.call("set_stream", device, cuda.current_stream(device))

    def begin_update(self, slots: list[Slot]) -> None:
        """Comes before any call that makes the engine write these weights, after notice_edits."""
        self._unsettled = True
        self._checksum_streams.clear()
        streams = {device: cuda.stream_of(device) for device in {slot.device for slot in slots}}
        self._returning.update((s.mirror, streams[s.device]) for s in slots if s.mirror)

    def await_weights(self, slot: Slot) -> None:
        mirror = slot.mirror
        if mirror is None:
            self.engine.call("before_use", slot.index)
        elif mirror in self._returning:
            for member in mirror.stepping:
                self.engine.call("before_use", member.index)
            self._arrived(mirror)

    def settle(self) -> None:
        """Waits for the step in flight, and completes it on this side."""
        if self._unsettled:
            self.engine.call("wait")
            for mirror in list(self._returning):
                self._arrived(mirror)
            self._show_state()
            self._unsettled = self.unguarded = False

    def finish_checksums(self) -> None:
        """Whoever is given a weight's memory may edit it on a stream that is not behind these."""
        while self._checksum_streams:
            self._checksum_streams.pop().synchronize()

    def check_state(self) -> None:
        """Raises if the state cannot be read: in a forked child, or if a step failed half-way."""
        self.engine.call("get_step_counts", None, 0)
        if self._unsettled:
            self._show_state()

    def _show_state(self) -> None:
        with torch.inference_mode(False):
            self.state.show_stepped(self._entries())

    def _arrived(self, mirror: Mirror) -> None:
        """Runs at the first use, on any stream, under whatever modes the model has set."""
        stream = self._returning[mirror]
        # A graph would record the checksum, and not take it. Packs have arrived within step().
        is_capturing = stream is not None and cuda.is_capturing()
        if not is_capturing:
            with (
                # On the reader's stream it could come after an edit on the step's.
                cuda.ahead_of_current_stream(stream),
                torch.no_grad(),
                torch._C.DisableTorchFunctionSubclass(),
                _disable_current_modes(),
            ):
                mirror.after_step()
            if stream is not None:
                self._checksum_streams.add(stream)
        if self.unguarded or is_capturing:
            mirror.last_checksum = None
        del self._returning[mirror]


class GradientTable:
    """The parameters' .grad as the engine takes them. Keeps any copies alive."""

    def __init__(self, binding: Binding, index_count: int) -> None:
        self.slots: list[Slot] = []
        self.addresses: Any = (ctypes.c_void_p * index_count)()
        self._tensors: list[Tensor] = []
        # Of a shard, or of a gradient that is yet to be reduced, this rank's norm is not the norm.
        self._is_whole = not binding.collectives or not (
            binding.options.reduce_gradients or any(s.shard for s in binding.slots.values())
        )
        packed, unpacked = [], []
        for slot in binding.slots.values():
            gradient = slot.param.grad
            if gradient is None:
                continue
            if not slot.takes_as_it_is(gradient):
                gradient = laid_out_like(slot.local, slot.local_gradient(gradient))
            self._tensors.append(gradient)
            if slot.packed_gradient is not None:
                unpacked.append(gradient)
                gradient = slot.packed_gradient
                packed.append(gradient)
            self.slots.append(slot)
            self.addresses[slot.index] = address_of_gradient(gradient)
        if packed:
            torch._foreach_copy_(packed, unpacked)

    def norm_on_device(self) -> float | None:
        """None where the host should take it: also if it overflowed, or a tensor must be named."""
        if not (self._is_whole and cuda.norm_is_cheap(self._tensors)):
            return None
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for gradient in filter(Tensor.numel, self._tensors):
            alike.setdefault((gradient.device, gradient.dtype), []).append(gradient)
        norms = [torch.stack(torch._foreach_norm(x, 2, torch.float32)) for x in alike.values()]
        total = math.hypot(*(norm for found in norms for norm in found.tolist()))
        return total if math.isfinite(total) else None
