"""Runs one rank of one row of iteration.py on the simulated GPU, and prints one line of JSON."""

from __future__ import annotations

import argparse
import ctypes
import importlib
import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from machines import PARAMS, ROWS, SHRINK, Machine, Row
from simgpu import control
from timed_model import TimedLlama
from timed_muon import TimedMuon

METERED = Path(__file__).parents[1] / "build/release/bench/liboffstep_metered.so"
BUCKET_BYTES = (16 << 20) // SHRINK
THREADS = 2  # on any machine, since each takes an equal share of the simulated bandwidth


def import_metered_offstep() -> None:
    """The shipped package, on the copy of its library whose kernels wait for their bytes."""
    metered = ctypes.CDLL(str(METERED))
    load = ctypes.CDLL

    def choose(name: Any, *more: Any, **options: Any) -> ctypes.CDLL:
        return metered if str(name).endswith("liboffstep.so") else load(name, *more, **options)

    with mock.patch("ctypes.CDLL", choose):
        assert importlib.import_module("offstep._native.abi").library is metered


def page_shrunk(model: TimedLlama) -> Any:
    """The size from which a tensor is paged shrinks too, or LoRA's adapters would fall below it."""
    import offstep
    from offstep._paging.store import SMALL_ELEMENTS

    with mock.patch("offstep._paging.moving.SMALL_ELEMENTS", SMALL_ELEMENTS // SHRINK):
        return offstep.page(model, "cuda")


def rates_of(machine: Machine, dilation: float, ranks: int = 1) -> dict[str, float]:
    """The simulator's settings for the shrunk model."""
    slower = SHRINK * dilation
    return {
        "link_gbps": machine.link / slower,
        "host_gbps": machine.host_bandwidth / ranks / slower,
        "gpu_gbps": machine.gpu_bandwidth / slower,
        "peer_gbps": machine.peer_bandwidth / slower,
    }


def simulate(row: Row, dilation: float, count: int) -> dict[str, Any]:
    import_metered_offstep()
    from phases import make_optimizer, mean_of, time_iterations

    machine, loop = row
    model = TimedLlama(machine.recomputes, loop.lora)
    pager = page_shrunk(model) if loop.paged else None
    optimizer = make_optimizer(loop, model, TimedMuon, bucket_bytes=BUCKET_BYTES, threads=THREADS)
    # The first step takes the memory, and the forward after it gives the order of the weights.
    time_iterations(loop, lambda: model(0, 0), optimizer, 0)
    first_misses = pager and pager.stats()["misses"]
    time_iterations(loop, lambda: model(0, 0), optimizer, 1)
    optimizer.wait()

    forward = model.flops_per_token * loop.tokens / (machine.tflops * 1e12)
    backward = row.backward_in_forwards * forward
    TimedMuon.seconds_per_flop = dilation / (machine.tflops * 1e12)
    bytes_before = control.host_bytes()
    with control.settings(**rates_of(machine, dilation, loop.ranks)):
        iterations = time_iterations(
            loop,
            lambda: model(forward * dilation, backward * dilation),
            optimizer,
            count,
            counter=lambda: control.kernel_seconds() + TimedMuon.charged_seconds,
        )
        stats = optimizer.stats()
        optimizer.wait()
    host_bytes = (control.host_bytes() - bytes_before) * SHRINK * loop.ranks / (count + 1)
    optimizer.close()

    compute = {"forward": loop.micro_batches * forward, "backward": loop.micro_batches * backward}
    mean, compute_seconds = mean_of(iterations), sum(compute.values())
    waited = stats.get("waited_seconds")
    return {
        "compute_seconds": compute_seconds,
        "ratio": mean.total_seconds / dilation / compute_seconds,
        "ratios": [x.total_seconds / dilation / compute_seconds for x in iterations],
        "idle_seconds": {
            phase: (seconds - mean.counted[phase]) / dilation - compute.get(phase, 0)
            for phase, seconds in mean.seconds.items()
        },
        "kernel_seconds": sum(mean.counted.values()) / dilation,
        "host_bytes_per_param": host_bytes / PARAMS,
        "waited_seconds": None if waited is None else waited / dilation,
        "bound": stats.get("bound"),
        "misses": pager and pager.stats()["misses"] - first_misses,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("dilation", type=float)
    parser.add_argument("iterations", type=int)
    parser.add_argument("rank", type=int)
    parser.add_argument("store", help="a new file, through which the ranks find each other")
    arguments = parser.parse_args()
    row, rank = ROWS[arguments.row], arguments.rank
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    if row.loop.ranks > 1:
        store = f"file://{arguments.store}"
        torch.distributed.init_process_group("nccl", store, world_size=row.loop.ranks, rank=rank)
    with control.settings(delay_us=0):
        print(json.dumps(simulate(row, arguments.dilation, arguments.iterations)))
    if row.loop.ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
