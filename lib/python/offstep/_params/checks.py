"""Which tensors offstep can step, and how it sees their memory."""

import torch
from torch import Tensor

from offstep._native import abi
from offstep._paging.tensor import copied_into, paged_weight_of
from offstep._torch.fsdp import is_fsdp1

DTYPES = {torch.bfloat16: abi.BF16, torch.float16: abi.FP16, torch.float32: abi.FP32}

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def is_plain(tensor: Tensor | None) -> bool:
    """False for wrappers, such as DTensor, whose data is not where they point."""
    return getattr(type(tensor), "__torch_dispatch__", _PLAIN_DISPATCH) is _PLAIN_DISPATCH


def require_floating(tensor: Tensor, name: str) -> None:
    """The checks that moving or wrapping the model cannot change."""
    if tensor.layout != torch.strided:
        raise TypeError(f"offstep: {name} is sparse ({tensor.layout}); it must be dense")
    if not tensor.is_floating_point():
        kind = "complex" if tensor.is_complex() else "an integer tensor"
        raise TypeError(
            f"offstep: {name} is {kind} ({tensor.dtype}). Leave it out of the optimizer"
        )


def require_real_device(tensor: Tensor, name: str) -> None:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"offstep: {name} is on the {tensor.device.type} device; "
            "it must be on the CPU or a CUDA GPU when training starts"
        )


def refuse_fsdp1(tensor: Tensor, name: str) -> None:
    """Its shards would be sliced again, or their norm taken alone."""
    if is_fsdp1(tensor):
        raise TypeError(
            f"offstep: {name} belongs to FullyShardedDataParallel. Use FSDP2's fully_shard"
        )


def require_steppable(tensor: Tensor, name: str) -> None:
    refuse_fsdp1(tensor, name)
    require_floating(tensor, name)
    require_real_device(tensor, name)
    if not (is_plain(tensor) or paged_weight_of(tensor)):
        raise TypeError(f"offstep: {name} is a {type(tensor).__name__}, which is not supported")
    if (paged := paged_weight_of(tensor)) and tensor.storage_offset():
        raise ValueError(
            f"offstep: {name} is a part of the paged weight {paged.name}. Give it its own memory: "
            "p.data = p.data.clone()"
        )
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"offstep: {name} is {tensor.dtype}; it must be bfloat16, float16 or float32"
        )
    if not fills_its_memory(tensor) or tensor.is_neg():
        raise ValueError(
            f"offstep: {name} has gaps or repeats in memory (strides {tensor.stride()}). "
            "Give it its own storage: p.data = p.data.contiguous()"
        )


def realign(param: Tensor) -> None:
    """Weights that are mapped from a safetensors file can start at any byte. Paged ones that
    have stayed in their file get memory that can be pinned."""
    if (paged := paged_weight_of(param)) and paged.is_mapped:
        param.data = copied_into(paged.owner, paged.name, param.on_host())  # type: ignore[attr-defined]
    if is_plain(param) and param.data_ptr() % param.element_size():
        param.data = param.data.clone()


def fills_its_memory(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return tensor.numel() == 0
        expected *= size
    return True


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, from the one whose elements lie furthest apart."""
    dimensions = list(range(tensor.ndim))
    return dimensions if tensor.is_contiguous() else sorted(dimensions, key=tensor.stride)[::-1]


def as_flat(tensor: Tensor) -> Tensor:
    """The elements of a steppable tensor, in the order that they lie in memory."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def address_of_gradient(gradient: Tensor) -> int:
    """An empty tensor has no address, but to the engine null means that there is no gradient."""
    if address := gradient.data_ptr():
        return address
    if gradient.numel() > 0:
        raise ValueError("offstep: a gradient's storage has been freed")
    return 64
