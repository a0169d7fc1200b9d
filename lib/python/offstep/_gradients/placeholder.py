"""What .grad is once the gradient has left the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_leaves

from offstep._torch import cuda

aten = torch.ops.aten


class HostSum(Protocol):
    name: str
    mode: str

    def add(self, gradient: Tensor) -> None: ...
    def replace(self, placeholder: Tensor, gradient: Tensor) -> bool: ...
    def scale(self, factor: float) -> None: ...
    def zero(self) -> None: ...
    def norm(self) -> float: ...
    def read(self) -> Tensor: ...


class OffloadedGradient(Tensor):
    """Has no storage, and stands for a sum on the host. What it cannot do exactly, it refuses."""

    host_sum: HostSum

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, host_sum: HostSum) -> OffloadedGradient:
        made: OffloadedGradient = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=like.device
        )
        made.host_sum = host_sum
        return made

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<the gradient of {self.host_sum.name}, held on the host by offstep>"

    # These four go round __torch_dispatch__.
    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # p.grad.data *= x ends by assigning what it changed.
        same = isinstance(value, OffloadedGradient) and value.host_sum is self.host_sum
        if not same and not self.host_sum.replace(self, value):
            raise _refusal(self.host_sum, "assigning to .data")

    def data_ptr(self) -> int:
        raise _refusal(self.host_sum, "data_ptr()")

    def share_memory_(self) -> Any:
        raise _refusal(self.host_sum, "share_memory_()")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if cuda.is_capturing() and func.overloadpacket not in (aten.detach, aten.alias):
            used = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
            cuda.refuse_capture(f"with {used[0].host_sum.mode}=True, any use of a gradient", used)
        handler = _HANDLERS.get(func.overloadpacket)
        result = NotImplemented if handler is None else handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
        host_sum = next(x.host_sum for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        raise _refusal(host_sum, func)


# torch's clip_grad_norm_ then hands over all gradients at once, and so waits for the GPU once.
_foreach_supported_types.append(OffloadedGradient)  # type: ignore[arg-type]


def _refusal(host_sum: HostSum, operation: object) -> RuntimeError:
    return RuntimeError(
        f"offstep: with {host_sum.mode}=True the gradient of {host_sum.name} is on the host, "
        f"and {operation} is not supported on it. It can be added to, multiplied or divided in "
        "place by a scalar, zeroed, measured by the 2-norm, or copied out with clone(). "
        "With sharding, offstep averages it, so drop any all-reduce of your own. To train with "
        "another optimizer, close() this one first"
    )


def _scalar(value: Any) -> float | None:
    if isinstance(value, Tensor) and (value.numel() != 1 or isinstance(value, OffloadedGradient)):
        return None
    return float(value)


def _add(target: Tensor, other: Any, alpha: float = 1) -> Any:
    if not isinstance(target, OffloadedGradient) or not isinstance(other, Tensor):
        return NotImplemented
    if isinstance(other, OffloadedGradient):
        other = other.clone()
    if other.layout == torch.strided:
        other = (other if alpha == 1 else other * alpha).to(target.device, target.dtype)
        other = other.expand(target.shape)
    target.host_sum.add(other)
    return target


def _multiply(target: Tensor, other: Any) -> Any:
    factor = _scalar(other)
    if factor is None or not isinstance(target, OffloadedGradient):
        return NotImplemented
    target.host_sum.scale(factor)
    return target


def _divide(target: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    divisor = _scalar(other)
    if divisor is None or rounding_mode is not None:
        return NotImplemented
    return _multiply(target, 1 / divisor if divisor else math.copysign(math.inf, divisor))


def _fill(target: Tensor, value: Any = 0) -> Any:
    if _scalar(value) != 0 or not isinstance(target, OffloadedGradient):
        return NotImplemented
    target.host_sum.zero()
    return target


def _norm(
    source: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    dtype = options.pop("dtype", None) or source.dtype
    if order not in (2, None) or dim or keepdim or options:
        return NotImplemented
    assert isinstance(source, OffloadedGradient)
    return torch.tensor(source.host_sum.norm(), dtype=dtype, device=source.device)


def _copy_out(source: OffloadedGradient, **options: Any) -> Tensor:
    device = options.get("device") or source.device
    return source.host_sum.read().to(device, options.get("dtype") or source.dtype)


def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if isinstance(target, OffloadedGradient) or not isinstance(source, OffloadedGradient):
        return NotImplemented
    return target.copy_(source.host_sum.read())


def _unscale(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    factor = float(inv_scale)
    for gradient in gradients:
        if isinstance(gradient, OffloadedGradient):
            if not math.isfinite(gradient.host_sum.norm()):
                found_inf.fill_(1)
            gradient.host_sum.scale(factor)
        else:
            torch._amp_foreach_non_finite_check_and_unscale_([gradient], found_inf, inv_scale)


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
    sums = [tensor.host_sum for tensor in tensors if isinstance(tensor, OffloadedGradient)]
    if not (alike and order == 2 and len(sums) == len(tensors)):
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    norms = [host_sum.norm() for host_sum in sums]
    return torch.tensor(norms, dtype=dtype or tensors[0].dtype, device=tensors[0].device).unbind()


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.add_: _add,
    aten.mul_: _multiply,
    aten.div_: _divide,
    aten.zero_: _fill,
    aten.fill_: _fill,
    aten.detach: lambda source: OffloadedGradient(source, source.host_sum),
    aten.alias: lambda source: OffloadedGradient(source, source.host_sum),
    aten.linalg_vector_norm: _norm,
    aten.norm: _norm,
    aten.clone: _copy_out,
    aten._to_copy: _copy_out,
    aten.copy_: _copy_into,
    aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
    aten._foreach_add_: _for_each(Tensor.add_),
    aten._foreach_mul_: _scale_each(Tensor.mul_),
    aten._foreach_div_: _scale_each(Tensor.div_),
    aten._foreach_zero_: _for_each(Tensor.zero_),
    aten._foreach_norm: _norm_of_each,
}
