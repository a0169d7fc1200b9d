"""The options of attach() and install()."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from offstep._native.engine import Engine
from offstep._options import Options, flag, native_group

_DEFAULTS = {
    "master_weights": False,
    "moments": None,
    "max_grad_norm": None,
    "skip_nonfinite": None,
    "offload_gradients": False,
    "step_in_backward": False,
    "transfer": "auto",
    "threads": None,
    "bucket_bytes": None,
}
_NAMES = (*_DEFAULTS, "seed", "shard", "overlap_forward")


class Settings:
    def __init__(self, given: dict[str, Any], takes_all: bool) -> None:
        """With `takes_all`, an optimizer that is not AdamW is an error."""
        if unknown := [name for name in given if name not in _NAMES]:
            raise TypeError(
                f"offstep: there is no option {unknown[0]!r}; there are {', '.join(_NAMES)}. "
                "Hyperparameters come from the trainer's own optimizer"
            )
        self.given, self.takes_all = given, takes_all
        self.shard = flag("shard", given.get("shard", False))
        self.overlap_forward = flag("overlap_forward", given.get("overlap_forward", False))
        self.seed = given.get("seed", 0)
        example = {"lr": 0, "betas": (0, 0), "eps": 0, "weight_decay": 0, "seed": self.seed}
        native_group({**example, "amsgrad": False, "maximize": False}, 0)
        self.options = self.over(Options(**_DEFAULTS, reduce_gradients=True))  # type: ignore[arg-type]
        with contextlib.closing(Engine(self.options)):  # which checks their ranges
            pass

    def over(self, options: Options) -> Options:
        return dataclasses.replace(
            options, **{k: v for k, v in self.given.items() if k in _DEFAULTS}
        )

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.given.items())
