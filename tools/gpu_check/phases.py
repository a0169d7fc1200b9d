"""Runs a training loop, and times its phases on the GPU's own stream."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

import offstep
from loops import Loop

PHASES = ("forward", "backward", "between")


class _Mark:
    """The moment at which the device reaches this point in its work."""

    def __init__(self, on_gpu: bool) -> None:
        self._event = torch.cuda.Event(enable_timing=True) if on_gpu else None
        self._seconds = time.perf_counter()
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: _Mark) -> float:
        if not self._event:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        assert earlier._event
        return float(earlier._event.elapsed_time(self._event)) / 1e3


@dataclass
class Iteration:
    """From the end of one step's last backward to the end of the next one's."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    counted: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    matrices, rest = list[Tensor](), list[Tensor]()
    for name, param in model.named_parameters():
        (matrices if param.ndim == 2 and name.startswith(("blocks", "layer_")) else rest).append(
            param
        )
    return [
        {"params": matrices},
        {"params": rest, "optimizer_class": torch.optim.AdamW, "lr": 1e-4},
    ]


def make_optimizer(loop: Loop, model: nn.Module, muon: Any = None, **options: Any) -> Any:
    """`muon` replaces PyTorch's class."""
    trained = [param for param in model.parameters() if param.requires_grad]
    options |= loop.options(sum(param.numel() for param in trained))
    if loop.ranks > 1:
        options["process_group"] = torch.distributed.group.WORLD
    options |= {"lr": 1e-4, "transfer": "stream"}
    optimizer = (
        offstep.Offloaded(muon_groups(model), muon or torch.optim.Muon, **options)
        if loop.muon
        else offstep.AdamW(trained, **options)
    )
    if loop.overlaps_forward:
        optimizer.overlap_forward(model)
    return optimizer


def time_iterations(
    loop: Loop,
    forward: Callable[[], Tensor],
    optimizer: Any,
    count: int,
    on_gpu: bool = True,
    counter: Callable[[], float] = lambda: 0.0,
) -> list[Iteration]:
    """Takes one more step than `count`, since an iteration pays for the step before it. Each phase
    also notes how much `counter` grew while its work was being queued."""
    steps_in_backward = loop.mode == "step_in_backward"
    marks: list[tuple[int, str, _Mark, float]] = []
    for number in range(count + 1):
        for left in reversed(range(loop.micro_batches)):
            with (
                optimizer.accumulating() if steps_in_backward and left else contextlib.nullcontext()
            ):
                marks.append((number, "between", _Mark(on_gpu), counter()))
                loss = forward()
                marks.append((number, "forward", _Mark(on_gpu), counter()))
                loss.backward()
                marks.append((number, "backward", _Mark(on_gpu), counter()))
        optimizer.step()
        optimizer.zero_grad()

    iterations = [Iteration() for _ in range(count + 1)]
    for (_, _, start, before), (number, phase, end, after) in itertools.pairwise(marks):
        iterations[number].seconds[phase] += end.seconds_since(start)
        iterations[number].counted[phase] += after - before
    return iterations[1:]


def mean_of(iterations: list[Iteration]) -> Iteration:
    return Iteration(
        {phase: fmean(x.seconds[phase] for x in iterations) for phase in PHASES},
        {phase: fmean(x.counted[phase] for x in iterations) for phase in PHASES},
    )
