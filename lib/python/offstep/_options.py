"""Declares every option once. The constructor's checks, attach() and the launcher's flags follow.

Types are checked here. The engine checks ranges.
"""

import dataclasses
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from offstep._native import abi

_MOMENTS = {None: abi.DEFAULT, "bf16": abi.BF16, "fp32": abi.FP32, "int8": abi.INT8}
SIZE_UNIT = re.compile(r"(?:([kmgt])(i?))?b?", re.IGNORECASE)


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


def _decay(name: str, value: Any) -> float:
    decay = number(name, value)
    if not 0 <= decay < 1:
        raise ValueError(f"offstep: {name} must be at least 0 and below 1, not {value!r}")
    return max(decay, math.ulp(0))  # to the engine, 0 means no average


def _whole_number(least: int, bits: int, name: str, value: Any) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"offstep: {name} must be a whole number, not {value!r}") from None
    if not least <= whole < 2**bits:
        raise ValueError(
            f"offstep: {name} must be at least {least} and below 2**{bits}, not {value}"
        )
    return whole


def size_in_bytes(name: str, value: Any) -> int:
    return _whole_number(0, 63, name, value)


def size(text: str) -> int:
    """Reads bytes as they are typed: 4096, 1.5GB, 4 GiB or 4g. A GB is 10^9, and a GiB 2^30."""
    if not (typed := re.fullmatch(rf"\s*(\d+\.?\d*)\s*{SIZE_UNIT.pattern}\s*", text, re.I)):
        return int(text)
    count, prefix, is_binary = typed.groups()
    if not prefix:
        return int(count)
    scale: int = (1024 if is_binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    return round(float(count) * scale)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"offstep: {name} must be True or False, not {value!r}")
    return bool(value)


def _choice(choices: dict[Any, int], name: str, value: Any) -> int:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"offstep: {name} must be one of {list(choices)}, not {value!r}")
    return choices[value]


def _option(default: Any, check: Callable[[str, Any], Any], kind: Any, meaning: str = "") -> Any:
    """`check` returns the value as the engine takes it, and `kind` reads it from a command line.
    An option with no `meaning` is the constructor's alone."""
    return dataclasses.field(
        default=default, metadata={"check": check, "kind": kind, "meaning": meaning}
    )


def _switch(meaning: str, default: bool | None = False) -> Any:
    return _option(default, flag, bool, meaning)


class _Checked:
    """A dataclass of options, which checks them when it is made."""

    def __post_init__(self) -> None:
        self.checked()

    def checked(self) -> dict[str, Any]:
        """The values as the engine takes them, but for those that are left at None."""
        return {
            field.name: field.metadata["check"](field.name, value)
            for field in dataclasses.fields(self)  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) is not None or field.default is not None
        }

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in arguments.items() if k in cls.__dataclass_fields__}  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Options(_Checked):
    """What holds for the whole optimizer, as opposed to one parameter group."""

    master_weights: bool = _switch("keep bf16 weights to fp32 precision")
    moments: str | None = _option(None, partial(_choice, _MOMENTS), str, "bf16, fp32 or int8")
    max_grad_norm: float | None = _option(None, norm_limit, float, "clip every step to this norm")
    skip_nonfinite: bool | None = _switch("skip a step whose gradients are not all finite", None)
    offload_gradients: bool = _switch("move each gradient to the host during backward")
    step_in_backward: bool = _switch("also step each tensor as its gradient arrives")
    clipping: str = _option(
        "exact", partial(_choice, abi.CLIPPINGS), str, "exact, or running for step_in_backward"
    )
    gpu_gradient_bytes: int | None = _option(
        None, size_in_bytes, size, "the most GPU memory for offloaded gradients, such as 4GB"
    )
    transfer: str = _option(
        "auto", partial(_choice, abi.TRANSFERS), str, "auto, stream or in_place"
    )
    reduce_gradients: bool = _option(True, flag, bool)
    threads: int | None = _option(None, partial(_whole_number, 1, 31), int, "the worker threads")
    bucket_bytes: int | None = _option(None, partial(_whole_number, 1, 63), size, "a copy's size")
    ema_decay: float | None = _option(None, _decay, float, "keep an average of the weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clipping == "running" and not self.step_in_backward:
            raise ValueError(
                'offstep: clipping="running" is an estimate, which only step_in_backward=True '
                "needs. Every other mode clips exactly"
            )
        if self.norm_limit < math.inf:
            self.require_clipping("max_grad_norm")
        if self.skip_nonfinite:
            self.require_all_gradients("skip_nonfinite")

    @property
    def norm_limit(self) -> float:
        return math.inf if self.max_grad_norm is None else float(self.max_grad_norm)

    def require_clipping(self, feature: str) -> None:
        if self.clipping != "running":
            self.require_all_gradients(feature, ', or clipping="running" to clip by an estimate')

    def require_all_gradients(self, feature: str, other_remedy: str = "") -> None:
        if self.step_in_backward:
            raise ValueError(
                f"offstep: {feature} needs every gradient before any update, but step_in_backward "
                "updates each tensor as its own arrives. Use offload_gradients=True instead"
                + other_remedy
            )

    def native_config(self) -> abi.Config:
        known = {k: v for k, v in self.checked().items() if hasattr(abi.Config, k)}
        return abi.Config(**known, measure_waits=True)


@dataclass(frozen=True)
class TrainerOptions(_Checked):
    """What attach() and install() take as well, since their user calls no constructor."""

    seed: int = _option(0, partial(_whole_number, 0, 64), int, "seeds stochastic rounding")
    shard: bool = _switch("slice the state over the ranks")
    overlap_forward: bool = _switch("start forward while the step is still running")
    page: bool = _switch("page each model that moves to a GPU, and leave its weights on the host")
    page_activations: bool = _switch("also keep the tensors saved for backward on the host")
    any_optimizer: bool = _switch("also take over optimizers other than torch.optim.AdamW")


DROP_IN_OPTIONS = {
    field.name: field.metadata
    for field in (*dataclasses.fields(Options), *dataclasses.fields(TrainerOptions))
    if field.metadata["meaning"]
}
