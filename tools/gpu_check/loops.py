"""The training loops whose iterations gpu-check measures, and `tools/dev bench iteration`
simulates. This needs no PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

PREFIX = "loop: "  # of a line that gives a loop's result
LORA_RANK = 16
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
    paged: bool = False
    lora: bool = False  # the model is frozen, and every matrix of a block has an adapter
    muon: bool = False  # for the matrices of the blocks, with AdamW for the rest

    @property
    def name(self) -> str:
        batch = f"{self.micro_batches}x" * (self.micro_batches > 1) + f"{self.tokens // 1024}K"
        mode = "ZeRO-2" if self.ranks > 1 else "default" if self.mode == "plain" else self.mode
        extras = {
            "int8": self.int8,
            "gpu_sums": self.gpu_sums,
            "paged": self.paged,
            "LoRA": self.lora,
            "Muon": self.muon,
        }
        return " ".join([batch, mode, *(word for word, is_on in extras.items() if is_on)])

    @property
    def overlaps_forward(self) -> bool:
        """Whether it calls overlap_forward, which a paged model does not need."""
        return self.mode != "plain" and self.ranks == 1 and not self.paged

    def options(self, params: int) -> dict[str, Any]:
        """For the optimizer, when it trains this many parameters."""
        options = {"max_grad_norm": 1.0, **MODES[self.mode]}
        if self.int8:
            options["moments"] = "int8"
        if self.gpu_sums:  # room for every sum in fp32, and for every gradient
            options["gpu_gradient_bytes"] = 6 * params
        return options

    def plan_flags(self, params: int) -> list[str]:
        """For a run that trains this many parameters."""
        budget = self.options(params).get("gpu_gradient_bytes", 0)
        return [
            f"--tokens={self.tokens}",
            f"--accumulation={self.micro_batches}",
            f"--ranks={self.ranks}",
            f"--gpu-gradient-bytes={budget}",
            *[f"--trainable={params}"] * self.lora,
        ]

    def row_in(self, plan: dict[str, Any]) -> dict[str, Any]:
        """This loop's row, in the JSON of a plan that was made with those flags."""
        wanted = ("int8 moments" if self.int8 else "default", "paged, " * self.paged + self.mode)
        rows: list[dict[str, Any]] = plan["muon_options" if self.muon else "options"]
        return next(row for row in rows if (row["precision"], row["mode"]) == wanted)


ONE_LARGE = [Loop(mode) for mode in MODES]
TWO_HALVES = [Loop(mode, 2, 8192) for mode in MODES]
EIGHT_SMALL = [Loop(mode, 8, 2048) for mode in MODES]
INT8 = Loop("offload_gradients", int8=True)
GPU_SUMS = Loop("offload_gradients", 8, 2048, gpu_sums=True)
ZERO_2 = Loop("offload_gradients", ranks=2)
PAGED = [
    Loop("offload_gradients", paged=True),
    Loop("step_in_backward", paged=True),
    Loop("offload_gradients", paged=True, lora=True),
]
MUON = [*(Loop(mode, muon=True) for mode in MODES), Loop("step_in_backward", paged=True, muon=True)]
LOOPS = {
    x.name: x
    for x in [*ONE_LARGE, *PAGED, INT8, *MUON[:3], *TWO_HALVES, *EIGHT_SMALL, GPU_SUMS, ZERO_2]
}
