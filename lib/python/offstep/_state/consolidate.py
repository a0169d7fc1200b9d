"""Brings every rank's part of the state to one rank."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from offstep._dist.collectives import Collectives
from offstep._dist.groups import gather_json
from offstep._optim.binding import Binding
from offstep._params.bound import Slot
from offstep._params.checks import as_flat
from offstep._state.adamw import Entries
from offstep._state.int8 import Int8Moment

# Smaller arrays travel together. Larger ones go straight from the state to their place.
_SMALL_BYTES = 1 << 20
_MESSAGE_BYTES = 32 << 20


def _messages(arrays: list[Tensor]) -> Iterator[list[Tensor]]:
    together: list[Tensor] = []
    size = 0
    for array in (array.view(torch.uint8) for array in arrays if array.numel()):
        if array.nbytes >= _SMALL_BYTES:
            yield from ([piece] for piece in array.split(_MESSAGE_BYTES))
            continue
        together.append(array)
        if (size := size + array.nbytes) >= _MESSAGE_BYTES:
            yield together
            together, size = [], 0
    if together:
        yield together


def _send(arrays: list[Tensor], rank: int, collectives: Collectives) -> None:
    for pieces in _messages(arrays):
        message = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(collectives.mail_device)
        dist.send(message, collectives.global_rank(rank), collectives.group)


def _receive(arrays: list[Tensor], rank: int, collectives: Collectives) -> None:
    for pieces in _messages(arrays):
        sizes = [piece.numel() for piece in pieces]
        direct = len(pieces) == 1 and collectives.mail_device.type == "cpu"
        message = (
            pieces[0] if direct else pieces[0].new_empty(sum(sizes), device=collectives.mail_device)
        )
        dist.recv(message, collectives.global_rank(rank), collectives.group)
        if not direct:
            torch._foreach_copy_(pieces, message.cpu().split(sizes))


def _whole_like(slot: Slot, dtype: torch.dtype) -> Tensor:
    if slot.shard:
        return torch.empty(slot.param.shape, dtype=dtype, device="cpu")
    return torch.empty_strided(slot.param.shape, slot.param.stride(), dtype=dtype, device="cpu")


def gather_state(binding: Binding, entries: Entries, to: int) -> Entries | None:
    """Collective. Returns the whole state on rank `to`."""
    collectives, state = binding.collectives, binding.state
    assert collectives
    slots = [slot for slot in binding.slots.values() if entries.get(slot.param)]
    plan = [f"consolidate_state_dict(to={to})", *(f"state for {slot.name}" for slot in slots)]
    binding.engine.call("agree", "\n".join(plan).encode(errors="replace"))
    for slot in slots:
        if slot.shard and slot.shard.layout:
            raise ValueError(
                f"offstep: {slot.name} is not sharded along dimension 0 alone, so its state cannot "
                "be gathered. Use save(), or torch.distributed.checkpoint"
            )
    told = gather_json(collectives, [state.parts[slot][:2] for slot in slots])
    # Of ranks that hold the same part, the first sends it.
    senders = [
        {tuple(parts[at]): rank for rank, parts in reversed(list(enumerate(told)))}
        for at in range(len(slots))
    ]

    def held_by(rank: int) -> Iterator[tuple[Slot, slice]]:
        for slot, sender, (first, count) in zip(slots, senders, told[rank], strict=True):
            if sender[first, count] == rank:
                yield slot, slice(first, first + count)

    own = [
        as_flat(v.decoded() if isinstance(v, Int8Moment) else v)
        for slot, _ in held_by(collectives.rank)
        for v in state.views[slot].values()
    ]
    if collectives.rank != to:
        _send(own, to, collectives)
        return None
    whole = {
        slot: {key: _whole_like(slot, view.dtype) for key, view in state.views[slot].items()}
        for slot in slots
    }
    for rank in range(collectives.size):
        places = [as_flat(x)[part] for slot, part in held_by(rank) for x in whole[slot].values()]
        if rank != to:
            _receive(places, rank, collectives)
        elif places:
            torch._foreach_copy_(places, own)
    return {
        slot.param: {**entries[slot.param], "step": entries[slot.param]["step"].clone(), **arrays}
        for slot, arrays in whole.items()
    }
