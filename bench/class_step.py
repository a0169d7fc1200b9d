"""How long offstep.Offloaded takes for a step of Llama-3-8B beside its slowest stage, SIMULATED."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
from typing import Any

import torch

from iteration import LABEL
from machines import DESKTOP, SERVER, SHRINK, Machine
from simgpu import control
from simulated_row import BUCKET_BYTES, THREADS, import_metered_offstep, rates_of
from timed_model import TimedLlama
from timed_muon import TimedMuon

CLASSES = ("Muon with AdamW", "SGD with momentum")
MODES = {"default": {}, "offload_gradients": {"offload_gradients": True}}
STAGES = ("copies up", "copies down", "kernels", "host memory")


def make(name: str, model: TimedLlama, **options: Any) -> Any:
    import offstep
    from phases import muon_groups

    options |= {"lr": 1e-4, "max_grad_norm": 1.0, "bucket_bytes": BUCKET_BYTES, "threads": THREADS}
    if name.startswith("Muon"):
        return offstep.Offloaded(muon_groups(model), TimedMuon, **options)
    return offstep.Offloaded(model.parameters(), torch.optim.SGD, momentum=0.9, **options)


def _totals(optimizer: Any, machine: Machine, slower: float) -> list[float]:
    """The seconds that all of each stage's work so far would take by itself."""
    stats = optimizer.stats()
    return [
        stats["bytes_to_device"] * slower / (machine.link * 1e9),
        stats["bytes_to_host"] * slower / (machine.link * 1e9),
        control.kernel_seconds() + TimedMuon.charged_seconds,
        control.host_bytes() * slower / (machine.host_bandwidth * 1e9),
    ]


def time_step(optimizer: Any, model: TimedLlama, machine: Machine, dilation: float) -> list[float]:
    """The step's seconds, and then each stage's."""
    model(0, 0).backward()
    if optimizer._session.gradients.offloads:
        optimizer.clip_grad_norm_(1.0)  # so that backward's copies have ended
    torch.cuda.synchronize()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    TimedMuon.seconds_per_flop = dilation / (machine.tflops * 1e12)
    with control.settings(**rates_of(machine, dilation)):
        before = _totals(optimizer, machine, SHRINK * dilation)
        start.record()
        optimizer.step()
        end.record()
        end.synchronize()
        after = _totals(optimizer, machine, SHRINK * dilation)
    optimizer.zero_grad()
    stages = (late - early for early, late in zip(before, after, strict=True))
    return [seconds / dilation for seconds in (start.elapsed_time(end) / 1e3, *stages)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench classes", description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="to time in each row (default: 3)")
    parser.add_argument("--dilation", type=float, default=4, help="times slower than life to run")
    parser.add_argument("--only", default="", metavar="WORDS", help='such as "server SGD default"')
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    arguments = parser.parse_args()
    if arguments.steps < 1 or not 0.01 <= arguments.dilation <= 1000:
        parser.error("--steps must be at least 1, and --dilation from 0.01 to 1000")
    import_metered_offstep()
    torch.set_num_threads(1)
    model, rows = TimedLlama(recomputes=False, lora=False), []
    if not arguments.json:
        print(f"{LABEL}\n\n| Row | Step, s | {' | '.join(STAGES)} | Over the slowest |")
        print(f"{'|---' * (3 + len(STAGES))}|")
    for machine, name, mode in itertools.product((SERVER, DESKTOP), CLASSES, MODES):
        if not set(arguments.only.split()) <= set((row := f"{machine.name} {name} {mode}").split()):
            continue
        optimizer = make(name, model, **MODES[mode])
        with control.settings(delay_us=0):
            time_step(optimizer, model, machine, 0.01)  # which takes the memory
            steps = [
                time_step(optimizer, model, machine, arguments.dilation)
                for _ in range(arguments.steps)
            ]
        optimizer.close()
        seconds, *stages = map(statistics.median, zip(*steps, strict=True))
        ratio = seconds / max(stages)
        rows.append(
            {
                "row": row,
                "seconds": seconds,
                "ratio": ratio,
                **dict(zip(STAGES, stages, strict=True)),
            }
        )
        if not arguments.json:
            print(
                f"| {row} | {' | '.join(f'{x:.2f}' for x in (seconds, *stages, ratio))} |",
                flush=True,
            )
    if arguments.json:
        print(json.dumps({"simulated": True, "rows": rows}))


if __name__ == "__main__":
    main()
