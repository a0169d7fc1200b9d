"""Keeps the host's copy of streamed weights true to the model's, whatever edits those."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from offstep._native.engine import Engine
from offstep._params.bound import Slot
from offstep._params.checksum import checksum, differing

# Below this, a copy or a kernel launch costs more than the bytes that it moves. The engine lays
# such tensors end to end on the host, so a pack of them travels in one copy.
_SMALL_ELEMENTS = 1 << 14
_MAX_PACK_BYTES = 32 << 20


class Mirror:
    """Weights that are watched as one. This kind is small, and is simply fetched at every step."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.stepping: list[Slot] = []
        self.last_checksum: Tensor | None = None

    def checksum(self) -> Tensor | None:
        return None

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        self.last_checksum = self.checksum()


class Checksummed(Mirror):
    def checksum(self) -> Tensor | None:
        return checksum(self.slots[0].local)


class Pack(Mirror):
    """Small tensors, gathered into one buffer on their device around each step."""

    def __init__(self, slots: list[Slot], with_gradients: bool) -> None:
        super().__init__(slots)
        count = sum(slot.param.numel() for slot in slots)
        self._weights = slots[0].param.new_zeros(count)
        gradients = torch.zeros_like(self._weights) if with_gradients else None
        offset = 0
        for slot in slots:
            view = (slot.param.shape, slot.param.stride(), offset)
            slot.packed_weights = self._weights.as_strided(*view)
            slot.packed_gradient = None if gradients is None else gradients.as_strided(*view)
            offset += slot.param.numel()

    def checksum(self) -> Tensor | None:
        return checksum(self._weights)

    def before_step(self) -> None:
        torch._foreach_copy_(self._packed(), [slot.param for slot in self.stepping])

    def after_step(self) -> None:
        torch._foreach_copy_([slot.param for slot in self.stepping], self._packed())
        super().after_step()

    def _packed(self) -> list[Tensor]:
        return [slot.packed_weights for slot in self.stepping if slot.packed_weights is not None]


def assign_mirrors(streamed: list[Slot], may_pack: bool, pack_gradients: bool) -> None:
    small: dict[tuple[int, torch.dtype], list[Slot]] = {}
    room = _MAX_PACK_BYTES if may_pack else 0
    for slot in streamed:
        is_small = slot.local.numel() < _SMALL_ELEMENTS
        slot.mirror = Mirror([slot]) if is_small else Checksummed([slot])
        if is_small and 0 < slot.local.nbytes <= room:
            room -= slot.param.nbytes
            small.setdefault((slot.device, slot.param.dtype), []).append(slot)
    for members in small.values():
        if len(members) > 1:
            pack = Pack(members, pack_gradients)
            for slot in members:
                slot.mirror = pack


def packs_first(slots: Iterable[Slot]) -> list[Slot]:
    """The order given, but with the whole of each pack up front, in its own order."""
    slots = list(slots)
    packs = dict.fromkeys(slot.mirror for slot in slots if isinstance(slot.mirror, Pack))
    packed = [member for pack in packs for member in pack.slots]
    return packed + [slot for slot in slots if slot.packed_weights is None]


def require_disjoint(slots: Iterable[Slot]) -> None:
    """The engine checks this too, but for a packed tensor it sees only the pack."""
    held = sorted((s for s in slots if s.local.numel()), key=lambda s: (s.device, s.address))
    for low, high in pairwise(held):
        if low.device == high.device and high.address < low.address + low.local.nbytes:
            raise ValueError(
                f"offstep: {low.name} and {high.name} overlap in memory. "
                "Tied weights must be one tensor, given once"
            )


def notice_edits(engine: Engine, slots: list[Slot]) -> None:
    """Readies these slots' mirrors for a step, and tells the engine which weights were edited."""
    stepping: dict[Mirror, list[Slot]] = {}
    for slot in slots:
        if slot.mirror is not None:
            stepping.setdefault(slot.mirror, []).append(slot)
    edited, compared, pairs = [], [], []
    for mirror, members in stepping.items():
        mirror.stepping = members
        mirror.before_step()
        old = mirror.last_checksum
        if old is None or (new := mirror.checksum()) is None:
            edited.append(mirror)
        else:
            compared.append(mirror)
            pairs.append((old, new))
    edited += [
        mirror for mirror, differs in zip(compared, differing(pairs), strict=True) if differs
    ]
    for mirror in edited:
        for slot in mirror.slots:
            engine.call("set_weights", slot.index, slot.weights_address)
