"""Other offloading and sharding optimizers' constructors, so that only the import changes.

Each is an offstep.AdamW. One that is given another class than AdamW or Adam is an offstep.Offloaded
too. An option that it cannot honour raises.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from offstep._classes.groups import known_class
from offstep._classes.wrapped import keywords_of
from offstep._optim.adamw import AdamW
from offstep._optim.offloaded import OUR_KEYWORDS, Offloaded, as_groups
from offstep._params.index import CLASS, TORCH_ADAMW, is_external

__all__ = [
    "AnyPrecisionAdamW",
    "CPUOffloadOptimizer",
    "DeepSpeedCPUAdam",
    "ZeroRedundancyOptimizer",
]


def _cannot(what: str) -> ValueError:
    return ValueError(f"offstep: {what} is not supported")


class _AdamOrAdamW(AdamW):
    """Applies weight decay as AdamW does or, if it is not `decoupled`, as Adam does."""

    def __init__(self, params: Iterable[Any], decoupled: bool, **options: Any) -> None:
        groups = as_groups(params)
        for group in groups if not decoupled else ():
            group.setdefault("decoupled_weight_decay", False)
        super().__init__(groups, **options)
        if not decoupled:
            self.defaults["decoupled_weight_decay"] = False


class _AnyClass(_AdamOrAdamW):
    """As in the originals, every keyword that the class knows is the class's."""

    def __init__(self, params: Iterable[Any], kind: Any, given: dict[str, Any], **own: Any) -> None:
        if is_external({CLASS: (kind := known_class(kind))}):
            ours = {key: given.pop(key) for key in given.keys() & OUR_KEYWORDS - keywords_of(kind)}
            self.__class__ = _offloading(type(self))
            Offloaded.__init__(self, params, kind, optimizer_kwargs=given, **ours, **own)  # type: ignore[arg-type]
        elif kind is TORCH_ADAMW:
            super().__init__(params, True, **given, **own)
        else:
            decoupled = given.pop("decoupled_weight_decay", False)
            super().__init__(params, decoupled, **{"weight_decay": 0, **given}, **own)


@functools.cache
def _offloading(wrapper: Any) -> Any:
    def reduce(self: Any, protocol: Any) -> Any:
        return (_blank, (wrapper,), *object.__reduce_ex__(self, protocol)[2:])

    # Its state dict is the original's, with no name of a class in it.
    members = {"__module__": wrapper.__module__, "__reduce_ex__": reduce, "_names_class": False}
    is_done = issubclass(wrapper, Offloaded)
    return wrapper if is_done else type(wrapper.__name__, (wrapper, Offloaded), members)


def _blank(wrapper: Any) -> Any:
    return object.__new__(_offloading(wrapper))


class CPUOffloadOptimizer(_AnyClass):
    """torchao's. `minimal_size` has no effect: small tensors are offloaded too, packed together."""

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: type[torch.optim.Optimizer] = TORCH_ADAMW,
        *,
        offload_gradients: bool = False,
        minimal_size: int = 4096,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, optimizer_class, kwargs, offload_gradients=offload_gradients)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._step(closure)
        if self._options.offload_gradients:  # torchao's users need not call zero_grad() then
            self.zero_grad()
        return loss


class DeepSpeedCPUAdam(_AdamOrAdamW):
    """DeepSpeed's. The parameters may also be on a GPU."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        moments = "fp32" if fp32_optimizer_states else None
        super().__init__(model_params, adamw_mode, amsgrad=amsgrad, moments=moments, **settings)
        self.defaults["bias_correction"] = bias_correction
        self._require_bias_correction()

    def _require_bias_correction(self) -> None:
        for group in self.param_groups:
            if not group.setdefault("bias_correction", self.defaults["bias_correction"]):
                raise _cannot("bias_correction=False")

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grad_scale: float = 1.0,
        bf16_copy: Any = None,
    ) -> Any:
        if bf16_copy is not None:
            raise _cannot("bf16_copy (pass the bf16 parameters to offstep.AdamW instead)")
        self._require_bias_correction()
        return self._step(closure, grad_scale)


class ZeroRedundancyOptimizer(_AnyClass):
    """PyTorch's, for use under DDP. `parameters_as_bucket_view` has no effect."""

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: type[torch.optim.Optimizer],
        process_group: Any = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if overlap_with_ddp:
            raise _cannot("overlap_with_ddp=True")
        if not torch.distributed.is_initialized():
            raise ValueError("offstep: call torch.distributed.init_process_group first")
        group = process_group or torch.distributed.group.WORLD
        super().__init__(
            params, optimizer_class, defaults, process_group=group, reduce_gradients=False
        )

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return self._step(closure or None, arguments=kwargs)

    @property
    def optim(self) -> "ZeroRedundancyOptimizer":
        """The original's local optimizer. Here that is itself, with this rank's state."""
        return self


class AnyPrecisionAdamW(AdamW):
    """llama-cookbook's. If either moment is to be fp32, both are."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        use_kahan_summation: bool = False,
        momentum_dtype: torch.dtype = torch.bfloat16,
        variance_dtype: torch.dtype = torch.bfloat16,
        compensation_buffer_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        dtypes = {
            "momentum_dtype": momentum_dtype,
            "variance_dtype": variance_dtype,
            "compensation_buffer_dtype": compensation_buffer_dtype,
        }
        for name, dtype in dtypes.items():
            if dtype not in (torch.bfloat16, torch.float32):
                raise _cannot(f"{name}={dtype}")
        params = as_groups(params)
        for name, value in {**dtypes, "use_kahan_summation": use_kahan_summation}.items():
            if any(group.get(name, value) != value for group in params):
                raise _cannot(f"a {name} that differs between parameter groups")
        moments = "fp32" if torch.float32 in (momentum_dtype, variance_dtype) else "bf16"
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            master_weights=use_kahan_summation,
            moments=moments,
        )
