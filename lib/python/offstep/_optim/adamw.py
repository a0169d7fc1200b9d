"""The public optimizer with the vectorized step on the CPU."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from offstep._optim.base import HostOptimizer
from offstep._options import Options, TrainerOptions
from offstep._state.hyperparameters import normalize
from offstep._state.state_dict import DECOUPLED


class AdamW(HostOptimizer):
    """torch.optim.AdamW, with its state in host memory and its step on the CPU.

    The first seven arguments are torch's; `foreach` and `fused` are accepted and have no effect,
    and `capturable` and `differentiable` must be False.

    Args:
        master_weights: Keep bf16 weights to fp32 precision, and do not round them stochastically.
        moments: "bf16", "fp32" or "int8". By default, each parameter's type; always fp32 for fp16.
        max_grad_norm: Clip every step by the global 2-norm.
        skip_nonfinite: Skip a step whose gradients are not all finite. Default: when clipping.
        offload_gradients: Move each gradient to the host during backward, and sum it there.
        step_in_backward: Offload gradients, and step each tensor as its own arrives.
        clipping: "exact", or "running", which lets step_in_backward clip by an estimate of the
            norm. What is applied then stays within 1.25 times the limit.
        gpu_gradient_bytes: The most GPU memory that offloaded gradients may take. Whatever the
            copies do not need keeps sums there between micro-batches, in fp32.
        transfer: "auto" streams GPU tensors and updates host tensors in place; "stream" streams
            both; "in_place" refuses GPU tensors.
        process_group: Its ranks each hold and step a slice of the state, and start from rank 0's
            weights. Not needed for parameters that FSDP2 has sharded.
        reduce_gradients: Average the gradients over that group. False if DDP has done it.
        threads: By default OFFSTEP_THREADS, or else one for each core that the process may use.
        bucket_bytes: How many bytes are copied and stepped together. Default: 16 MiB.
        seed: Seeds stochastic rounding. Unless it is 0, it is kept in each parameter group.
        ema_decay: Keep an fp32 moving average of the weights on the host, for averaged_weights().
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        master_weights: bool = Options.master_weights,
        moments: str | None = Options.moments,
        max_grad_norm: float | None = Options.max_grad_norm,
        skip_nonfinite: bool | None = Options.skip_nonfinite,
        offload_gradients: bool = Options.offload_gradients,
        step_in_backward: bool = Options.step_in_backward,
        clipping: str = Options.clipping,
        gpu_gradient_bytes: int | None = Options.gpu_gradient_bytes,
        transfer: str = Options.transfer,
        process_group: Any = None,
        reduce_gradients: bool = Options.reduce_gradients,
        threads: int | None = Options.threads,
        bucket_bytes: int | None = Options.bucket_bytes,
        seed: int = TrainerOptions.seed,
        ema_decay: float | None = Options.ema_decay,
    ) -> None:
        if capturable or differentiable:
            name = "capturable" if capturable else "differentiable"
            raise ValueError(f"offstep: {name} must be False, since the step runs outside torch")
        options = Options(**Options.among(locals()))
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            # With just torch's keys, torch.distributed.checkpoint can move a run between the two.
            "foreach": foreach,
            "capturable": False,
            "differentiable": False,
            "fused": fused,
        }
        if DECOUPLED in inspect.signature(torch.optim.Adam).parameters:
            defaults[DECOUPLED] = True
        if seed != 0:
            defaults["seed"] = seed
        self._set_up(params, defaults, options, process_group)
        normalize(self.defaults)
