"""Parameters that are already sharded, as FSDP2's are."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._torch import cuda


def is_dtensor(tensor: Any) -> bool:
    """Without importing DTensor, which is slow, and has moved between versions."""
    return "_local_tensor" in getattr(type(tensor), "__slots__", ())


def local_of(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def sharded_like(param: Any, local: Tensor) -> Tensor:
    """`local` as this rank's part of a tensor like `param`. from_local would move it to the GPU."""
    if not is_dtensor(param):
        return local
    spec = param._spec
    if local.dtype != param.dtype:
        meta = spec.tensor_meta._replace(dtype=local.dtype)
        spec = type(spec)(spec.mesh, spec.placements, tensor_meta=meta)
    whole: Tensor = type(param)(local, spec, requires_grad=False)
    return whole


def as_byte_pairs(param: Any, local: Tensor) -> Tensor:
    """A shard of int16, which neither NCCL nor gloo carries, as a DTensor of bytes."""
    spec = param._spec
    meta = spec.tensor_meta._replace(
        shape=torch.Size([*param.shape, 2]),
        stride=(*(2 * stride for stride in param.stride()), 1),
        dtype=torch.uint8,
    )
    pairs = local.unsqueeze(-1).view(torch.uint8)
    spec = type(spec)(spec.mesh, spec.placements, tensor_meta=meta)
    whole: Tensor = type(param)(pairs, spec, requires_grad=False)
    return whole


def from_byte_pairs(value: Any, param: Any) -> Any:
    """Undoes that, for a shard or for the whole. Any other value stays as it is."""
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
    local: Tensor = gradient._local_tensor
    cuda.await_offloaded_gradient(param.device_mesh.device_type, local)
    return local


class Shard(NamedTuple):
    first: int  # of the local elements, among all
    layout: str  # empty if that counts in the whole tensor's own order


def shard_of(param: Any, name: str) -> Shard:
    mesh, local = param.device_mesh, param._local_tensor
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
