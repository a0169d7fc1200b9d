"""Parameters that are already sharded, as FSDP2's are."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._torch import cuda
from offstep._torch.dtensor import is_dtensor, local_of, sharded_like


def from_byte_pairs(value: Any, param: Any) -> Any:
    """Undoes as_byte_pairs, for a shard or for the whole. Any other value stays as it is."""
    if getattr(value, "dtype", None) != torch.uint8 or value.shape != (*param.shape, 2):
        return value
    local = local_of(value)
    words = local.contiguous().view(torch.int16) if local.numel() else local[..., :1].short()
    if not is_dtensor(value):
        return words.squeeze(-1)
    fits = is_dtensor(param) and is_sharded_like(param, value)
    return sharded_like(param, words.squeeze(-1)) if fits else value


def is_sharded_like(param: Any, other: Any) -> bool:
    return bool(
        is_dtensor(other)
        and other.placements == param.placements
        and other.device_mesh == param.device_mesh
    )


def local_gradient(param: Any, gradient: Any, name: str) -> Tensor:
    if not is_sharded_like(param, gradient):
        found = gradient.placements if is_dtensor(gradient) else "a plain tensor"
        raise TypeError(
            f"offstep: {name} is placed as {param.placements}, but its gradient as {found}. "
            "Redistribute the gradient before the step"
        )
    local = local_of(gradient)
    cuda.await_fsdps_copy_to_host(param.device_mesh.device_type, local)
    return local


class Shard(NamedTuple):
    """Where this rank's part of a sharded tensor lies in the whole."""

    first: int  # of the local elements, among all
    layout: str  # empty if that counts in the whole tensor's own order


def shard_of(param: Any, name: str) -> Shard:
    mesh, local = param.device_mesh, local_of(param)
    coordinate = mesh.get_coordinate()
    if coordinate is None or any(placement.is_partial() for placement in param.placements):
        raise ValueError(
            f"offstep: {name} is placed as {param.placements} on {mesh}; this rank must be on "
            "the mesh, and hold a shard or a copy"
        )
    cuts = [
        (placement, size, position)
        for placement, size, position in zip(param.placements, mesh.shape, coordinate, strict=True)
        if not placement.is_replicate() and size > 1
    ]
    by_rows = all(type(cut).__name__ == "Shard" and cut.dim == 0 for cut, _, _ in cuts)
    if by_rows and local.is_contiguous():
        first, rows = 0, param.shape[0] if cuts else 0
        for _, size, position in cuts:
            chunk = -(-rows // size)
            before = min(chunk * position, rows)
            first, rows = first + before, min(chunk, rows - before)
        return Shard(first * math.prod(param.shape[1:]), "")

    # Such a shard is no run of the whole, so the whole counts as the shards end to end.
    number, count = 0, 1
    for _, size, position in cuts:
        number, count = number * size + position, count * size
    if local.numel() * count != param.numel():
        raise ValueError(
            f"offstep: {name} is placed as {param.placements} in shards of unequal size, which is "
            "supported only along dimension 0"
        )
    layout = ", ".join(f"{cut} in {size}" for cut, size, _ in cuts)
    return Shard(number * local.numel(), f" cut by {layout}, with strides {list(local.stride())}")
