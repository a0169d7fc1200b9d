"""The updates that are due, and the chunks in which they are stepped."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._classes.pinned import Region
from offstep._params.bound import BoundParam


class HostGradient(NamedTuple):
    """This rank's part of a gradient that the engine has summed or reduced."""

    region: Region
    dtype: torch.dtype


class Due(NamedTuple):
    """One parameter's update. With neither kind of gradient, its gradient is zero."""

    bound: BoundParam
    scale: float
    gradient: Tensor | None
    on_host: HostGradient | None
    stream: Any  # whose work so far may make the gradient, or read the weights


Chunk = list[Due]  # of one group, device and type


def size_of(params: Iterable[BoundParam]) -> int:
    """As fp32, in which they are stepped."""
    return 4 * sum(bound.form.shape.numel() for bound in params)


def chunks_of(dues: Iterable[Due], most_bytes: int) -> list[Chunk]:
    """In the order of their first members. Only a tensor that is alone may exceed the limit."""
    chunks: list[Chunk] = []
    unfilled: dict[object, tuple[Chunk, int]] = {}
    for due in dues:
        size, kind = size_of([due.bound]), (due.bound.group, due.bound.form[:2])
        chunk, used = unfilled.get(kind, ([], 0))
        if not chunk or used + size > most_bytes:
            chunks.append(chunk := [])
            used = 0
        chunk.append(due)
        if size < most_bytes:  # a large tensor does not part the small ones around it
            unfilled[kind] = chunk, used + size
    return chunks


def smallest_first(chunks: list[Chunk]) -> list[Chunk]:
    """Each copy down is then shorter than the copy up beside it, so the link never waits."""
    return sorted(chunks, key=lambda chunk: size_of(due.bound for due in chunk))
