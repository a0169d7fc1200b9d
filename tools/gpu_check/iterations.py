"""The stage that measures what `tools/dev bench iteration` simulates, beside `plan`'s forecast."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

from loops import LOOPS, PREFIX, ZERO_2, Loop
from runner import Runner

_SCRIPT = str(Path(__file__).with_name("train_loops.py"))
_HEADINGS = ("ratio", "bound", "plan", "forward", "backward", "between")


def _rate_flag(name: str, value: float) -> str:
    return f"--{name}={min(max(value, 0.01), 100000):f}"  # plan's range, which a rehearsal leaves


def _plan(runner: Runner, loop: Loop, result: dict[str, Any]) -> dict[str, Any] | None:
    """At the rates that this check has measured."""
    limits = runner.report.contents.get("limits", {})
    if not {"link_bytes_per_second", "host_bytes_per_second"} <= limits.keys():
        return None
    command = [
        runner.offload_bench(),
        *("plan", str(result["params"]), "--json", *loop.plan_flags(result["trained_params"])),
        *["--recompute"] * result["recomputes"],
        *["--page-activations", "--chunked-loss"] * loop.paged,
        _rate_flag("link", limits["link_bytes_per_second"]["both"] / 1e9),
        _rate_flag("host-bandwidth", limits["host_bytes_per_second"] / 1e9),
    ]

    def plan_at(tflops: float) -> Any:
        words = [*command, _rate_flag("tflops", tflops)]
        return runner.run_for_json(f"The plan of {loop.name}", words, 0.5, runner.library_path())

    # The first plan gives the rate at which its compute is the one that was measured.
    plan = plan_at(1)
    plan = plan and plan_at(plan["compute_seconds"] / result["compute_seconds"])
    return loop.row_in(plan) if plan else None


def _add(runner: Runner, name: str, result: dict[str, Any]) -> None:
    if "error" in result:
        return runner.report.fail(name, result["error"])
    if "skipped" in result:
        return runner.report.add(
            "iterations", name, result, f"{name:<34}not run: {result['skipped']}"
        )
    keys = ("least_ratio", "iteration_ratio")
    plan = _plan(runner, LOOPS[name], result)
    result["plan"] = plan and {key: plan[key] for key in (*keys, "bound")}
    figures = [
        result["ratio"],
        *(plan[key] if plan else float("nan") for key in keys),
        *(seconds / result["compute_seconds"] for seconds in result["added_seconds"].values()),
    ]
    row = "".join(f"{figure:9.2f}" for figure in figures)
    notes = result["bound"] or ""
    if LOOPS[name].paged:
        model, cap = (result[key] / 1e9 for key in ("model_bytes", "gpu_cap_bytes"))
        notes += f"; {model:.2g} GB of weights, capped at {cap:.2g} GB, {result['misses']} misses"
    runner.report.add("iterations", name, result, f"{name:<34}{row}  {notes}")


def measure(runner: Runner, gpus: int, is_rehearsal: bool) -> None:
    print("\nAn iteration over its forward and backward, and what each phase adds to that:")
    print(f"{'':<34}" + "".join(f"{heading:>9}" for heading in _HEADINGS), flush=True)

    def note(line: str) -> None:
        if line.startswith(PREFIX):
            _add(runner, *json.loads(line.removeprefix(PREFIX)))

    script = [_SCRIPT, *["--rehearse"] * is_rehearsal]
    start_before = f"--start-before={time.time() + 0.6 * runner.seconds_left()}"
    runner.run("Iterations", [sys.executable, *script, start_before], 1, on_line=note)
    if gpus < ZERO_2.ranks:
        _add(runner, ZERO_2.name, {"skipped": f"it needs {ZERO_2.ranks} GPUs"})
    elif runner.seconds_left() < 45:
        _add(runner, ZERO_2.name, {"skipped": "no time was left"})
    else:
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={ZERO_2.ranks}",
        ]
        runner.run(ZERO_2.name, [sys.executable, *torchrun, *script], 1, on_line=note)
