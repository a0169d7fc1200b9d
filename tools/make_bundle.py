"""Makes build/bundle: all that gpu-check needs but Python and PyTorch. Run by tools/dev bundle."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build/release"
BUNDLE = ROOT / "build/bundle"
LIMIT_BYTES = 40 << 20


def run(*command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nthis failed: {' '.join(map(str, command))}")


def add_wheels(wheels: Path) -> None:
    pip = [sys.executable, "-m", "pip"]
    with tempfile.TemporaryDirectory() as scratch:
        settings = [
            f"--config-settings=build-dir={BUILD}",
            "--config-settings=setup-args=-Dtests=true",
        ]
        run(*pip, "wheel", "--no-build-isolation", "--no-deps", *settings, "-w", scratch, ROOT)
        # Copies oneTBB, hwloc and Highway in, under names of their own.
        run(sys.executable, "-m", "auditwheel", "repair", "-w", wheels, *Path(scratch).iterdir())
    run(*pip, "download", "--no-deps", "-d", wheels, "torchao")
    # Python 3.10 needs the last two for pytest; all of these serve any Python.
    run(*pip, "download", "-d", wheels, "pytest", "exceptiongroup", "tomli<2.2")


def main() -> None:
    shutil.rmtree(BUNDLE, ignore_errors=True)
    sources = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tools/gpu_check", BUNDLE / "gpu_check", ignore=sources)
    shutil.copytree(ROOT / "test/python", BUNDLE / "test", ignore=sources)
    add_wheels(BUNDLE / "wheels")

    run("ninja", "-C", BUILD, "test/driver_tests", "test/libnccl.so.2")
    (BUNDLE / "double").mkdir()
    for name, place in [
        ("driver_tests", ""),
        ("libcuda.so.1", "double"),
        ("libnccl.so.2", "double"),
    ]:
        run("strip", "-o", BUNDLE / place / name, BUILD / "test" / name)
    # So that it finds the real driver, and the wheel's copy of offstep.
    run("patchelf", "--remove-rpath", BUNDLE / "driver_tests")

    size = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    if size > LIMIT_BYTES:
        sys.exit(f"the bundle takes {size / 2**20:.1f} MiB, over its limit of 40")
    print(f"build/bundle takes {size / 2**20:.1f} MiB. Run it with: python3 build/bundle/gpu_check")


if __name__ == "__main__":
    main()
