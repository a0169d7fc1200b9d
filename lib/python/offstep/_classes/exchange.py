"""Among ranks: brings each gradient to its tensor's owner, and the new weights to everyone."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from offstep._classes.chunks import Chunk
from offstep._classes.transfer import weights_of
from offstep._dist.collectives import Collectives
from offstep._dist.groups import gather_json
from offstep._params.bound import BoundParam
from offstep._torch.tensors import copy_each

Round = list[Chunk]  # what each rank steps at the same time


def gather_gradients(
    ranks: Collectives,
    chunks: Round,
    slices: dict[BoundParam, Tensor],
    counts_of: Callable[[BoundParam], list[int]],
) -> dict[BoundParam, Tensor]:
    """Every rank has a slice of each gradient that was reduced. Returns this rank's, whole."""
    if not slices:
        return {}
    summed = [[due.bound for due in chunk if due.bound in slices] for chunk in chunks]
    own = summed[ranks.rank]
    sent = [[_bytes(slices[bound]) for bound in some] for some in summed]
    sizes = [[counts_of(x)[rank] * slices[x].itemsize for x in own] for rank in range(ranks.size)]
    message = torch.cat([part for some in sent for part in some])
    received = message.new_empty(sum(map(sum, sizes)))
    to_each = [sum(part.numel() for part in some) for some in sent]
    dist.all_to_all_single(received, message, list(map(sum, sizes)), to_each, ranks.group)
    if len(own) < 2:
        return {bound: _typed_like(received, slices[bound]) for bound in own}
    parts = received.split([size for some in sizes for size in some])
    return {x: _typed_like(torch.cat(parts[at :: len(own)]), slices[x]) for at, x in enumerate(own)}


def share_weights(ranks: Collectives, chunks: Round) -> None:
    for rank, chunk in enumerate(chunks):
        weights = [x for x in (_bytes(weights_of(due.bound)) for due in chunk) if x.numel()]
        if len(weights) == 1:
            ranks.broadcast(weights[0], rank)()
        elif weights:
            ranks.broadcast(message := torch.cat(weights), rank)()
            if rank != ranks.rank:
                copy_each(weights, message.split([x.numel() for x in weights]))


def share_failure(ranks: Collectives, own: Exception | None) -> None:
    told = gather_json(ranks, own and repr(own))
    if own:
        raise own
    for rank, text in enumerate(told):
        if text:
            raise RuntimeError(
                f"offstep: the optimizer's class raised {text} on rank {rank}, so this step is "
                "incomplete"
            )


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8) if flat.numel() else flat.to(torch.uint8)


def _typed_like(memory: Tensor, like: Tensor) -> Tensor:
    return memory.view(like.dtype) if memory.numel() else memory.to(like.dtype)
