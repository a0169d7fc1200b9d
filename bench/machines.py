"""What `tools/dev bench iteration` simulates: two machines, one model, and the rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from loops import (
    EIGHT_SMALL,
    GPU_SUMS,
    INT8,
    LORA_RANK,
    MUON,
    ONE_LARGE,
    PAGED,
    TWO_HALVES,
    ZERO_2,
    Loop,
)

SHRINK = 256  # the simulated model has this many times fewer elements, and so do its buckets


@dataclass(frozen=True)
class Machine:
    """Every rate is an assumption. Bandwidths are in GB/s."""

    name: str
    tflops: float
    link: float  # each way
    host_bandwidth: float
    gpu_bandwidth: float
    peer_bandwidth: float
    recomputes: bool
    dilation: float  # how many times slower than life it is simulated

    def plan_flags(self) -> list[str]:
        rates = ("tflops", "link", "host_bandwidth", "gpu_bandwidth", "peer_bandwidth")
        flags = [f"--{rate.replace('_', '-')}={getattr(self, rate)}" for rate in rates]
        return flags + ["--recompute"] * self.recomputes


SERVER = Machine("server", 480, 50, 100, 2500, 300, recomputes=False, dilation=4)
DESKTOP = Machine("desktop", 140, 25, 60, 850, 25, recomputes=True, dilation=1)


class Row(NamedTuple):
    machine: Machine
    loop: Loop

    @property
    def backward_in_forwards(self) -> int:
        """Backward makes the inputs' gradients, and those of weights that are not frozen."""
        return (1 if self.loop.lora else 2) + self.machine.recomputes


ROWS = {
    f"{machine.name} {loop.name}": Row(machine, loop)
    for machine, loops in [
        (SERVER, [*ONE_LARGE, *TWO_HALVES, ZERO_2, *MUON[:3]]),
        (DESKTOP, [*ONE_LARGE, INT8, *EIGHT_SMALL, GPU_SUMS, *PAGED, *MUON]),
    ]
    for loop in loops
}


def _with_adapters(layer: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, shape in layer.items():
        shapes[name] = shape
        if len(shape) == 2:
            shapes[f"{name}_lora_A"] = (LORA_RANK, shape[1])
            shapes[f"{name}_lora_B"] = (shape[0], LORA_RANK)
    return shapes


def llama_3_8b(lora: bool = False) -> dict[str, tuple[int, ...]]:
    """The shapes of its weights, in the order in which forward uses them."""
    width, inner, key_width, vocabulary = 4096, 14336, 1024, 128256
    layer = {
        "input_layernorm": (width,),
        "q_proj": (width, width),
        "k_proj": (key_width, width),
        "v_proj": (key_width, width),
        "o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "gate_proj": (inner, width),
        "up_proj": (inner, width),
        "down_proj": (width, inner),
    }
    if lora:
        layer = _with_adapters(layer)
    return {
        "embed_tokens": (vocabulary, width),
        **{f"layer_{i}_{name}": shape for i in range(32) for name, shape in layer.items()},
        "norm": (width,),
        "lm_head": (vocabulary, width),
    }


PARAMS = sum(map(math.prod, llama_3_8b().values()))
ADAPTER_PARAMS = sum(map(math.prod, llama_3_8b(lora=True).values())) - PARAMS
