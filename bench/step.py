"""Times offstep's step beside torch's fused AdamW, DeepSpeedCPUAdam and the memory roof."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import chart
from scenes import SCENES, bytes_for, heats_of, run_heat

SPARE_BYTES = 1.5e9  # for the libraries, and the compiler that DeepSpeed runs


def ask_offload_bench(*arguments: str) -> dict[str, Any]:
    command = ["offload-bench", *arguments, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode != 0:
        sys.exit(done.returncode)  # it has said why
    answer: dict[str, Any] = json.loads(done.stdout)
    return answer


def run_scene(name: str, arguments: argparse.Namespace, room: float) -> dict[str, Any]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # where DeepSpeed logs
    torch.set_num_threads(arguments.threads)
    sizes = SCENES[name].sizes(arguments.params)
    params = sum(sizes)
    pairs = [
        pair for pair in SCENES[name].pairs if arguments.deepspeed or "DeepSpeed" not in pair[1]
    ]
    heats = heats_of(pairs, params, room)
    repeats = max(1, round(arguments.repeats * SCENES[name].share_of_rounds))
    comparisons = [
        comparison
        for number, heat in enumerate(heats, 1)
        for comparison in run_heat(f"{name}, heat {number} of {len(heats)}", sizes, heat, repeats)
    ]
    return {
        "params": params,
        "tensors": len(sizes),
        "repeats": repeats,
        "comparisons": sorted(comparisons, key=lambda c: pairs.index((c["ours"], c["theirs"]))),
        "left_out": [
            {"ours": pair[0], "theirs": pair[1], "bytes": bytes_for([pair], params)}
            for pair in pairs
            if not any(pair in heat for heat in heats)
        ],
    }


def run_apart(name: str, arguments: argparse.Namespace, room: float) -> dict[str, Any]:
    """In a new process, since PyTorch reads these variables only once."""
    environment = {
        "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for the peers, as offstep gives itself
        "OMP_NUM_THREADS": str(arguments.threads),
        **dict(SCENES[name].environment),
    }
    with (
        patch.dict(os.environ, environment),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(run_scene, name, arguments, room).result()


def print_scene(name: str, scene: dict[str, Any]) -> None:
    print(f"\n{name}: {scene['params']:,} parameters, tensors: {scene['tensors']}")
    print(f"{'':<27}{'ms':>8}   {'against':<27}{'ms':>8}   speed (quartiles)")
    for one in scene["comparisons"]:
        print(
            f"{one['ours']:<27}{one['our_seconds'] * 1e3:8.1f}   "
            f"{one['theirs']:<27}{one['their_seconds'] * 1e3:8.1f}   "
            f"{one['speed']:.2f}x ({one['quartiles'][0]:.2f} to {one['quartiles'][1]:.2f})"
        )
    for one in scene["left_out"]:
        print(f"{one['ours']:<38}{one['theirs']:<38}no room for {one['bytes'] / 1e9:,.0f} GB")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("--params", type=int, default=2**27)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--threads", type=int, help="for every contender; default: all cores")
    parser.add_argument(
        "--scenes", nargs="+", choices=SCENES, help="default: all, but avx2 only beside AVX-512"
    )
    parser.add_argument("--no-deepspeed", dest="deepspeed", action="store_false")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).parent.parent / "build/bench",
        metavar="FOLDER",
        help="for step.json and step.png; default: build/bench",
    )
    parser.add_argument("--json", action="store_true", help="print step.json, and no tables")
    arguments = parser.parse_args()
    if min(arguments.params, arguments.repeats) < 1:
        parser.exit(2, f"{parser.prog}: --params and --repeats must be at least 1\n")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(2, f"{parser.prog}: --out: {error}\n")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    threads = [] if arguments.threads is None else [f"--threads={arguments.threads}"]
    machine = ask_offload_bench("step", "--params=1", *threads)
    arguments.threads, target = machine["threads"], machine["simd_target"]
    room = (ask_offload_bench("plan", "1")["free_host_bytes"] or float("inf")) - SPARE_BYTES
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ["offstep", "torch"] + ["deepspeed"] * arguments.deepspeed
    result: dict[str, Any] = {
        "cpu": cpu[1] if cpu else os.uname().machine,
        "simd_target": target,
        "threads": arguments.threads,
        "versions": {package: version(package) for package in packages},
        "scenes": {},
    }
    setting = f"{result['cpu']}, {target}, {arguments.threads} threads"
    if not arguments.json:
        print(setting, *(f"{p} {v}" for p, v in result["versions"].items()), sep="; ")
        print('"mixed" is a bf16 model with fp32 master weights and moments, casts included.')
    for name in arguments.scenes or [s for s in SCENES if s != "avx2" or target == "avx512"]:
        scene = result["scenes"][name] = run_apart(name, arguments, room)
        (arguments.out / "step.json").write_text(json.dumps(result, indent=1) + "\n")
        if name == "flat" and scene["comparisons"]:
            title = f"{scene['params']:,} parameters; {setting}"
            chart.draw(scene["comparisons"], title, arguments.out / "step.png")
        if not arguments.json:
            print_scene(name, scene)
    print(json.dumps(result) if arguments.json else f"\nWritten to {arguments.out}")
    if not any(scene["comparisons"] for scene in result["scenes"].values()):
        sys.exit("tools/dev bench: nothing fits in memory; try a smaller --params")


if __name__ == "__main__":
    main()
