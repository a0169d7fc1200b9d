"""Times save() and load() beside plainly writing and reading as many bytes, in turns."""

from __future__ import annotations

import argparse
import mmap
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import offstep


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def write_plainly(path: Path, data: memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def read_plainly(path: Path) -> mmap.mmap:
    """Into new memory on huge pages, as a fresh optimizer's is."""
    memory = mmap.mmap(-1, path.stat().st_size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    with path.open("rb") as file:
        file.readinto(memory)
    return memory


def evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(optimizer: offstep.AdamW, data: memoryview, folder: Path) -> dict[str, list[float]]:
    plain, saved = folder / "plain", folder / "saved"
    folder.mkdir()
    times = {
        "save": [
            seconds_of(lambda: optimizer.save(saved)),
            seconds_of(lambda: write_plainly(plain, data)),
        ]
    }
    evict(folder)
    for name in ("load, from the disk", "load, from the page cache"):
        fresh, kept = offstep.AdamW(optimizer.param_groups[0]["params"]), []
        times[name] = [
            seconds_of(lambda: fresh.load(saved)),  # noqa: B023
            seconds_of(lambda: kept.append(read_plainly(plain))),  # noqa: B023
        ]
        fresh.close()
    shutil.rmtree(folder)
    os.sync()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench checkpoint", description=__doc__)
    parser.add_argument("--params", type=int, default=250_000_000, help="default: 1 GB of state")
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    arguments = parser.parse_args()

    params = [torch.randn(arguments.params // 100).bfloat16().requires_grad_() for _ in range(100)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = offstep.AdamW(params)
    optimizer.step()
    data = torch.randn(arguments.params).numpy().data.cast("B")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        rounds = [
            one_round(optimizer, data, Path(scratch, "round")) for _ in range(arguments.rounds)
        ]

    print(
        f"{f'{data.nbytes / 1e9:.2f} GB of state':<28}{'offstep':>10}{'plain':>10}   ratio (range)"
    )
    for name in rounds[0]:
        ours, plain = (statistics.median(r[name][which] for r in rounds) for which in (0, 1))
        ratios = [r[name][0] / r[name][1] for r in rounds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:<28}{ours:>8.3f} s{plain:>8.3f} s   {spread}")


if __name__ == "__main__":
    main()
