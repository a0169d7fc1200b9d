"""The stages that test: C++ on the driver, the CUDA examples, and Python."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from pathlib import Path

from outcomes import PREFIX
from runner import BUNDLE, Runner


def _libraries(runner: Runner) -> dict[str, str]:
    nccl = (folder for entry in sys.path for folder in Path(entry).glob("nvidia/nccl/lib"))
    found = runner.library_path(*nccl)
    own = f"{runner.scratch / '.offstep.mesonpy.libs'}:{BUNDLE}"
    return {name: f"{own}:{folders}".rstrip(":") for name, folders in found.items()}


def driver_tests(runner: Runner) -> None:
    command = [runner.program("driver_tests")]
    if lines := runner.run("C++ tests", command, 0.15, _libraries(runner)):
        count = next(line for line in reversed(lines) if "test cases:" in line)
        runner.report.add("tests", "C++ tests", count, f"C++ tests: {count}")


def cuda_examples(runner: Runner, has_real_gpu: bool) -> None:
    if not (has_real_gpu and (BUNDLE / "cuda_after").exists()):
        reason = "not run; their compiled kernels need a real GPU, and a bundle made with nvcc"
        runner.report.add("tests", "CUDA examples", reason, f"CUDA examples: {reason}")
        return
    for name in ("cuda_before", "cuda_after"):
        command = [runner.program(name), str(BUNDLE / "LICENSE")]
        if lines := runner.run(name, command, 0.1, _libraries(runner)):
            runner.report.add("tests", name, lines[-1], f"{name}: {lines[-1]}")
            before, after = map(float, lines[-1].split()[-3::2])
            if not after < before / 2:
                runner.report.fail(name, "its loss did not fall by half")


def python_tests(runner: Runner, name: str, chosen: list[str], share: float) -> None:
    counts: Counter[str] = Counter()

    def note(line: str) -> None:
        if line.startswith(PREFIX):
            test, outcome, reason = json.loads(line.removeprefix(PREFIX))
            counts[outcome] += 1
            if outcome == "failed":
                runner.report.fail(test, reason)

    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command = [*pytest, "-p", "outcomes", "-c", os.devnull, *chosen, str(BUNDLE / "test")]
    environment = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": f"{runner.scratch}:{Path(__file__).parent}",
    }
    runner.run(name, command, share, environment, note)
    tally = {outcome: counts[outcome] for outcome in ("passed", "failed", "skipped")}
    words = ", ".join(f"{count} {outcome}" for outcome, count in tally.items())
    runner.report.add("tests", name, tally, f"{name}: {words}")
