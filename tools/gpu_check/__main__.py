"""Tests offstep on a real GPU, then times it beside its peers. Runs from build/bundle."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import iterations
import suites
import timings
from report import Report
from runner import Runner


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-check", description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run small: on the simulated GPU if there is one, and else on the CPU",
    )
    parser.add_argument("--only", choices=["tests", "timings", "iterations", "ranks"])
    parser.add_argument("--seconds", type=float, default=460, help="the time limit (default: 460)")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("gpu-check.json"),
        metavar="FILE",
        help="where all the results go, as JSON (default: %(default)s)",
    )
    return parser.parse_args()


def stages(
    runner: Runner, only: str | None, is_rehearsal: bool, machine: dict[str, Any]
) -> Iterator[partial[None]]:
    # Each test of ranks starts its own processes, which takes seconds.
    alone, ranks = ["-m", "gpu", "-k", "not nccl or test_a_stage_matches"], ["-k", "nccl"]
    if is_rehearsal:
        route, world = ("cuda", "nccl") if machine["gpus"] else ("in_place", "stream")
        alone, ranks = ["-k", f"{route} and test_step"], ["-k", f"{world} and test_a_stage_matches"]
    if only in (None, "timings", "iterations"):
        yield partial(timings.limits, runner, is_rehearsal)
    if only in (None, "tests"):
        yield partial(suites.driver_tests, runner)
        yield partial(suites.cuda_examples, runner, not is_rehearsal)
        yield partial(suites.python_tests, runner, "Python tests", alone, 0.35)
    if only == "ranks":
        yield partial(suites.python_tests, runner, "Python tests of ranks", ranks, 1)
    if only in (None, "timings"):
        yield partial(timings.training, runner, machine["contenders"], is_rehearsal)
    if only in (None, "timings", "iterations"):
        yield partial(iterations.measure, runner, machine["gpus"], is_rehearsal)


def check(runner: Runner, only: str | None, is_rehearsal: bool) -> None:
    survey = [*timings.TRAIN, "survey", *["--rehearse"] * is_rehearsal]
    if (machine := runner.run_for_json("Start-up", survey, 0.25)) is None:
        if "finds no CUDA GPU" in runner.report.failures["Start-up"]:
            return
        # The stages that need no PyTorch can still run.
        machine = {"description": "unknown", "gpus": int(not is_rehearsal), "contenders": []}
    runner.report.contents["machine"] = machine
    print(machine["description"], flush=True)
    if not machine["gpus"]:
        runner.use_the_double()
    for stage in stages(runner, only, is_rehearsal, machine):
        try:
            stage()
        except Exception:  # the minutes that are left on this GPU are still worth using
            runner.report.fail(stage.func.__name__, traceback.format_exc())


def main() -> None:
    arguments = parse_arguments()
    is_rehearsal = arguments.rehearse or "SIMGPU_DEVICES" in os.environ
    try:
        report = Report(arguments.output)
    except OSError as error:
        sys.exit(f"gpu-check: cannot write {arguments.output}: {error.strerror}. Use --output")
    report.contents["rehearsal"] = is_rehearsal
    with tempfile.TemporaryDirectory() as scratch:
        check(Runner(Path(scratch), arguments.seconds, report), arguments.only, is_rehearsal)
    report.contents["finished"] = True
    report.save()
    print(f"\nThe results are in {arguments.output}.", flush=True)
    if report.failures:
        sys.exit(f"FAILED: {'; '.join(report.failures)}")
    print("The rehearsal passed. No figure above is a GPU's." if is_rehearsal else "Passed.")


if __name__ == "__main__":
    main()
