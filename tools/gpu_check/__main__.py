"""Tests offstep on a real GPU, then times it beside its peers. Runs from build/bundle."""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent.parent
TRAIN = str(BUNDLE / "gpu_check/train.py")


class Check:
    def __init__(self, scratch: Path, rehearsal: bool, seconds: float) -> None:
        self.scratch, self.rehearsal = scratch, rehearsal
        self.deadline = time.monotonic() + seconds
        self.failures: list[str] = []
        # Unpacked, not installed: the machine may have no pip, or a read-only Python.
        for wheel in (BUNDLE / "wheels").glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
        for nested in scratch.glob("*.data/*lib"):
            shutil.copytree(nested, scratch, dirs_exist_ok=True)

    def run(self, name: str, command: list[str], share: float, **environment: str) -> str | None:
        """Gives the command this share of the time left. Returns its output if it passed."""
        try:
            done = subprocess.run(
                command,
                env=os.environ | {"PYTHONPATH": str(self.scratch)} | environment,
                cwd=self.scratch,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(1, share * (self.deadline - time.monotonic())),
            )
            if done.returncode == 0:
                return done.stdout
            reason = f"status {done.returncode}\n{done.stdout[-2500:]}{done.stderr[-1500:]}"
        except subprocess.TimeoutExpired as late:
            printed = (late.stdout or b"")[-1500:] + (late.stderr or b"")[-1000:]
            reason = f"out of time\n{printed.decode(errors='replace')}"
        print(f"{name} FAILED: {reason}", flush=True)
        self.failures.append(name)
        return None

    def program(self, name: str) -> str:
        path = str(shutil.copy(BUNDLE / name, self.scratch))
        os.chmod(path, 0o755)
        return path

    def cuda_examples(self, search: str) -> None:
        if self.rehearsal or not (BUNDLE / "cuda_after").exists():
            print(
                "CUDA examples: not run; they need a GPU, and a bundle made with nvcc", flush=True
            )
            return
        for name in ("cuda_before", "cuda_after"):
            command = [self.program(name), str(BUNDLE / "LICENSE")]
            if output := self.run(name, command, 0.1, LD_LIBRARY_PATH=search):
                print(f"{name}: {output.strip()}", flush=True)
                before, after = map(float, output.split()[-3::2])
                if not after < before / 2:
                    self.failures.append(f"{name} (its loss did not fall by half)")

    def tests(self) -> None:
        program = self.program("driver_tests")
        libraries = [
            str(self.scratch / ".offstep.mesonpy.libs"),
            str(BUNDLE),
            os.getenv("LD_LIBRARY_PATH", ""),
        ]
        libraries += [str(p) for entry in sys.path for p in Path(entry).glob("nvidia/nccl/lib")]
        if self.rehearsal:
            libraries.insert(0, str(BUNDLE / "double"))
        search = ":".join(filter(None, libraries))
        if output := self.run("C++ tests", [program], 0.15, LD_LIBRARY_PATH=search):
            print("C++ tests:", output.splitlines()[-3], flush=True)

        self.cuda_examples(search)

        # Each test of ranks starts its own processes, which takes seconds.
        on_gpu = ["-m", "gpu", "-k", "not nccl or test_a_stage_matches"]
        self.pytest(
            "Python tests", ["-k", "stream and test_step"] if self.rehearsal else on_gpu, 0.45
        )

    def ranks(self) -> None:
        chosen = "stream and test_a_stage_matches" if self.rehearsal else "nccl"
        self.pytest("Python tests of ranks", ["-k", chosen], 1)

    def pytest(self, name: str, chosen: list[str], share: float) -> None:
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider"]
        command = [*pytest, "-c", os.devnull, *chosen, str(BUNDLE / "test")]
        if output := self.run(name, command, share, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
            print(f"{name}:", output.splitlines()[-1], flush=True)

    def step_and_link(self) -> None:
        # The wheel also has a script of this name, which starts the program.
        program = max(self.scratch.rglob("offload-bench"), key=lambda path: path.stat().st_size)
        program.chmod(0o755)
        size, driver = "1B", {}
        if self.rehearsal:
            search = [str(BUNDLE / "double"), os.getenv("LD_LIBRARY_PATH", "")]
            size, driver = "1M", {"LD_LIBRARY_PATH": ":".join(filter(None, search))}
        command = [str(program), "step", "--gpu=0", f"--params={size}", "--repeats=5"]
        if output := self.run("offload-bench", command, 0.15, **driver):
            print(f"\n{output.strip()}", flush=True)

    def timings(self, names: list[str], options: list[str]) -> None:
        headings = ("iter s", "ratio", "step s", "GPU GB", "host GB", "loss")
        print(f"\n{'':<46}" + "".join(f"{heading:>9}" for heading in headings))
        results: dict[str, dict[str, Any]] = {}
        for position, name in enumerate(names):
            command = [sys.executable, TRAIN, name, *options]
            output = self.run(name, command, min(1, 2 / (len(names) - position)))
            if output is None:
                continue
            result = json.loads(output.splitlines()[-1])
            if "skipped" in result:
                print(f"{name:<46}not run: {result['skipped']}", flush=True)
                continue
            results[name] = result
            all_gpu = results[names[0]]["iteration"] if names[0] in results else math.nan
            times = (result["iteration"], result["iteration"] / all_gpu, result["step"])
            memory = (result["gpu_bytes"] / 1e9, result["host_bytes"] / 1e9)
            figures = "".join(f"{figure:9.3f}" for figure in (*times, *memory, result["loss"]))
            print(f"{name:<46}{figures}", flush=True)
        self.judge(results)

    def judge(self, results: dict[str, dict[str, Any]]) -> None:
        """Fails on wrong training. Speed depends on the machine, and is only reported."""
        ours = {name: result for name, result in results.items() if name.startswith("offstep")}
        gains: dict[bool, float] = {}
        for name, result in ours.items():
            gain = result["first_loss"] - result["loss"]
            # Backward is not deterministic on a GPU, so the modes agree only closely.
            if not (gain > 0 and abs(gain / gains.setdefault("clipping" in name, gain) - 1) < 0.05):
                self.failures.append(f"{name} (its loss did not fall as the other modes' did)")
        if not ours:
            return
        best = min(ours.values(), key=lambda result: result["iteration"])
        print(f"\n{best['setting']}")
        for name, result in results.items():
            if name not in ours:
                ratio = best["iteration"] / result["iteration"]
                goal = 1.0 if name.startswith("torchao") else 1.1
                print(
                    f"The fastest offstep mode takes {ratio:.2f}x the time of {name} (goal: {goal})"
                )


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-check", description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU and the test double, small"
    )
    parser.add_argument("--only", choices=["tests", "timings", "ranks"])
    parser.add_argument("--seconds", type=float, default=460, help="the time limit (default: 460)")
    arguments = parser.parse_args()
    options = ["--rehearse"] * arguments.rehearse

    with tempfile.TemporaryDirectory() as scratch:
        check = Check(Path(scratch), arguments.rehearse, arguments.seconds)
        survey = check.run("Start-up", [sys.executable, TRAIN, "survey", *options], 0.25)
        if survey is None:
            sys.exit(1)
        found = json.loads(survey.splitlines()[-1])
        print(found["machine"], flush=True)
        if arguments.only in (None, "tests"):
            check.tests()
        if arguments.only == "ranks":
            check.ranks()
        if arguments.only in (None, "timings"):
            check.step_and_link()
            check.timings(found["contenders"], options)
    if check.failures:
        sys.exit(f"\nFAILED: {'; '.join(check.failures)}")
    print(
        "\nThe rehearsal passed. No figure above is a GPU's." if arguments.rehearse else "\nPassed."
    )


if __name__ == "__main__":
    main()
