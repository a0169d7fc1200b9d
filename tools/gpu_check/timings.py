"""The stages that measure: the machine's limits, and training with each optimizer."""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import Any

from report import Report
from runner import Runner

TRAIN = [sys.executable, str(Path(__file__).with_name("train.py"))]


def _bench(runner: Runner, name: str, *options: str) -> Any:
    command = [runner.offload_bench(), "step", "--repeats=5", "--json", *options]
    return runner.run_for_json(name, command, 0.1, runner.library_path())


def _add_step(report: Report, name: str, step: dict[str, Any]) -> None:
    rate, share = step["params_per_second"] / 1e9, step["roof_fraction"]
    line = f"The step {name} takes {rate:.3g}B parameters a second, {share:.0%} of its roof"
    report.add("steps", name, step, line)


def _scaling(runner: Runner, most_threads: int, size: str) -> None:
    """Shows from how many threads on the memory, or anything that they share, sets the pace."""
    counts = {min(1 << power, most_threads) for power in range(most_threads.bit_length() + 1)}
    for threads in sorted(counts):
        name = f"on {threads} thread" + "s" * (threads > 1)
        if step := _bench(runner, f"The step {name}", size, f"--threads={threads}"):
            _add_step(runner.report, name, step)


def limits(runner: Runner, is_rehearsal: bool) -> None:
    """What a simulation of this machine needs to know."""
    report, size = runner.report, "--params=1M" if is_rehearsal else "--params=1B"
    if step := _bench(runner, "The link", size, "--gpu=0"):
        link = step["link_bytes_per_second"]
        down, up, both = (link[way] / 1e9 for way in ("to_host", "to_device", "both"))
        line = (
            f"The link carries {down:.3g} GB/s down, {up:.3g} up, and {both:.3g} each way at once"
        )
        report.add("limits", "link_bytes_per_second", link, line)
        _add_step(report, "from the GPU", step)
    if step := _bench(runner, "Host memory", size):
        rate = step["moved_bytes"] / step["roof_seconds"]
        line = f"Host memory moves {rate / 1e9:.3g} GB/s on {step['threads']} threads"
        report.add("limits", "host_bytes_per_second", rate, line)
        _add_step(report, "in host memory", step)
        _scaling(runner, step["threads"], "--params=1M" if is_rehearsal else "--params=256M")
    if found := runner.run_for_json(
        "FLOP/s", [*TRAIN, "flops", *["--rehearse"] * is_rehearsal], 0.1
    ):
        line = f"A large bf16 product reaches {found['flops'] / 1e12:.3g} TFLOP/s"
        report.add("limits", "matmul_flops_per_second", found["flops"], line)


def training(runner: Runner, names: list[str], is_rehearsal: bool) -> None:
    headings = ("iter s", "ratio", "step s", "TFLOP/s", "GPU GB", "host GB", "loss")
    print(f"\n{'':<46}" + "".join(f"{heading:>9}" for heading in headings), flush=True)
    results: dict[str, dict[str, Any]] = {}
    for position, name in enumerate(names):
        command = [*TRAIN, name, *["--rehearse"] * is_rehearsal]
        result = runner.run_for_json(name, command, min(1, 2 / (len(names) - position)))
        if result is None:
            continue
        if "skipped" in result:
            runner.report.add("training", name, result, f"{name:<46}not run: {result['skipped']}")
            continue
        results[name] = result
        all_gpu = results[names[0]]["iteration"] if names[0] in results else math.nan
        times = (result["iteration"], result["iteration"] / all_gpu, result["step"])
        memory = (result["gpu_bytes"] / 1e9, result["host_bytes"] / 1e9)
        figures = (*times, result["flops_per_second"] / 1e12, *memory, result["loss"])
        row = "".join(f"{figure:9.3f}" for figure in figures)
        runner.report.add("training", name, result, f"{name:<46}{row}")
    _judge(runner.report, results)


def _judge(report: Report, results: dict[str, dict[str, Any]]) -> None:
    """Fails on wrong training. Speed depends on the machine, and is only reported."""
    ours = {name: result for name, result in results.items() if name.startswith("offstep")}
    gains: dict[bool, float] = {}
    for name, result in ours.items():
        gain = result["first_loss"] - result["loss"]
        # Backward is not deterministic on a GPU, so the modes agree only closely.
        if not (gain > 0 and abs(gain / gains.setdefault("clipping" in name, gain) - 1) < 0.05):
            report.fail(name, "its loss did not fall as the other modes' did")
    if not ours:
        return
    best = min(ours.values(), key=lambda result: result["iteration"])
    print(f"\n{best['setting']}")
    for name, result in results.items():
        if name not in ours:
            ratio = best["iteration"] / result["iteration"]
            goal = 1.0 if name.startswith("torchao") else 1.1
            line = f"The fastest offstep mode takes {ratio:.2f}x the time of {name} (goal: {goal})"
            report.add("ratios", name, ratio, line)
