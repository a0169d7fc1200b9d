"""Other offloading and sharding optimizers' constructors, so that only the import changes.

Each is an offstep.AdamW. An option that it cannot honour raises.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from offstep._dropin.left_alone import TORCH_ADAMW
from offstep._optim.adamw import AdamW

__all__ = [
    "AnyPrecisionAdamW",
    "CPUOffloadOptimizer",
    "DeepSpeedCPUAdam",
    "ZeroRedundancyOptimizer",
]


def _cannot(what: str) -> ValueError:
    return ValueError(f"offstep: {what} is not supported")


def _as_groups(params: Iterable[Any]) -> list[dict[str, Any]]:
    if isinstance(params, torch.Tensor):
        raise TypeError("offstep: params must be an iterable of tensors or dicts, not a tensor")
    listed = list(params)
    return listed if not listed or isinstance(listed[0], dict) else [{"params": listed}]


class _AdamOrAdamW(AdamW):
    """Applies weight decay as AdamW does or, if it is not `decoupled`, as Adam does."""

    def __init__(self, params: Iterable[Any], decoupled: bool, **options: Any) -> None:
        groups = _as_groups(params)
        for group in groups if not decoupled else ():
            group.setdefault("decoupled_weight_decay", False)
        super().__init__(groups, **options)
        if not decoupled:
            self.defaults["decoupled_weight_decay"] = False


def _arguments_of(optimizer_class: Any, given: dict[str, Any]) -> dict[str, Any]:
    if optimizer_class in (TORCH_ADAMW, torch.optim.AdamW, AdamW):
        return {"decoupled": True, **given}
    if optimizer_class is not torch.optim.Adam:
        raise _cannot(f"optimizer_class={optimizer_class!r}, which is neither AdamW nor Adam,")
    return {"decoupled": given.pop("decoupled_weight_decay", False), "weight_decay": 0, **given}


class CPUOffloadOptimizer(_AdamOrAdamW):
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
        arguments = _arguments_of(optimizer_class, kwargs)
        super().__init__(params, offload_gradients=offload_gradients, **arguments)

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


class ZeroRedundancyOptimizer(_AdamOrAdamW):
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
        super().__init__(
            params,
            process_group=process_group or torch.distributed.group.WORLD,
            reduce_gradients=False,
            **_arguments_of(optimizer_class, defaults),
        )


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
        params = _as_groups(params)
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
