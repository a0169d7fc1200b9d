"""The local tensor inside a DTensor. The public ways copy it, or move it to the mesh's device."""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.lru_cache(maxsize=64)  # a class is slow to say that it lacks an attribute
def _is_dtensor_class(kind: Any) -> bool:
    """Answers without importing DTensor, which is slow, and has moved between versions."""
    return "_local_tensor" in getattr(kind, "__slots__", ())


def is_dtensor(tensor: Any) -> bool:
    return _is_dtensor_class(tensor.__class__)


def local_of(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if _is_dtensor_class(tensor.__class__) else tensor
    return local


def local_bytes(tensor: Tensor) -> int:
    return local_of(tensor).numel() * tensor.element_size()


def _wrapped(param: Any, local: Tensor, **changes: Any) -> Tensor:
    spec = param._spec
    if changes or local.dtype != param.dtype:
        meta = spec.tensor_meta._replace(dtype=local.dtype, **changes)
        spec = type(spec)(spec.mesh, spec.placements, tensor_meta=meta)
    whole: Tensor = type(param)(local, spec, requires_grad=False)
    return whole


def sharded_like(param: Any, local: Tensor) -> Tensor:
    """Makes `local` this rank's part of a tensor that is sharded as `param` is, if it is."""
    return _wrapped(param, local) if is_dtensor(param) else local


def as_byte_pairs(param: Any, local: Tensor) -> Tensor:
    """Makes a shard of int16, which neither NCCL nor gloo carries, a DTensor of bytes."""
    shape, stride = torch.Size([*param.shape, 2]), (*(2 * x for x in param.stride()), 1)
    return _wrapped(param, local.unsqueeze(-1).view(torch.uint8), shape=shape, stride=stride)
