"""Muon for the simulated GPU, where a product takes only the time of its bytes."""

from __future__ import annotations

import math
from typing import Any

import torch

from machines import SHRINK


class TimedMuon(torch.optim.Muon):
    """Also takes the time of the whole-sized matrices' Newton-Schulz iterations."""

    seconds_per_flop = 0.0
    charged_seconds = 0.0

    def step(self, closure: Any = None) -> Any:
        super().step()
        for group in self.param_groups:
            for param in group["params"]:
                short, long = sorted(size * math.isqrt(SHRINK) for size in param.shape)
                flops = group["ns_steps"] * (4 * short**2 * long + 2 * short**3)
                TimedMuon.charged_seconds += flops * self.seconds_per_flop
                # As in the simulator's own kernels, another stream is not another GPU.
                for stream in {torch.cuda.current_stream(), torch.cuda.default_stream()}:
                    with torch.cuda.stream(stream):
                        torch.cuda._sleep(round(flops * self.seconds_per_flop * 1e9))
