"""Which tensors offstep can step, and how it sees their memory."""

from __future__ import annotations

import torch
from torch import Tensor

from offstep._native import abi

DTYPES = {torch.bfloat16: abi.BF16, torch.float16: abi.FP16, torch.float32: abi.FP32}

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def is_plain(tensor: Tensor) -> bool:
    """False for wrappers, such as DTensor, whose data is not where they point."""
    return type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH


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
    """Its shards look like whole tensors, so they would be sliced, or their norm taken alone."""
    if getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False):
        raise TypeError(
            f"offstep: {name} belongs to FullyShardedDataParallel. Use FSDP2's fully_shard"
        )


def require_steppable(tensor: Tensor, name: str) -> None:
    refuse_fsdp1(tensor, name)
    require_floating(tensor, name)
    require_real_device(tensor, name)
    if not is_plain(tensor):
        raise TypeError(f"offstep: {name} is a {type(tensor).__name__}, which is not supported")
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"offstep: {name} is {tensor.dtype}; it must be bfloat16, float16 or float32"
        )
    if not _fills_its_memory(tensor) or tensor.is_neg():
        raise ValueError(
            f"offstep: {name} has gaps or repeats in memory (strides {tensor.stride()}). "
            "Give it its own storage: p.data = p.data.contiguous()"
        )


def realign(param: Tensor) -> None:
    """Weights that are mapped from a safetensors file can start at any byte."""
    if is_plain(param) and param.data_ptr() % param.element_size():
        param.data = param.data.clone()


def _fills_its_memory(tensor: Tensor) -> bool:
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


def require_gradient_of(param: Tensor, gradient: Tensor, name: str) -> None:
    if gradient.layout != torch.strided:
        raise TypeError(f"offstep: the gradient of {name} is sparse; use sparse=False")
    if not is_plain(gradient):
        raise TypeError(
            f"offstep: the gradient of {name} is a {type(gradient).__name__}, which this "
            "optimizer cannot read. If another optimizer offloads it, close() that one"
        )
    found = (gradient.dtype, gradient.device, gradient.shape)
    if found != (param.dtype, param.device, param.shape):
        raise TypeError(
            f"offstep: {name} is {param.dtype} on {param.device}, but its gradient is "
            f"{gradient.dtype} on {gradient.device}, with shape {tuple(gradient.shape)}"
        )


def laid_out_like(param: Tensor, gradient: Tensor) -> Tensor:
    """The gradient, or a copy of it, with its elements in the same order as the parameter's."""
    same_order = gradient.stride() == param.stride() or (
        gradient.is_contiguous() and param.is_contiguous()
    )
    # Lazily negated and lazily zero tensors do not hold their values.
    if same_order and not gradient.is_neg() and not gradient._is_zerotensor():
        return gradient
    return torch.empty_like(param, requires_grad=False).copy_(gradient.detach())


def address_of_gradient(gradient: Tensor) -> int:
    """An empty tensor has no address, but to the engine null means that there is no gradient."""
    if address := gradient.data_ptr():
        return address
    if gradient.numel() > 0:
        raise ValueError("offstep: a gradient's storage has been freed")
    return 64


if torch.__version__ >= "2.5":

    def mark_written(params: list[Tensor]) -> None:
        """Makes autograd refuse a graph that saved these weights before the step."""
        torch.autograd.graph.increment_version(params)

else:

    def mark_written(params: list[Tensor]) -> None:
        for param in params:
            torch.autograd.graph.increment_version(param)
