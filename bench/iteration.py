"""How long an iteration of Llama-3-8B takes beside its compute, SIMULATED.

The shipped Python and C++ run on the simulated GPU. Kernels and copies are timed waits, and copies
and the workers share one host memory bandwidth. docs/benchmarks.md describes the model.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from machines import ADAPTER_PARAMS, PARAMS, ROWS, Row, llama_3_8b

LABEL = "SIMULATED: no GPU was involved, and the machines' rates are assumptions."
HEADINGS = [
    "Row (simulated)", "Iteration", "Bound", "`plan`", "Idle in forward", "in backward", "between",
    "Other kernels", "Host bytes", "`stats()`", "Misses",
]  # fmt: skip


def plan(row: Row, scratch: Path) -> dict[str, Any]:
    """What `offload-bench plan` says of the whole model, for which it reads only a header."""
    shapes = {f"{name}.weight": {"dtype": "BF16", "shape": x} for name, x in llama_3_8b().items()}
    header, model = json.dumps(shapes).encode(), scratch / "model.safetensors"
    model.write_bytes(struct.pack("<Q", len(header)) + header)
    trained = ADAPTER_PARAMS if row.loop.lora else PARAMS
    flags = [*row.machine.plan_flags(), *row.loop.plan_flags(trained), "--json"]
    printed = subprocess.check_output(["offload-bench", "plan", str(model), *flags])
    found = row.loop.row_in(json.loads(printed))
    return {key: found[key] for key in ("least_ratio", "iteration_ratio", "bound")}


def simulate(name: str, dilation: float, iterations: int, scratch: Path) -> dict[str, Any] | None:
    """Rank 0's result, or None if a rank failed."""
    script = str(Path(__file__).with_name("simulated_row.py"))
    command = [sys.executable, script, name, str(dilation), str(iterations)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(ROWS[name].loop.ranks):
            words = [*command, str(rank), str(scratch / "store")]
            ranks.append(stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE)))
            stack.callback(ranks[-1].kill)  # the others would wait for a rank that failed
        while None in (statuses := [x.poll() for x in ranks]) and not any(statuses):
            time.sleep(0.5)
        return None if any(statuses) else dict(json.loads(ranks[0].communicate()[0]))


def cells_of(result: dict[str, Any]) -> list[str]:
    def share(seconds: float) -> str:
        return f"{round(seconds / result['compute_seconds'], 2) + 0.0:.2f}"

    waited = result["waited_seconds"]
    return [
        result["row"],
        f"{result['ratio']:.2f}",
        f"{result['plan']['least_ratio']:.2f}",
        f"{result['plan']['iteration_ratio']:.2f}, {result['plan']['bound']}",
        *map(share, result["idle_seconds"].values()),
        share(result["kernel_seconds"]),
        f"{result['host_bytes_per_param']:.1f}",
        "" if waited is None else f"{share(waited)}, {result['bound']}",
        "" if result["misses"] is None else str(result["misses"]),
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/dev bench iteration",
        description=__doc__,
        epilog="rows:\n  " + "\n  ".join(ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="WORDS",
        help='runs the rows whose names have all these words, as in "server 16K" (default: all)',
    )
    parser.add_argument("--iterations", type=int, default=2, help="to time in a row (default: 2)")
    parser.add_argument(
        "--dilation",
        type=float,
        help="how many times slower than life to run (default: 4 for the server, 1 for the "
        "desktop). More makes this machine's own speed and noise count for less",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    arguments = parser.parse_args()
    if arguments.iterations < 1:
        parser.error("--iterations must be at least 1")
    if arguments.dilation is not None and not 0.01 <= arguments.dilation <= 1000:
        parser.error("--dilation must be from 0.01 to 1000")
    chosen: set[str] = set()
    for words in arguments.rows or [""]:
        if not (found := {name for name in ROWS if set(words.split()) <= set(name.split())}):
            parser.error(f'no row has the words "{words}"; --help lists the rows')
        chosen |= {words} if words in found else found  # a whole name stands for that row alone
    arguments.rows = [name for name in ROWS if name in chosen]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # With --json, the table shows the progress.
    table = sys.stderr if arguments.json else sys.stdout
    print(f"{LABEL}\nTimes are multiples of the time of forward and backward.\n", file=table)
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|", file=table, flush=True)
    results, failed = [], []
    for name in arguments.rows:
        dilation = arguments.dilation or ROWS[name].machine.dilation
        with tempfile.TemporaryDirectory() as scratch:
            planned = plan(ROWS[name], Path(scratch))
            found = simulate(name, dilation, arguments.iterations, Path(scratch))
        if found is None:
            failed.append(name)
            continue
        results.append({"row": name, "dilation": dilation, **found, "plan": planned})
        print(f"| {' | '.join(cells_of(results[-1]))} |", file=table, flush=True)
    if arguments.json:
        print(json.dumps({"simulated": True, "rows": results, "failed": failed}))
    if failed:
        sys.exit(f"These rows failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
