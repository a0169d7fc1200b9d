"""Brings every rank's part of the state to one rank."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from offstep._dist.collectives import Collectives
from offstep._dist.groups import gather_json
from offstep._native.engine import Engine
from offstep._params.bound import BoundParam
from offstep._params.checks import as_flat
from offstep._state.entry import Part
from offstep._state.int8 import Int8Moment
from offstep._state.rule import Entries
from offstep._torch.tensors import copy_each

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


def send(arrays: list[Tensor], rank: int, ranks: Collectives) -> None:
    for pieces in _messages(arrays):
        message = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(ranks.message_device)
        dist.send(message, ranks.global_rank(rank), ranks.group)


def receive(arrays: list[Tensor], rank: int, ranks: Collectives) -> None:
    for pieces in _messages(arrays):
        sizes = [piece.numel() for piece in pieces]
        direct = len(pieces) == 1 and ranks.message_device.type == "cpu"
        message = (
            pieces[0] if direct else pieces[0].new_empty(sum(sizes), device=ranks.message_device)
        )
        dist.recv(message, ranks.global_rank(rank), ranks.group)
        if not direct:
            copy_each(pieces, message.cpu().split(sizes))


def _whole_like(bound: BoundParam, dtype: torch.dtype) -> Tensor:
    if bound.shard:
        return torch.empty(bound.param.shape, dtype=dtype, device="cpu")
    return torch.empty_strided(bound.param.shape, bound.param.stride(), dtype=dtype, device="cpu")


def require_gatherable(params: list[BoundParam]) -> None:
    for bound in params:
        if bound.shard and bound.shard.layout:
            raise ValueError(
                f"offstep: {bound.name} is not sharded along dimension 0 alone, so its state "
                "cannot be gathered. Use save(), or torch.distributed.checkpoint"
            )


def gather_state(
    engine: Engine,
    ranks: Collectives,
    entries: Entries,
    views: dict[BoundParam, dict[str, Tensor]],
    parts: dict[BoundParam, Part],
    to: int,
) -> Entries | None:
    """Collective. Returns the whole state on rank `to`."""
    params = [bound for bound in views if entries.get(bound.param)]
    plan = [f"consolidate_state_dict(to={to})", *(f"state for {bound.name}" for bound in params)]
    engine.call("agree", "\n".join(plan).encode(errors="replace"))
    require_gatherable(params)
    told = gather_json(ranks, [parts[bound][:2] for bound in params])
    # Of ranks that hold the same part, the first sends it.
    senders = [
        {tuple(own[at]): rank for rank, own in reversed(list(enumerate(told)))}
        for at in range(len(params))
    ]

    def held_by(rank: int) -> Iterator[tuple[BoundParam, slice]]:
        for bound, sender, (first, count) in zip(params, senders, told[rank], strict=True):
            if sender[first, count] == rank:
                yield bound, slice(first, first + count)

    own = [
        as_flat(v.loaded() if isinstance(v, Int8Moment) else v)
        for bound, _ in held_by(ranks.rank)
        for v in views[bound].values()
    ]
    if ranks.rank != to:
        send(own, to, ranks)
        return None
    whole = {
        bound: {key: _whole_like(bound, view.dtype) for key, view in views[bound].items()}
        for bound in params
    }
    for rank in range(ranks.size):
        targets = [as_flat(x)[part] for bound, part in held_by(rank) for x in whole[bound].values()]
        if rank != to:
            receive(targets, rank, ranks)
        elif targets:
            copy_each(targets, own)
    return {
        bound.param: {
            **entries[bound.param],
            "step": entries[bound.param]["step"].clone(),
            **arrays,
        }
        for bound, arrays in whole.items()
    }
