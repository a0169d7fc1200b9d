"""Checks the types of arguments, and converts them for the engine, which checks their ranges."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

from offstep._native import abi

_MOMENTS = {None: abi.DEFAULT, "bf16": abi.BF16, "fp32": abi.FP32, "int8": abi.INT8}


def number(name: str, value: Any) -> float:
    """Takes a one-element tensor too."""
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"offstep: {name} must be one number, not {value!r}")


def norm_limit(name: str, value: Any) -> float:
    limit = number(name, value)
    if not limit > 0:
        raise ValueError(f"offstep: {name} must be positive, not {value!r}")
    return limit


def _whole_number(name: str, value: Any, least: int, bits: int) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"offstep: {name} must be a whole number, not {value!r}") from None
    if not least <= whole < 2**bits:
        raise ValueError(
            f"offstep: {name} must be at least {least} and below 2**{bits}, not {value}"
        )
    return whole


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"offstep: {name} must be True or False, not {value!r}")
    return bool(value)


def _choice(name: str, value: Any, choices: dict[Any, int]) -> int:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"offstep: {name} must be one of {list(choices)}, not {value!r}")
    return choices[value]


def native_group(group: dict[str, Any], index: int) -> abi.Group:
    try:
        betas = group["betas"]
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise ValueError(f"offstep: betas must be a pair of numbers, not {betas!r}")
        flag("amsgrad", group["amsgrad"])
        return abi.Group(
            lr=number("lr", group["lr"]),
            beta1=number("betas[0]", betas[0]),
            beta2=number("betas[1]", betas[1]),
            eps=number("eps", group["eps"]),
            weight_decay=number("weight_decay", group["weight_decay"]),
            seed=_whole_number("seed", group.get("seed", 0), 0, 64),
            maximize=flag("maximize", group["maximize"]),
            l2_decay=not group.get("decoupled_weight_decay", True),
        )
    except KeyError as error:
        raise ValueError(f"offstep: parameter group {index} has no {error}") from None
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} (in parameter group {index})") from None


@dataclass(frozen=True)
class Options:
    """What holds for the whole optimizer, as opposed to one parameter group."""

    master_weights: bool
    moments: str | None
    max_grad_norm: float | None
    skip_nonfinite: bool | None
    offload_gradients: bool
    step_in_backward: bool
    transfer: str
    reduce_gradients: bool
    threads: int | None
    bucket_bytes: int | None

    def __post_init__(self) -> None:
        self.native_config()
        flag("reduce_gradients", self.reduce_gradients)
        if self.skip_nonfinite is not None:
            flag("skip_nonfinite", self.skip_nonfinite)
        if self.norm_limit < math.inf:
            self.refuse_in_backward("max_grad_norm")
        if self.skip_nonfinite:
            self.refuse_in_backward("skip_nonfinite")

    @property
    def norm_limit(self) -> float:
        if self.max_grad_norm is None:
            return math.inf
        return norm_limit("max_grad_norm", self.max_grad_norm)

    @property
    def offloads(self) -> bool:
        return self.offload_gradients or self.step_in_backward

    @property
    def mode(self) -> str:
        return "step_in_backward" if self.step_in_backward else "offload_gradients"

    def refuse_in_backward(self, feature: str) -> None:
        if self.step_in_backward:
            raise ValueError(
                f"offstep: {feature} needs every gradient before any update, but step_in_backward "
                "updates each tensor as its own arrives. Use offload_gradients=True instead"
            )

    def native_config(self) -> abi.Config:
        config = abi.Config(
            master_weights=flag("master_weights", self.master_weights),
            moments=_choice("moments", self.moments, _MOMENTS),
            transfer=_choice("transfer", self.transfer, abi.TRANSFERS),
            offload_gradients=flag("offload_gradients", self.offload_gradients),
            step_in_backward=flag("step_in_backward", self.step_in_backward),
        )
        if self.threads is not None:
            config.threads = _whole_number("threads", self.threads, 1, 31)
        if self.bucket_bytes is not None:
            config.bucket_bytes = _whole_number("bucket_bytes", self.bucket_bytes, 1, 63)
        return config
