"""How the CPU computes what a CUDA kernel would."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from simgpu.tensors import map_leaves

aten = torch.ops.aten
Compute = Callable[..., Any]
_NARROW = (torch.bfloat16, torch.float16)


def _accumulating_in_fp32(op: OpOverload) -> Compute:
    """As a GPU does. Most CPUs also take a hundred times as long over 16-bit products."""

    def compute(*args: Any, **kwargs: Any) -> Any:
        dtypes = {x.dtype for x in args if isinstance(x, Tensor)}
        if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _NARROW:
            return op(*args, **kwargs)
        results = op(*(x.float() if isinstance(x, Tensor) else x for x in args), **kwargs)
        return map_leaves(lambda x: x if x is None else x.to(dtype), results)

    return compute


def _with_output_type(op: OpOverload) -> Compute:
    """Only the GPU's products take an `out_dtype`."""

    def compute(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        *inputs, dtype = args
        result = op.overloadpacket.default(*(x.float() for x in inputs), **kwargs).to(dtype)
        return result if out is None else out.resize_as_(result).copy_(result)

    return compute


def _softmax(op: OpOverload) -> Compute:
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op: OpOverload) -> Compute:
    return lambda grad, output, dim, dtype: op(grad, output, dim, grad.dtype).to(dtype)


def _dropout(
    x: Tensor, p: float, train: bool | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    p = 0 if train is False else p
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _histogram(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only the GPU's kernel takes integers."""
    return torch.histc(x if x.is_floating_point() else x.double(), *args, **kwargs).to(x.dtype)


_PRODUCTS = "mm addmm bmm baddbmm mv addmv convolution convolution_backward"
_UNLIKE_CUDA: dict[OpOverload, Compute] = {
    aten.native_dropout.default: _dropout,
    aten.histc.default: _histogram,
    **{
        op: _with_output_type(op)
        for product in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
        for op in (product.dtype, product.dtype_out)
    },
    **{
        (op := getattr(aten, name).default): adapt(op)
        for names, adapt in [
            (_PRODUCTS, _accumulating_in_fp32),
            ("_softmax _log_softmax", _softmax),
            ("_softmax_backward_data _log_softmax_backward_data", _softmax_backward),
        ]
        for name in names.split()
    },
}


def _has_cpu_kernel(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"))


def takes_generator(op: OpOverload) -> bool:
    names = [argument.name for argument in op._schema.arguments]
    return "generator" in names or op is aten.native_dropout.default


def computation_of(op: OpOverload) -> Compute:
    if op in _UNLIKE_CUDA:
        return _UNLIKE_CUDA[op]
    if not _has_cpu_kernel(op):
        from torch._decomp import decomposition_table

        if op not in decomposition_table:
            raise NotImplementedError(f"simgpu: the CUDA kernel {op.name()} is not simulated")
        return decomposition_table[op]
    places = [
        i for i, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"
    ]

    def compute(*args: Any, **kwargs: Any) -> Any:
        # A number that PyTorch wrapped as a tensor arrives unwrapped, which most overloads refuse.
        unwrapped = any(isinstance(args[i], Number) for i in places if i < len(args))
        return (op.overloadpacket if unwrapped else op)(*args, **kwargs)

    return compute
