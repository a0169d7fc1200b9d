"""Times a transformer in each loop that suits this many ranks, and prints a line of JSON each."""

from __future__ import annotations

import argparse
import functools
import json
import os
import time
import traceback
from typing import Any

import torch

from loops import LOOPS, PREFIX, Loop
from phases import PHASES, Iteration, make_optimizer, mean_of, time_iterations
from train import config_for, device_for
from transformer import Config, Transformer


class _NoStep:
    """Stands for the optimizer while forward and backward are timed alone."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.zero_grad = model.zero_grad

    def step(self) -> None:
        pass


class Trainer:
    """Holds the one model that every loop trains in turn."""

    def __init__(self, device: torch.device, is_rehearsal: bool) -> None:
        self._device, self._config = device, config_for(device, is_rehearsal)
        self._warm_ups, self._count = (0, 1) if is_rehearsal else (1, 5)
        torch.manual_seed(0)
        with device:
            self._model = Transformer(self._config).bfloat16()
        self._compute = functools.cache(self._time_compute)

    def _time(self, loop: Loop, optimizer: Any) -> Iteration:
        shape = (loop.tokens // Config.context, self._config.context + 1)
        tokens = torch.randint(self._config.vocabulary, shape, device=self._device)
        count, on_gpu = self._warm_ups + self._count, self._device.type == "cuda"
        found = time_iterations(loop, lambda: self._model(tokens), optimizer, count, on_gpu)
        return mean_of(found[self._warm_ups :])

    def _time_compute(self, tokens: int) -> Iteration:
        """Of one micro-batch, so that adding gradients does not count as compute."""
        return self._time(Loop("plain", 1, tokens), _NoStep(self._model))

    def measure(self, loop: Loop) -> dict[str, Any]:
        alone = self._compute(loop.tokens).seconds
        compute = {phase: loop.micro_batches * alone[phase] for phase in ("forward", "backward")}
        optimizer = make_optimizer(loop, self._model)
        try:
            found, stats = self._time(loop, optimizer), optimizer.stats()
        finally:
            optimizer.close()
            self._model.zero_grad()
        return {
            "params": sum(param.numel() for param in self._model.parameters()),
            "recomputes": self._config.recomputes,
            "compute_seconds": sum(compute.values()),
            "ratio": found.total_seconds / sum(compute.values()),
            "added_seconds": {x: found.seconds[x] - compute.get(x, 0) for x in PHASES},
            "waited_seconds": stats.get("waited_seconds"),
            "bound": stats.get("bound"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--start-before", type=float, default=float("inf"), metavar="UNIX_TIME")
    arguments = parser.parse_args()
    rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if ranks > 1:
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl")
    trainer = Trainer(device_for(arguments.rehearse), arguments.rehearse)
    for name, loop in LOOPS.items():
        if loop.ranks != ranks:
            continue
        try:
            is_late = ranks == 1 and time.time() > arguments.start_before
            result = {"skipped": "no time was left"} if is_late else trainer.measure(loop)
        except torch.cuda.OutOfMemoryError:
            result = {"skipped": "it does not fit this GPU"}
        except Exception:  # the other loops are still worth timing
            result = {"error": traceback.format_exc()}
        if rank == 0:
            print(f"\n{PREFIX}{json.dumps([name, result])}", flush=True)
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
