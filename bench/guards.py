"""What the guards against silent faults cost an ordinary loop, as a share of its step.

That share is far below the noise in a step's time, so this times the guards' own functions, inside
a real loop over a real model's tensors. The timer's cost counts against the guards.
"""

import argparse
import functools
import statistics
import time
from typing import Any

import torch
from torch import Tensor, nn

import offstep
from offstep._gradients import clip, hooks, in_backward, offloaded, stepped
from offstep._optim import state_access
from offstep._weights import guards, overlap, updates
from scenes import smollm2_135m

GUARDS = {
    clip.PendingClip: ["record", "limit", "drop", "_before_gradient"],
    hooks.GradientHooks: ["watch", "step_ended"],
    offloaded.Offloaded: ["_must_postpone", "_copy_if_held"],
    in_backward.InBackward: ["_must_postpone"],
    stepped.SteppedWeights: ["guard", "backward_ended", "stop_watching"],
    state_access.StateAccess: ["is_held"],
    guards.Guards: ["put", "lift"],
    overlap.Overlapped: ["_guard"],
    updates.Updates: ["lock", "_unlock"],
}
LOOPS: dict[str, dict[str, Any]] = {
    "default mode": {},
    "offload_gradients": {"offload_gradients": True},
    "offload_gradients, overlap_forward, clip_grad_norm_": {"offload_gradients": True},
    "step_in_backward": {"step_in_backward": True},
    "step_in_backward, overlap_forward": {"step_in_backward": True},
}


def llama_3_2_1b() -> list[int]:
    width, inner, key_width, vocabulary = 2048, 8192, 512, 128256
    layer = 2 * [width, width * width, width * key_width] + 3 * [width * inner]
    return [vocabulary * width, *16 * layer, width]


MODELS = {"SmolLM2-135M": smollm2_135m(0), "Llama-3.2-1B": llama_3_2_1b()}


class Timer:
    """Adds up this thread's CPU time in some functions, of which one may call another."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def around(self, function: Any) -> Any:
        @functools.wraps(function)
        def timed(*arguments: Any) -> Any:
            if self._is_running:
                return function(*arguments)
            self._is_running, start = True, time.thread_time()
            try:
                return function(*arguments)
            finally:
                self.seconds += time.thread_time() - start
                self._is_running = False

        return timed


class Layer(nn.Module):
    """Has a gradient, for the least work that gives it one."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=torch.bfloat16))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight[0]


def iterate(name: str, sizes: list[int], timer: Timer, rounds: int) -> tuple[float, float]:
    """The median seconds of step(), and of the guards in one iteration."""
    model = nn.Sequential(*map(Layer, sizes))
    optimizer = offstep.AdamW(model.parameters(), transfer="stream", **LOOPS[name])
    if "overlap_forward" in name:
        optimizer.overlap_forward(model)
    steps, guarding = [], []
    for _ in range(2 + rounds):
        timer.seconds = 0
        model(torch.zeros(())).backward()
        if "clip_grad_norm_" in name:
            optimizer.clip_grad_norm_(1.0)
        start = time.perf_counter()
        optimizer.step()
        steps.append(time.perf_counter() - start)
        optimizer.zero_grad()
        guarding.append(timer.seconds)
    optimizer.close()
    return statistics.median(steps[2:]), statistics.median(guarding[2:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench guards", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--model", choices=MODELS, default="SmolLM2-135M")
    arguments, timer = parser.parse_args(), Timer()
    sizes, rounds = MODELS[arguments.model], max(1, arguments.rounds)
    for owner, names in GUARDS.items():
        for name in names:
            setattr(owner, name, timer.around(vars(owner)[name]))
    found = {name: iterate(name, sizes, timer, rounds) for name in LOOPS}
    step = found["default mode"][0]
    print(f"A streamed step of {len(sizes)} tensors takes {step * 1e3:.1f} ms.\n")
    print("| Loop | Guards, ms an iteration | Share of that step |\n|---|---|---|")
    for name, (_, seconds) in found.items():
        print(f"| {name} | {seconds * 1e3:.2f} | {seconds / step:.2%} |")


if __name__ == "__main__":
    main()
