"""The training loops whose iterations gpu-check measures, and `tools/dev bench iteration`
simulates. This needs no PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

PREFIX = "loop: "  # of a line that gives a loop's result
# With the names that `offload-bench plan` gives them. Every loop clips.
MODES: dict[str, dict[str, Any]] = {
    "plain": {},
    "offload_gradients": {"offload_gradients": True},
    "step_in_backward": {"step_in_backward": True, "clipping": "running"},
}


@dataclass(frozen=True)
class Loop:
    """How a user sets up training."""

    mode: str
    micro_batches: int = 1
    tokens: int = 16384  # in each rank's micro-batch
    int8: bool = False
    gpu_sums: bool = False
    ranks: int = 1

    @property
    def name(self) -> str:
        batch = f"{self.micro_batches}x" * (self.micro_batches > 1) + f"{self.tokens // 1024}K"
        mode = "ZeRO-2" if self.ranks > 1 else "default" if self.mode == "plain" else self.mode
        return " ".join([batch, mode, *["int8"] * self.int8, *["gpu_sums"] * self.gpu_sums])

    @property
    def overlaps_forward(self) -> bool:
        return self.mode != "plain" and self.ranks == 1

    def options(self, params: int) -> dict[str, Any]:
        """For offstep.AdamW, on a model of this many parameters."""
        options = {"max_grad_norm": 1.0, **MODES[self.mode]}
        if self.int8:
            options["moments"] = "int8"
        if self.gpu_sums:  # room for every sum in fp32, and for every gradient
            options["gpu_gradient_bytes"] = 6 * params
        return options

    def plan_flags(self, params: int) -> list[str]:
        budget = self.options(params).get("gpu_gradient_bytes", 0)
        return [
            f"--tokens={self.tokens}",
            f"--accumulation={self.micro_batches}",
            f"--ranks={self.ranks}",
            f"--gpu-gradient-bytes={budget}",
        ]

    def row_in(self, plan: dict[str, Any]) -> dict[str, Any]:
        """This loop's row, in the JSON of a plan that was made with those flags."""
        wanted = ("int8 moments" if self.int8 else "default", self.mode)
        return next(row for row in plan["options"] if (row["precision"], row["mode"]) == wanted)


ONE_LARGE = [Loop(mode) for mode in MODES]
TWO_HALVES = [Loop(mode, 2, 8192) for mode in MODES]
EIGHT_SMALL = [Loop(mode, 8, 2048) for mode in MODES]
INT8 = Loop("offload_gradients", int8=True)
GPU_SUMS = Loop("offload_gradients", 8, 2048, gpu_sums=True)
ZERO_2 = Loop("offload_gradients", ranks=2)
LOOPS = {x.name: x for x in [*ONE_LARGE, INT8, *TWO_HALVES, *EIGHT_SMALL, GPU_SUMS, ZERO_2]}
