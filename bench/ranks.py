"""Times the sharded step and consolidation beside ZeroRedundancyOptimizer, on gloo ranks."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import offstep

Contenders = dict[str, Callable[[], object]]


def parameters(count: int, tensors: int, dtype: torch.dtype) -> list[torch.Tensor]:
    torch.manual_seed(0)
    params = [torch.randn(count // tensors).to(dtype).requires_grad_() for _ in range(tensors)]
    for param in params:
        param.grad = torch.randn_like(param) * 1e-3
    return params


def race(title: str, contenders: Contenders, rounds: int) -> None:
    """The last is the peer. Each is timed until its slowest rank is done."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(found[1:]) for name, found in times.items()}
    peer = list(medians.values())[-1]
    if dist.get_rank() == 0:
        print(title)
        for name, seconds in medians.items():
            print(f"  {name:<52}{seconds * 1e3:9.1f} ms {peer / seconds:7.2f}x", flush=True)


def steps(count: int, tensors: int, rounds: int) -> None:
    def made() -> list[torch.Tensor]:
        return parameters(count, tensors, torch.bfloat16)

    world = dist.group.WORLD
    peer = ZeroRedundancyOptimizer(made(), torch.optim.AdamW, fused=True)
    in_buckets = ZeroRedundancyOptimizer(
        made(), torch.optim.AdamW, fused=True, parameters_as_bucket_view=True
    )
    race(
        f"A step on gradients that are already reduced, {tensors} tensors",
        {
            "offstep": offstep.AdamW(made(), process_group=world, reduce_gradients=False).step,
            "ZeroRedundancyOptimizer": peer.step,
            "ZeroRedundancyOptimizer, parameters_as_bucket_view": in_buckets.step,
        },
        rounds,
    )

    flat = torch.zeros(count, dtype=torch.bfloat16)

    def all_reduce_and_step() -> None:  # in DDP's buckets of 25 MiB, without its copies
        works = [dist.all_reduce(part, async_op=True) for part in flat.split(25 << 19)]
        for work in filter(None, works):
            work.wait()
        in_buckets.step()

    race(
        f"Reducing and stepping, {tensors} tensors",
        {
            "offstep": offstep.AdamW(made(), process_group=world).step,
            "all-reduce, then ZeroRedundancyOptimizer": all_reduce_and_step,
        },
        rounds,
    )


def consolidation(count: int, rounds: int) -> None:
    ours = offstep.AdamW(parameters(count, 64, torch.float32), process_group=dist.group.WORLD)
    peer = ZeroRedundancyOptimizer(parameters(count, 64, torch.float32), torch.optim.AdamW)
    ours.step()
    peer.step()
    race(
        f"Consolidating {8 * count / 1e9:.2f} GB of state",
        {
            "offstep": ours.consolidate_state_dict,
            "ZeroRedundancyOptimizer": peer.consolidate_state_dict,
        },
        rounds,
    )


def on_rank(rank: int, arguments: argparse.Namespace, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=arguments.ranks)
    torch.set_num_threads(max(1, torch.get_num_threads() // arguments.ranks))
    if arguments.only != "consolidation":
        for tensors in (64, 2048):
            steps(arguments.params, tensors, arguments.rounds)
    if arguments.only != "steps":
        consolidation(arguments.params, 1)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench ranks", description=__doc__)
    parser.add_argument("--params", type=int, default=2**27, help="default: 2^27")
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--rounds", type=int, default=11, help="default: 11")
    parser.add_argument("--only", choices=["steps", "consolidation"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (arguments, f"{folder}/store"), arguments.ranks)  # type: ignore[attr-defined]


if __name__ == "__main__":
    main()
