"""Times offstep's step beside torch's fused AdamW and the memory roof, interleaved in one run."""

from __future__ import annotations

import argparse
import ctypes
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import offstep

ROOF_MODULE = Path(__file__).parent.parent / "build/release/bench/libroof.so"
Timer = Callable[[], float]


def timed(*calls: Callable[[], object]) -> Timer:
    def run() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return time.perf_counter() - start

    return run


def parameter(count: int) -> torch.Tensor:
    param = torch.empty(count, dtype=torch.bfloat16).normal_(std=0.02).requires_grad_()
    param.grad = torch.empty_like(param).normal_(std=1e-3)
    return param


def roof(param: torch.Tensor, threads: int) -> Timer:
    function = ctypes.CDLL(str(ROOF_MODULE)).roof_seconds
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    function.restype = ctypes.c_double

    def run() -> float:
        assert param.grad is not None
        seconds: float = function(param.data_ptr(), param.grad.data_ptr(), param.numel(), threads)
        if seconds < 0:
            raise RuntimeError("the roof could not be measured")
        return seconds

    return run


def with_denormal_moments(count: int, threads: int) -> Timer:
    param = parameter(count)
    param.grad = torch.zeros_like(param)
    optimizer = offstep.AdamW([param], lr=1e-5, threads=threads)
    optimizer.step()

    def run() -> float:
        for key in ("exp_avg", "exp_avg_sq"):
            optimizer.state[param][key].view(torch.int16).fill_(0x40)
        time.sleep(0.02)
        return timed(optimizer.step)()

    return run


def contenders(count: int, threads: int) -> dict[str, Timer]:
    param = parameter(count)
    fused = torch.optim.AdamW([param], lr=1e-5, fused=True)
    tiny = [parameter(256) for _ in range(1000)]

    def ours(
        params: list[torch.Tensor], clip: float | None = None, transfer: str = "auto"
    ) -> Timer:
        return timed(
            offstep.AdamW(
                params, lr=1e-5, max_grad_norm=clip, transfer=transfer, threads=threads
            ).step
        )

    return {
        "memory roof": roof(param, threads),
        "offstep": ours([param]),
        "torch fused": timed(fused.step),
        "offstep, clipping": ours([param], clip=1.0),
        "torch fused, clipping": timed(
            lambda: torch.nn.utils.clip_grad_norm_(param, 1.0), fused.step
        ),
        "offstep, denormal moments": with_denormal_moments(count, threads),
        "offstep, streamed on the host": ours([parameter(count)], transfer="stream"),
        "offstep, 1000 tiny tensors": ours(tiny),
        "torch fused, 1000 tiny tensors": timed(torch.optim.AdamW(tiny, fused=True).step),
    }


RATIOS = {
    "share of the memory roof": ("memory roof", "offstep"),
    "speed against torch fused": ("torch fused", "offstep"),
    "the same, with clipping": ("torch fused, clipping", "offstep, clipping"),
    "the same, with 1000 tiny tensors": (
        "torch fused, 1000 tiny tensors",
        "offstep, 1000 tiny tensors",
    ),
    "cost of denormal moments": ("offstep, denormal moments", "offstep"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("--params", type=int, default=2**27)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--threads", type=int, help="for every contender; default: all cores")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if min(arguments.params, arguments.repeats) < 1:
        parser.error("--params and --repeats must be at least 1")

    stats = offstep.AdamW([parameter(1)], threads=arguments.threads).stats()
    torch.set_num_threads(stats["threads"])
    timers = contenders(arguments.params, stats["threads"])
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(arguments.repeats + 1):
        for name, timer in timers.items():
            time.sleep(0.02)  # OpenMP's threads spin for a while after torch's turn
            samples[name].append(timer())
    seconds = {name: statistics.median(values[1:]) for name, values in samples.items()}
    ratios = {name: seconds[top] / seconds[bottom] for name, (top, bottom) in RATIOS.items()}

    if arguments.json:
        setting = {key: stats[key] for key in ("simd_target", "threads")}
        print(
            json.dumps(
                {"params": arguments.params, **setting, "seconds": seconds, "ratios": ratios}
            )
        )
        return
    print(
        f"{arguments.params:,} bf16 parameters, {stats['threads']} threads, "
        f"{stats['simd_target']}, torch {torch.__version__}; medians of {arguments.repeats}\n"
    )
    for name, value in seconds.items():
        print(f"{name:<34}{value * 1e3:8.1f} ms")
    print()
    for name, value in ratios.items():
        print(f"{name:<34}{value:8.2f}")


if __name__ == "__main__":
    main()
