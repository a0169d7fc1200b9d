"""What .grad is once the gradient has left the device."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offstep._params.bound import BoundParam
from offstep._params.checks import as_flat
from offstep._torch import cuda
from offstep._torch.tensors import StoragelessTensor, allow_in_foreach, leaves_of, unscale_each


class HostSum:
    """One parameter's summed gradient on the host, as its placeholder reaches it.

    It holds nothing strongly: a cycle through .grad is one that the garbage collector cannot see.
    """

    def __init__(self, offloaded: Any, bound: BoundParam) -> None:
        self.name, self.mode = bound.name, offloaded.name
        self._offloaded, self._bound = weakref.ref(offloaded), weakref.ref(bound)

    def _find(self) -> tuple[Any, BoundParam]:
        offloaded, bound = self._offloaded(), self._bound()
        if not (offloaded and bound and offloaded.sums.get(bound) is self):
            raise RuntimeError(
                f"offstep: with {self.mode}=True, this earlier gradient of {self.name} is gone. "
                "To keep a gradient, clone() it"
            )
        return offloaded, bound

    def call(self, name: str, *arguments: Any) -> None:
        offloaded, bound = self._find()
        offloaded.engine.call(name, bound.index, *arguments)

    def add(self, gradient: Tensor) -> None:
        offloaded, bound = self._find()
        offloaded.add(bound, bound.readable(gradient))

    def replace(self, placeholder: Tensor, gradient: Tensor) -> bool:
        offloaded, bound = self._find()
        if is_current := bound.param.grad is placeholder:
            offloaded.forget(bound)
            bound.param.grad = gradient
        return is_current

    def norm(self) -> float:
        self.call("sum_norm", norm := ctypes.c_double())
        return norm.value

    def read(self) -> Tensor:
        values = torch.empty_like(self._find()[1].local, dtype=torch.float32, device="cpu")
        self.call("read_sum", as_flat(values).data_ptr())
        return values


class OffloadedGradient(StoragelessTensor):
    """Stands in `.grad` for a sum on the host. What it cannot do exactly, it refuses."""

    host_sum: HostSum

    def __new__(cls, like: Tensor, host_sum: HostSum) -> OffloadedGradient:
        made: OffloadedGradient = cls.with_layout(like, like.device)
        made.host_sum = host_sum
        return made

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<the gradient of {self.host_sum.name}, held on the host by offstep>"

    def assign(self, value: Tensor) -> None:
        # p.grad.data *= x ends by assigning what it changed.
        same = isinstance(value, OffloadedGradient) and value.host_sum is self.host_sum
        if not same and not self.host_sum.replace(self, value):
            raise _refusal(self.host_sum, "assigning to .data")

    def data_ptr(self) -> int:
        raise _refusal(self.host_sum, "data_ptr()")

    def share_memory_(self) -> Any:
        raise _refusal(self.host_sum, "share_memory_()")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, str(func.overloadpacket).removeprefix("aten.")
        if name in ("detach", "alias"):
            return cls(args[0], args[0].host_sum)
        if not isinstance(first := args[0], cls):
            first = next(x for x in leaves_of((args, kwargs)) if isinstance(x, cls))
        cuda.refuse_capture(f"with {first.host_sum.mode}=True, any use of a gradient", [first])
        result = _HANDLERS[name](*args, **kwargs) if name in _HANDLERS else NotImplemented
        if result is NotImplemented:
            raise _refusal(first.host_sum, func)
        return result


allow_in_foreach(OffloadedGradient)  # so that torch's clip_grad_norm_ waits for the GPU only once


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
    target.host_sum.call("scale_sum", factor)
    return target


def _divide(target: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    divisor = _scalar(other)
    if divisor is None or rounding_mode is not None:
        return NotImplemented
    return _multiply(target, 1 / divisor if divisor else math.copysign(math.inf, divisor))


def _fill(target: Tensor, value: Any = 0) -> Any:
    if _scalar(value) != 0 or not isinstance(target, OffloadedGradient):
        return NotImplemented
    target.host_sum.call("reset_sum", True)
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
            gradient.host_sum.call("scale_sum", factor)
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
    sums = [tensor.host_sum for tensor in tensors if isinstance(tensor, OffloadedGradient)]
    if not (alike and order == 2 and len(sums) == len(tensors)):
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    norms = [host_sum.norm() for host_sum in sums]
    return torch.tensor(norms, dtype=dtype or tensors[0].dtype, device=tensors[0].device).unbind()


# By name, so that an operator which PyTorch renames is refused, and breaks no import.
_HANDLERS: dict[str, Callable[..., Any]] = {
    "add_": _add,
    "mul_": _multiply,
    "div_": _divide,
    "zero_": _fill,
    "fill_": _fill,
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "clone": _copy_out,
    "_to_copy": _copy_out,
    "copy_": _copy_into,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_foreach_add_": _for_each(Tensor.add_),
    "_foreach_mul_": _scale_each(Tensor.mul_),
    "_foreach_div_": _scale_each(Tensor.div_),
    "_foreach_zero_": _for_each(Tensor.zero_),
    "_foreach_norm": _norm_of_each,
}
