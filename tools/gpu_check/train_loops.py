"""Times a transformer in each loop that suits this many ranks, and prints a line of JSON each."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import os
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch

import offstep
from loops import LOOPS, LORA_RANK, PREFIX, Loop
from phases import PHASES, Iteration, make_optimizer, mean_of, time_iterations
from train import config_for, device_for
from transformer import Config, Transformer

# One block's activations at 16K tokens must fit in half of the model's size, which is then 8.9 GB.
PAGED_LAYERS = 64
LEAST_CAP_BYTES = 64 << 20  # for a rehearsal, whose model is smaller than the allocator's blocks


class _NoStep:
    """Stands for the optimizer while forward and backward are timed alone."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.zero_grad = model.zero_grad

    def step(self) -> None:
        pass


@contextlib.contextmanager
def _capped(device: torch.device, cap_bytes: int) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()  # the cap applies only to new allocations
    torch.cuda.reset_peak_memory_stats()
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(cap_bytes / total_bytes)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class Trainer:
    """Trains a new model in each loop."""

    def __init__(self, device: torch.device, is_rehearsal: bool) -> None:
        self._device, self._config = device, config_for(device, is_rehearsal)
        self._is_rehearsal = is_rehearsal
        self._compute = functools.cache(self._time_compute)

    def _model_for(self, loop: Loop) -> Transformer:
        config = self._config
        if loop.paged:
            layers = config.layers if self._is_rehearsal else PAGED_LAYERS
            config = dataclasses.replace(config, layers=layers, recomputes=True, chunks_loss=True)
        gc.collect()  # the last model
        torch.manual_seed(0)
        torch.set_default_dtype(torch.bfloat16)  # in fp32 it might not fit
        try:
            with self._device:
                model = Transformer(config)
                if loop.lora:
                    model.add_adapters(LORA_RANK)
        finally:
            torch.set_default_dtype(torch.float32)
        return model

    def _time(self, loop: Loop, model: Transformer, optimizer: Any) -> Iteration:
        # The paged model's iterations are long.
        warm_ups, count = (0, 1) if self._is_rehearsal else (1, 2 if loop.paged else 5)
        shape = (loop.tokens // Config.context, self._config.context + 1)
        tokens = torch.randint(self._config.vocabulary, shape, device=self._device)
        on_gpu = self._device.type == "cuda"
        found = time_iterations(loop, lambda: model(tokens), optimizer, warm_ups + count, on_gpu)
        return mean_of(found[warm_ups:])

    def _time_compute(self, loop: Loop) -> Iteration:
        """With the weights on the device."""
        model = self._model_for(loop)
        if loop.paged:  # its gradients might not fit there too
            for param in filter(lambda x: x.requires_grad, model.parameters()):
                param.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
        return self._time(loop, model, _NoStep(model))

    def _train(self, loop: Loop, model: Transformer) -> tuple[Iteration, dict[str, Any]]:
        with contextlib.closing(make_optimizer(loop, model)) as optimizer:
            found, stats = self._time(loop, model, optimizer), optimizer.stats()
        return found, {key: stats.get(key) for key in ("waited_seconds", "bound")}

    def _train_paged(self, loop: Loop, model: Transformer) -> tuple[Iteration, dict[str, Any]]:
        model_bytes = sum(param.nbytes for param in model.parameters())
        cap_bytes = max(model_bytes // 2, LEAST_CAP_BYTES)
        with (
            contextlib.closing(offstep.page(model, self._device, activations=True)) as pager,
            _capped(self._device, cap_bytes),
        ):
            misses: list[int] = []
            model.register_forward_pre_hook(lambda *_: misses.append(pager.stats()["misses"]))
            try:
                found, stats = self._train(loop, model)
            except torch.cuda.OutOfMemoryError as error:  # which is no reason to skip this loop
                raise RuntimeError(f"paging did not stay within {cap_bytes} bytes") from error
            return found, stats | {
                "misses": pager.stats()["misses"] - misses[1],  # after the first iteration
                "model_bytes": model_bytes,
                "gpu_cap_bytes": cap_bytes,
                "peak_gpu_bytes": torch.cuda.max_memory_reserved()
                if self._device.type == "cuda"
                else None,
            }

    def measure(self, loop: Loop) -> dict[str, Any]:
        if loop.muon and not hasattr(torch.optim, "Muon"):
            return {"skipped": "this PyTorch has no Muon"}
        # Of one micro-batch, so that adding gradients does not count as compute.
        alone = self._compute(Loop("plain", 1, loop.tokens, paged=loop.paged, lora=loop.lora))
        compute = {x: loop.micro_batches * alone.seconds[x] for x in ("forward", "backward")}
        model = self._model_for(loop)
        trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        found, stats = (self._train_paged if loop.paged else self._train)(loop, model)
        return {
            "params": sum(param.numel() for param in model.parameters()) - trained * loop.lora,
            "trained_params": trained,
            "recomputes": model.recomputes,
            "compute_seconds": sum(compute.values()),
            "ratio": found.total_seconds / sum(compute.values()),
            "added_seconds": {x: found.seconds[x] - compute.get(x, 0) for x in PHASES},
            **stats,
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
        except MemoryError:
            result = {"skipped": "it does not fit this machine's RAM"}
        except Exception:  # the other loops are still worth timing
            result = {"error": traceback.format_exc()}
        if rank == 0:
            print(f"\n{PREFIX}{json.dumps([name, result])}", flush=True)
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
