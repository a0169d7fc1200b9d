"""Divides gpu_gradient_bytes between gradients on their way to the host, and sums that stay."""

from collections.abc import Collection, Container

import torch

from offstep._params.bound import BoundParam

# Beside the largest gradient, this many buckets keep the link busy while the next one is made.
_HELD_BUCKETS = 8


def _sum_bytes(bound: BoundParam) -> int:
    return 4 * bound.form.shape.numel()


def _spread(params: list[BoundParam], room: int) -> set[BoundParam]:
    """Takes them evenly from all depths, so that the link's work is spread over all of backward."""
    share = room / max(1, sum(map(_sum_bytes, params)))
    chosen, credit = set(), 0.0
    for bound in params:
        credit += share * _sum_bytes(bound)
        if _sum_bytes(bound) <= min(credit, room):
            chosen.add(bound)
            credit -= _sum_bytes(bound)
            room -= _sum_bytes(bound)
    for bound in params:
        if bound not in chosen and _sum_bytes(bound) <= room:
            chosen.add(bound)
            room -= _sum_bytes(bound)
    return chosen


class Budget:
    """How much of the device the gradients of these parameters may take."""

    def __init__(
        self,
        params: Collection[BoundParam],
        streamed: Container[BoundParam],
        given_bytes: int | None,
        bucket_bytes: int,
    ) -> None:
        self.param_count = len(params)
        sizes = (x.form.shape.numel() * x.form.dtype.itemsize for x in params if x.local.is_cuda)
        largest = max(sizes, default=0)
        needed = 2 * largest + _HELD_BUCKETS * bucket_bytes
        # For all that is not a sum, and for the part of it that backward has finished making.
        self.passing_bytes = needed if given_bytes is None else min(needed, given_bytes)
        self.held_bytes = max(0, self.passing_bytes - largest)
        # An fp16 sum could overflow on its way to the host, and the ranks reduce every backward.
        can_stay = [
            x
            for x in params
            if (x in streamed or ((x.paged or x.is_external) and x.local.is_cuda))
            and x.form.dtype != torch.float16
            and not (x.sliced or x.shard)
        ]
        spare = (given_bytes or 0) - needed
        self.sums_that_stay = _spread(can_stay, spare) if spare > 0 else set()
