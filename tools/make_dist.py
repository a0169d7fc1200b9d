"""Makes a self-contained manylinux wheel and an sdist in build/dist. Run by tools/dev dist."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build/release"
DIST = ROOT / "build/dist"


def run(*command: str | Path) -> None:
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nthis failed: {' '.join(map(str, command))}")


def add_wheel(folder: Path) -> None:
    settings = [f"--config-settings=build-dir={BUILD}", "--config-settings=setup-args=-Dtests=true"]
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--no-build-isolation", "--no-deps", *settings, "-w", scratch]
        run(sys.executable, "-m", "pip", "wheel", *options, ROOT)
        # Copies oneTBB, hwloc and Highway in, under names of their own.
        run(sys.executable, "-m", "auditwheel", "repair", "-w", folder, *Path(scratch).iterdir())


def main() -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    add_wheel(DIST)
    run(sys.executable, "-c", "import mesonpy, sys; mesonpy.build_sdist(sys.argv[1])", DIST)
    for path in sorted(DIST.iterdir()):
        print(f"{path.relative_to(ROOT)}  {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
