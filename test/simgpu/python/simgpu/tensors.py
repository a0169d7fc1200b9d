"""CPU tensors that stand for device tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simgpu import native

CPU = torch.device("cpu")


def alias(tensor: Tensor) -> Tensor:
    """A CPU tensor on the bytes behind a device tensor. Like a kernel, it keeps nothing alive."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    address = native.contents(storage.data_ptr(), storage.nbytes())
    if not address:
        raise RuntimeError("CUDA error: an illegal memory access: a tensor has no device memory")
    host = torch._C._construct_storage_from_data_pointer(address, CPU, storage.nbytes())
    made = torch.empty(0, dtype=tensor.dtype, device=CPU)
    made.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_neg() or tensor.is_conj():
        torch._C._set_neg(made, tensor.is_neg())
        torch._C._set_conj(made, tensor.is_conj())
    return made


def scratch_like(tensor: Tensor) -> Tensor:
    """Zeros on the CPU, with the same strides."""
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    made.untyped_storage().fill_(0)
    return made


# PyTorch's pytree does the same as these two, in several times the time of a small kernel.
def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(function, item) for item in value)
    return function(value)
