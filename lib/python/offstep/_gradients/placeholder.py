"""What .grad is once the gradient has left the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offstep._gradients.host_sum import HostSum
from offstep._torch import cuda
from offstep._torch.proxy import ProxyTensor
from offstep._torch.tensors import allow_in_foreach, leaves_of, unscale_each


class OffloadedGradient(ProxyTensor):
    """Stands in `.grad` for a sum on the host. What training does to every gradient is done there,
    and anything else on a copy."""

    backing: HostSum

    @property
    def is_whole(self) -> bool:
        """Whether it shows the sum as `.grad` does, and is no other view of it."""
        layout = (self.dtype, self.device, self.shape, self.stride())
        return layout == self.backing.form and not self.storage_offset()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        name = f"the gradient of {self.backing.name}, held on the host by offstep"
        try:
            return f"<{name}: {self.loaded()!r}>"
        except RuntimeError:
            return f"<{name}>"

    def assign(self, value: Tensor) -> None:
        # p.grad.data *= x ends by assigning what it changed.
        same = isinstance(value, OffloadedGradient) and value.backing is self.backing
        if not (same and value.is_whole) and not self.backing.replace(self, value):  # type: ignore[attr-defined]
            raise self.backing.refusal("assigning to .data")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, str(func.overloadpacket).removeprefix("aten.")
        if name in ("detach", "alias"):
            return cls(args[0].backing, args[0], args[0].device, args[0].storage_offset())
        if not args or not isinstance(first := args[0], cls):
            first = next(x for x in leaves_of((args, kwargs)) if isinstance(x, cls))
        cuda.refuse_capture(f"with {first.backing.mode}=True, any use of a gradient", [first])
        result = _ON_THE_HOST[name](*args, **kwargs) if name in _ON_THE_HOST else NotImplemented
        if result is NotImplemented:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return result


allow_in_foreach(OffloadedGradient)  # so that torch's clip_grad_norm_ waits for the GPU only once


def _sum_of(tensor: Any) -> HostSum | None:
    """The engine's sum, if the tensor stands for the whole of one."""
    is_sum = isinstance(tensor, OffloadedGradient) and tensor.is_whole and tensor.backing.is_current
    return tensor.backing if is_sum else None


def _scalar(value: Any) -> float | None:
    return None if isinstance(value, Tensor) and value.numel() != 1 else float(value)


def _add(target: Tensor, other: Any, alpha: float = 1) -> Any:
    if not (host_sum := _sum_of(target)) or not isinstance(other, Tensor):
        return NotImplemented
    if isinstance(other, ProxyTensor):
        other = other.clone()
    if other.layout == torch.strided:
        other = (other if alpha == 1 else other * alpha).to(target.device, target.dtype)
        other = other.expand(target.shape)
    host_sum.add(other)
    return target


def _multiply(target: Tensor, other: Any) -> Any:
    if not (host_sum := _sum_of(target)) or (factor := _scalar(other)) is None:
        return NotImplemented
    host_sum.call("scale_sum", factor)
    return target


def _divide(target: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    if not _sum_of(target) or (divisor := _scalar(other)) is None or rounding_mode is not None:
        return NotImplemented
    return _multiply(target, 1 / divisor if divisor else math.copysign(math.inf, divisor))


def _fill(target: Tensor, value: Any = 0) -> Any:
    if not (host_sum := _sum_of(target)) or _scalar(value) != 0:
        return NotImplemented
    host_sum.call("reset_sum", True)
    return target


def _norm(
    source: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    dtype = options.pop("dtype", None) or source.dtype
    if not (host_sum := _sum_of(source)) or order not in (2, None) or dim or keepdim or options:
        return NotImplemented
    return torch.tensor(host_sum.norm(), dtype=dtype, device=source.device)


def _unscale(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    factor = float(inv_scale)
    for gradient in gradients:
        if host_sum := _sum_of(gradient):
            if not math.isfinite(host_sum.norm()):
                found_inf.fill_(1)
            host_sum.call("scale_sum", factor)
        elif isinstance(gradient, ProxyTensor):
            unscale_each([copy := gradient.loaded()], found_inf, inv_scale)
            gradient.copy_(copy)
        else:
            unscale_each([gradient], found_inf, inv_scale)


def _for_each(operation: Callable[..., Tensor]) -> Callable[..., None]:
    def apply(tensors: list[Tensor], *operands: Any, **options: Any) -> None:
        for i, tensor in enumerate(tensors):
            operation(tensor, *(x[i] if isinstance(x, list) else x for x in operands), **options)

    return apply


def _scale_each(operation: Callable[..., Tensor]) -> Callable[..., None]:
    def apply(tensors: list[Tensor], factor: Any) -> None:
        # Each read of a factor on the GPU would wait for the GPU.
        if isinstance(factor, Tensor) and (number := _scalar(factor)) is not None:
            factor = [number if isinstance(x, OffloadedGradient) else factor for x in tensors]
        _for_each(operation)(tensors, factor)

    return apply


def _norm_of_each(tensors: list[Tensor], order: Any = 2, dtype: torch.dtype | None = None) -> Any:
    """The norms go to the device in one copy, since each copy would wait for the GPU."""
    alike = len({(tensor.device, tensor.dtype) for tensor in tensors}) == 1
    sums = list(filter(None, map(_sum_of, tensors)))
    if not (alike and order == 2 and len(sums) == len(tensors)):
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    norms = [host_sum.norm() for host_sum in sums]
    return torch.tensor(norms, dtype=dtype or tensors[0].dtype, device=tensors[0].device).unbind()


# By name, so that an operator which PyTorch renames takes the slow way, and breaks no import.
_ON_THE_HOST: dict[str, Callable[..., Any]] = {
    "add_": _add,
    "mul_": _multiply,
    "div_": _divide,
    "zero_": _fill,
    "fill_": _fill,
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "record_stream": lambda *_: None,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_foreach_add_": _for_each(Tensor.add_),
    "_foreach_mul_": _scale_each(Tensor.mul_),
    "_foreach_div_": _scale_each(Tensor.div_),
    "_foreach_zero_": _for_each(Tensor.zero_),
    "_foreach_norm": _norm_of_each,
}
