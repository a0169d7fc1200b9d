"""Builds and runs the test suites, and ends with one count of them all. Run by tools/dev test."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import aarch64
import make_dist

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build"
QUICK_BUILD = ["-Doptimization=0", "-Dunity=on", "-Dunity_size=16"]
SIMULATED = [str(ROOT / "tools/dev"), "sim", "--gpus", "2"]
Tally = Counter[str]


@dataclass
class Case:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    expects: str = ""  # a pattern in its output


def run_case(case: Case) -> str:
    try:
        done = subprocess.run(
            case.command,
            env=os.environ | case.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=600,
        )
    except subprocess.TimeoutExpired:
        print(f"FAILED (timed out): {case.name}", flush=True)
        return "failed"
    if done.returncode == 0 and re.search(case.expects, done.stdout):
        return "passed"
    print(f"FAILED (status {done.returncode}): {case.name}\n{done.stdout[:6000]}", flush=True)
    return "failed"


def run_cases(cases: list[Case]) -> Tally:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return Counter(pool.map(run_case, cases))


def doctest_cases(*command: str | Path, **environment: str) -> Iterator[Case]:
    """A process for each test case, so that a crash or a leak is charged to the right one."""
    words = [*map(str, command), "--order-by=file"]
    listing = subprocess.check_output(
        [*words, "--list-test-cases", "--reporters=xml"], env=os.environ | environment
    )
    for number, test in enumerate(ElementTree.fromstring(listing).iter("TestCase"), 1):
        only = [f"--first={number}", f"--last={number}"]
        yield Case(test.attrib["name"], words + only, environment, "assertions: +[1-9]")


def example_case(*command: str | Path, target: str = "") -> Case:
    words = [*map(str, command), str(ROOT / "LICENSE")]
    return Case(" ".join(words), words, expects=rf"held-out loss 4\.85\d -> 2\.0\d\d on {target}")


def build(name: str, targets: list[str], *options: str) -> Path:
    folder = BUILD / name
    commands = [["ninja", "-C", str(folder), *targets]]
    if not (folder / "build.ninja").exists():
        commands.insert(0, ["meson", "setup", str(folder), str(ROOT), "-Dtests=true", *options])
    for command in commands:
        subprocess.run(
            command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    return folder / "test"


def cpp() -> Tally:
    folder = build("release", ["tests"])
    programs = ("unit_tests", "pipeline_tests", "allocation_tests", "disk_tests")
    cases = [case for program in programs for case in doctest_cases(folder / program)]
    trained = r"loss [1-9]\.\d+ -> 0\.1\d+, with 12288 of 98304 bytes on the device"
    paged = Case("paged_model", [str(folder / "paged_model")], expects=trained)
    return run_cases([*cases, example_case(folder / "language_model"), paged])


def sanitized(
    name: str, sanitizers: str, programs: list[str], *filters: str, **environment: str
) -> Tally:
    options = [
        f"-Db_sanitize={sanitizers}",
        "-Db_lundef=false",
        "-Dcpp_args=-g1",
        *QUICK_BUILD,
    ]
    folder = build(name, [f"test/{program}" for program in programs], *options)
    environment["OFFSTEP_TEST_SAMPLE"] = "1"
    # Older sanitizers cannot cope with the address randomization of newer kernels.
    return run_cases(
        [
            c
            for p in programs
            for c in doctest_cases("setarch", "-R", folder / p, *filters, **environment)
        ]
    )


def asan() -> Tally:
    programs = ["unit_tests", "pipeline_tests"]
    options = {
        "UBSAN_OPTIONS": "halt_on_error=1",
        "LSAN_OPTIONS": f"suppressions={ROOT / 'test/lsan.supp'}",
    }
    return sanitized("asan", "address,undefined", programs, **options)


def tsan() -> Tally:
    options = f"suppressions={ROOT / 'test/tsan.supp'} halt_on_error=1"
    # These take minutes here, and run in the other two suites.
    slow = "--test-case-exclude=*are gathered in place*,*lost in any collective*"
    return sanitized("tsan", "thread", ["pipeline_tests"], slow, TSAN_OPTIONS=options)


def qemu() -> Tally:
    """The library on CPUs that this machine is not, with no CUDA driver."""
    if os.uname().machine != "x86_64":
        print("SKIPPED: the emulated CPUs are built for from an x86-64 CPU")
        return Counter(skipped=1)
    example = build("release", ["tests"]) / "language_model"
    cases = [
        example_case("qemu-x86_64", "-cpu", cpu, example, target=target)
        for cpu, target in [
            ("qemu64", "baseline"),
            ("Nehalem", "ssse3"),
            ("Westmere", "sse4"),
            ("Haswell", "avx2"),
        ]
    ]
    cross_file, emulator = aarch64.prepare(BUILD / "aarch64-root")
    targets = ["test/unit_tests", "test/language_model"]
    folder = build("aarch64", targets, f"--cross-file={cross_file}", "-Dcuda=false", *QUICK_BUILD)
    cases.append(example_case(*emulator, folder / "language_model", target="neon"))
    kernels = "--source-file=*kernels_test*,*rounding_test*"
    return run_cases([*cases, *doctest_cases(*emulator, folder / "unit_tests", kernels)])


def pytest(*options: str, under: Sequence[str] = ()) -> Tally:
    workers = min(4, len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        command = [
            *under,
            sys.executable,
            "-m",
            "pytest",
            "-q",
            *options,
            f"-n{workers}",
            "--dist=worksteal",  # or one worker may be left with all the long tests
            f"--junitxml={report}",
        ]
        # The workers fill the cores already, and OpenMP's threads would spin on them.
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        status = subprocess.run(command, cwd=ROOT, env=environment).returncode
        tally: Tally = Counter()
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            marks = {child.tag for child in case}
            bad = marks & {"failure", "error"}
            tally["failed" if bad else "skipped" if "skipped" in marks else "passed"] += 1
    tally["failed"] = max(tally["failed"], status != 0)
    return tally


def cuda() -> Tally:
    tally = pytest("test/cuda", under=SIMULATED)
    for folder in ("test/python", "test/dropin"):
        tally.update(pytest(folder, "-m", "gpu", under=SIMULATED))
    return tally


def quick() -> Tally:
    """The engine's units, and the Python tests that start no process, but for one of each stage."""
    folder = build("release", ["test/unit_tests", "test/driver_tests", "test/libnccl.so.2"])
    double = {"LD_LIBRARY_PATH": str(folder), "OFFSTEP_TEST_SAMPLE": "1"}
    programs = [str(folder / name) for name in ("unit_tests", "driver_tests")]
    tally = run_cases([case for one in programs for case in doctest_cases(one, **double)])
    slow = "test_process or test_models or far_below or test_checkpoint or test_int8 or compil"
    slow += " or test_actions or test_interrupts or no_method"
    chosen = f"not ({slow}) and (not distributed or (nccl and test_a_stage_matches))"
    tally.update(pytest("test/python", "-k", chosen, under=SIMULATED))
    return tally


def leave_simulator() -> None:
    """Under tools/dev sim, the suites that expect no driver, or the double, would find it."""
    for name in [name for name in os.environ if name.startswith("SIMGPU_")]:
        del os.environ[name]
    folders = os.getenv("LD_LIBRARY_PATH", "").split(":")
    os.environ["LD_LIBRARY_PATH"] = ":".join(x for x in folders if x != str(BUILD / "sim"))


def tools() -> Tally:
    build("release", ["tests", "benchmarks"])
    # Here, since these rebuild in the folder that tests running side by side use.
    for script in ("make_dist.py", "make_bundle.py"):
        command = [sys.executable, str(ROOT / "tools" / script)]
        can_work = script != "make_dist.py" or not make_dist.obstacle()  # or its test is skipped
        subprocess.run(
            command, check=can_work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    return pytest("test/tools", "test/released")


SUITES: dict[str, Callable[[], Tally]] = {
    "quick": quick,
    "cpp": cpp,
    "asan": asan,
    "tsan": tsan,
    "qemu": qemu,
    "python": lambda: pytest("test/python", "-m", "not gpu"),
    "dropin": lambda: pytest("test/dropin", "-m", "not gpu"),
    "cuda": cuda,
    "tools": tools,
    "trainers": lambda: pytest("test/trainers", under=SIMULATED),
}
ONLY_BY_NAME = ("quick", "trainers")


def summary(tally: Tally) -> str:
    skipped = f", {tally['skipped']} skipped" if tally["skipped"] else ""
    return f"{tally['passed']} passed, {tally['failed']:d} failed{skipped}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev test")
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all but quick and trainers"
    )
    names = parser.parse_args().suites or [name for name in SUITES if name not in ONLY_BY_NAME]
    if unknown := set(names) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()}; there are {', '.join(SUITES)}")

    leave_simulator()
    total: Tally = Counter()
    for name in names:
        print(f"== {name}", flush=True)
        start = time.monotonic()
        try:
            tally = SUITES[name]()
        except subprocess.CalledProcessError as error:
            print(f"FAILED: {error}\n{str(error.stdout)[-6000:]}")
            tally = Counter(failed=1)
        print(f"== {name} took {time.monotonic() - start:.0f} s ({summary(tally)})", flush=True)
        total.update(tally)
    print(summary(total))
    sys.exit(total["failed"] > 0)


if __name__ == "__main__":
    main()
