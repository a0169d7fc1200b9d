"""Makes build/bundle: all that gpu-check needs but Python and PyTorch. Run by tools/dev bundle."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

from make_dist import ROOT, build_wheel, repair, run

BUILD = ROOT / "build/release"
BUNDLE = ROOT / "build/bundle"
LIMIT_BYTES = 40 << 20


def add_wheels(wheels: Path) -> None:
    pip = [sys.executable, "-m", "pip"]
    with tempfile.TemporaryDirectory() as scratch:
        repair(build_wheel(Path(scratch), BUILD, "-Dtests=true"), wheels)
    run(*pip, "download", "--no-deps", "-d", wheels, "torchao")
    # Python 3.10 needs the last two for pytest; all of these serve any Python.
    run(*pip, "download", "-d", wheels, "pytest", "exceptiongroup", "tomli<2.2")


def add_cuda_examples() -> None:
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        print("There is no nvcc, so the bundle lacks the CUDA examples")
        return
    for name in ("cuda_before", "cuda_after"):
        libraries = [f"-L{BUILD / 'lib'}", "-loffstep_hooks", "-loffstep"]
        source = ROOT / f"docs/examples/{name}.cu"
        run(
            nvcc, "-std=c++17", f"-I{ROOT / 'lib/include'}", source, *libraries, "-o", BUNDLE / name
        )
    shutil.copy(ROOT / "LICENSE", BUNDLE)  # their text


def main() -> None:
    shutil.rmtree(BUNDLE, ignore_errors=True)
    sources = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tools/gpu_check", BUNDLE / "gpu_check", ignore=sources)
    with_no_hypothesis = shutil.ignore_patterns("__pycache__", "*actions*")
    shutil.copytree(ROOT / "test/python", BUNDLE / "test", ignore=with_no_hypothesis)
    add_wheels(BUNDLE / "wheels")

    run("ninja", "-C", BUILD, "test/driver_tests", "test/libnccl.so.2")
    (BUNDLE / "double").mkdir()
    for name, place in [
        ("driver_tests", ""),
        ("libcuda.so.1", "double"),
        ("libnccl.so.2", "double"),
    ]:
        run("strip", "-o", BUNDLE / place / name, BUILD / "test" / name)
    run("strip", "-o", BUNDLE / "liboffstep_hooks.so.0", BUILD / "lib/liboffstep_hooks.so")
    # So that they find the real driver, and the wheel's copy of offstep.
    for name in ("driver_tests", "liboffstep_hooks.so.0"):
        run("patchelf", "--remove-rpath", BUNDLE / name)
    add_cuda_examples()

    size = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    if size > LIMIT_BYTES:
        sys.exit(f"the bundle takes {size / 2**20:.1f} MiB, over its limit of 40")
    print(f"build/bundle takes {size / 2**20:.1f} MiB. Run it with: python3 build/bundle/gpu_check")


if __name__ == "__main__":
    main()
