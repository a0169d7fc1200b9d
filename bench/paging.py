"""The host time that paging itself adds to an iteration, for each weight.

A paged model and a resident one take turns on the CPU. Their matrices are the smallest that are
paged, and their batch is one row, so that nearly all of the time is Python's and the pager's.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offstep

WIDTH, BLOCKS, WEIGHTS_IN_BLOCK = 128, 16, 7
WEIGHTS = BLOCKS * WEIGHTS_IN_BLOCK
WARM_UPS = 3


class Case(NamedTuple):
    copies: bool  # if not, the budget holds every weight
    recomputes: bool = False
    steps: bool = False


CASES = {
    "no copies": Case(copies=False),
    "no copies, checkpointing": Case(copies=False, recomputes=True),
    "default budget": Case(copies=True),
    "default budget, checkpointing": Case(copies=True, recomputes=True),
    "default budget, checkpointing, AdamW": Case(copies=True, recomputes=True, steps=True),
}


def make_model() -> nn.Sequential:
    def block() -> nn.Sequential:
        layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(WEIGHTS_IN_BLOCK)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight)  # so that no value becomes denormal, which is slow
        return nn.Sequential(*layers)

    return nn.Sequential(*(block() for _ in range(BLOCKS)))


def timer_of(model: nn.Sequential, case: Case) -> Callable[[], float]:
    options: dict[str, Any] = {"lr": 1e-6, "offload_gradients": True, "threads": 1}
    optimizer = offstep.AdamW(model.parameters(), **options) if case.steps else None

    def seconds() -> float:
        start, x = time.perf_counter(), torch.ones(1, WIDTH, requires_grad=True)
        for block in model:
            x = checkpoint(block, x, use_reentrant=False) if case.recomputes else block(x)
        x.sum().backward()
        if optimizer:
            optimizer.step()
            optimizer.wait()
        (optimizer or model).zero_grad()
        return time.perf_counter() - start

    return seconds


def measure(case: Case, rounds: int) -> dict[str, float]:
    """Every figure is for one weight in one iteration."""
    resident, paged = make_model(), make_model()
    pager = offstep.page(paged, "cpu", gpu_bytes=None if case.copies else 1 << 30)
    timers = [timer_of(model, case) for model in (resident, paged)]
    for timer in timers * WARM_UPS:
        timer()
    before = pager.stats()["bytes_to_device"]
    pairs = [[timer() / WEIGHTS for timer in timers] for _ in range(rounds)]
    return {
        "resident_seconds": median(pair[0] for pair in pairs),
        "paged_seconds": median(pair[1] for pair in pairs),
        "added_seconds": median(pair[1] - pair[0] for pair in pairs),
        "copies": (pager.stats()["bytes_to_device"] - before) / (4 * WIDTH**2 * WEIGHTS * rounds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench paging", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="timed pairs (default: 30)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(1)
    results = {name: measure(case, arguments.rounds) for name, case in CASES.items()}
    if arguments.json:
        return print(json.dumps(results))
    print("| For each weight, in an iteration | Resident | Paged | Added | Copies |")
    print("|---|---|---|---|---|")
    for name, found in results.items():
        times = (f"{found[f'{x}_seconds'] * 1e3:.3f} ms" for x in ("resident", "paged", "added"))
        print(f"| {name} | {' | '.join(times)} | {found['copies']:.1f} |")


if __name__ == "__main__":
    main()
