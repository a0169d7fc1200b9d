"""Runs clang-tidy on C and C++ sources. Run by tools/dev lint.

Most of its time goes on the standard headers, so the C++ files of a folder are checked as one.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent


def _output(*command: str | Path) -> list[str]:
    return subprocess.check_output(command, text=True).split()


def _units(sources: list[Path]) -> list[list[Path]]:
    together: dict[object, list[Path]] = {}
    for path in sources:
        # Programs, and alternatives to other files, define the same names as their neighbours.
        alone = path.name == "no_cuda.cpp" or re.search(
            r"\bmain\(|DOCTEST_CONFIG_IMPL", path.read_text()
        )
        together.setdefault(path if alone else path.parent, []).append(path)
    return sorted(together.values(), key=lambda unit: -sum(path.stat().st_size for path in unit))


def _check(unit: list[Path], flags: list[str]) -> str:
    config = next(f for folder in unit[0].parents if (f := folder / ".clang-tidy").exists())
    flags = [*flags, "-std=c99" if unit[0].suffix == ".c" else "-std=c++20"]
    # The static analyzer looks into the files that are included by one with this name.
    with tempfile.NamedTemporaryFile(
        "w", suffix=unit[0].suffix, prefix="UnifiedSource", dir=config.parent
    ) as joined:
        joined.writelines(
            f'#include "{path}"  // NOLINT(bugprone-suspicious-include)\n' for path in unit
        )
        joined.flush()
        command = [
            "clang-tidy",
            "--quiet",
            f"--header-filter=^{re.escape(str(ROOT))}/",
            joined.name,
            "--",
            *flags,
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else ""


def main() -> None:
    sources = [ROOT / name for name in sorted(sys.argv[1:]) if name.endswith((".c", ".cpp"))]
    system = [word[2:] for word in _output("pkg-config", "--cflags-only-I", "ompi", "libhwy")]
    nvidia = Path(sysconfig.get_path("purelib"), "nvidia")
    system += [str(nvidia / package / "include") for package in ("cu13", "nccl")]
    system += _output(sys.executable, ROOT / "gpu/find_cuda_header.py")
    flags = [f"-I{ROOT}", f"-I{ROOT / 'lib/include'}", *(f"-isystem{path}" for path in system)]
    flags += ['-DOFFSTEP_VERSION="0"', '-DOFFSTEP_SOURCE_ROOT="."']
    flags += [f'-D{name}_SYMBOL="{name}"' for name in ("ADAMW", "ACCUMULATE", "SUM_SQUARES")]
    flags += ["-DOFFSTEP_FEW_TARGETS"]  # every instruction set has the same source
    # By default the analyzer spends seconds on each function that can throw with a message.
    flags += ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=5000"]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        findings = "".join(pool.map(lambda unit: _check(unit, flags), _units(sources)))
    sys.exit(findings or None)


if __name__ == "__main__":
    main()
