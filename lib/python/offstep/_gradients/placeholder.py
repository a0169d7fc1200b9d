"""What .grad is once the gradient has left the device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offstep._gradients.host_sum import HostSum
from offstep._torch import cuda
from offstep._torch.optim import called_by_torchs_clip
from offstep._torch.proxy import ProxyTensor
from offstep._torch.tensors import allow_in_foreach, leaves_of, norm_each, scale_each, unscale_each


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


class _ClipFactor:
    """Reading a number from a GPU waits for it, and torch's clip_grad_norm_ may multiply each
    gradient in turn by the same one. Other code could edit its factor unseen between two uses."""

    _last: tuple[weakref.ref[Tensor], float] | None = None

    @classmethod
    def read(cls, factor: Tensor) -> float:
        if (last := cls._last) is None or last[0]() is not factor:
            cls._last = last = (weakref.ref(factor), float(factor))
        return last[1]


def _scalar(value: Any) -> float | None:
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        return None
    return _ClipFactor.read(value) if value.is_cuda and called_by_torchs_clip() else float(value)


def _on_device(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """torch.tensor(device=...) would wait for the GPU. CUDA reads unpinned memory at the call."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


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
    return _on_device(host_sum.norm(), dtype, source.device)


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


def _multiply_each(tensors: list[Tensor], factor: Any) -> None:
    """Gradients that have stayed on the device still take one kernel between them."""
    plain = [x for x in tensors if not isinstance(x, ProxyTensor)]
    if plain and not isinstance(factor, list | ProxyTensor):
        scale_each(plain, factor)
        tensors = [x for x in tensors if isinstance(x, ProxyTensor)]
    _scale_each(Tensor.mul_)(tensors, factor)


def _norm_of_each(tensors: list[Tensor], order: Any = 2, dtype: torch.dtype | None = None) -> Any:
    """The sums' norms go to the device in one copy, and plain tensors' take one kernel."""
    plain = [x for x in tensors if not isinstance(x, ProxyTensor)]
    norms = dict(zip(map(id, plain), norm_each(plain, order, dtype) if plain else (), strict=True))
    alike: dict[tuple[torch.dtype, torch.device], dict[int, float]] = {}
    for x in tensors:
        if order == 2 and (host_sum := _sum_of(x)):
            alike.setdefault((dtype or x.dtype, x.device), {})[id(x)] = host_sum.norm()
        elif id(x) not in norms:
            norms[id(x)] = torch.linalg.vector_norm(x, order, dtype=dtype)
    for kind, found in alike.items():
        norms.update(zip(found, _on_device(list(found.values()), *kind).unbind(), strict=True))
    return [norms[id(x)] for x in tensors]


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
    "_foreach_mul_": _multiply_each,
    "_foreach_div_": _scale_each(Tensor.div_),
    "_foreach_zero_": _for_each(Tensor.zero_),
    "_foreach_norm": _norm_of_each,
}
