"""Whether anyone else can reach an object or a tensor's memory. Only reference counts tell."""

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def are_referenced_elsewhere(values: Iterable[Any], owners: int = 1) -> bool:
    """`values` must come straight from their owners, with no variable or list in between."""
    return max(map(sys.getrefcount, values), default=0) > owners + 1


def tensors_behind(*tensors: Tensor) -> int:
    """How many tensors these keep alive. A view holds its base."""
    return len({id(x) for x in [*tensors, *(view._base for view in tensors)] if x is not None})


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _read_use_count(storage: int) -> int:
    """Only the CUDA builds of early versions tell. In those versions it follows the vtable."""
    return ctypes.c_uint32.from_address(storage + 8).value


_use_count = getattr(torch._C, "_storage_Use_Count", _read_use_count)


def is_viewed_elsewhere(tensor: Tensor, known: int = 1) -> bool:
    """Whether the memory has more than `known` tensors, or is shared with another process."""
    storage = tensor.untyped_storage()
    return bool(
        _use_count(storage._cdata) > known + 1  # `storage` itself is one
        or sys.getrefcount(storage) > _STORAGE_REFERENCES
        or (tensor.is_cpu and storage.is_shared())
    )


def _storage_references(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage)


def _gradient_references(param: Any) -> tuple[int, int]:
    gradient = param.grad
    return gradient._use_count(), sys.getrefcount(gradient)


def _of_an_unshared_gradient() -> tuple[int, tuple[int, int]]:
    """These counts depend on the versions of Python and PyTorch."""
    param = torch.empty(1, device="cpu")
    param.grad = torch.empty(1, device="cpu")
    return _storage_references(param), _gradient_references(param)


_STORAGE_REFERENCES, _GRADIENT_REFERENCES = _of_an_unshared_gradient()


def is_gradient_referenced_elsewhere(param: Tensor) -> bool:
    """Whether Python or C++ code has the very tensor in `.grad`. The caller must not."""
    return _gradient_references(param) != _GRADIENT_REFERENCES
