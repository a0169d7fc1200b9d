"""Models the cycles of the bf16 update's inner loop on CPUs that this machine is not.

llvm-mca gives the figures. It assumes that every load hits the L1 cache, and it does not see the
work between blocks, so these are lower bounds and not measurements.
"""

import argparse
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNELS = {"default": "Plain<PureBf16>", "int8": "Int8"}
SOURCE = """
#include "simd/adamw-inl.h"
namespace offstep::simd::HWY_NAMESPACE {
auto* kept = &update<Version::usual, Bf16Arithmetic, PureBf16, MOMENTS, PureBf16>;
}
"""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str
    flags: str
    lanes: int
    cpus: tuple[str, ...]  # as LLVM names them

    @property
    def loop_elements(self) -> int:
        return max(32, 4 * self.lanes)  # kStrideElements


X86_CPUS = ("skylake-avx512", "icelake-server", "sapphirerapids", "znver4")
INSTRUCTION_SETS = [
    InstructionSet("AVX-512", "x86_64", "-march=skylake-avx512 -mtune=generic", 16, X86_CPUS),
    InstructionSet(
        "AVX2", "x86_64", "-march=haswell -maes -mtune=generic", 8, (*X86_CPUS, "znver3", "znver2")
    ),
    InstructionSet("NEON", "aarch64", "-march=armv8-a+crypto", 4, ("neoverse-n1", "neoverse-v2")),
]


def assembly(instructions: InstructionSet, moments: str) -> str:
    command = [f"{instructions.architecture}-linux-gnu-g++", *instructions.flags.split()]
    command += ["-std=c++20", "-O3", "-ffp-contract=off", f"-DMOMENTS={moments}", f"-I{ROOT}"]
    command += ["-idirafter", "/usr/include", "-S", "-o-", "-xc++", "-"]
    text = subprocess.check_output(command, input=SOURCE, text=True)
    return re.sub(r"(movi\tv\d+\.16b, 0x)f{14}", r"\1", text)  # LLVM takes no negative byte


def inner_loop(text: str, instructions: InstructionSet) -> list[str]:
    """The longest run of instructions that ends in a branch to its own start, and has no other."""
    longest: list[str] = []
    for label, body in re.findall(r"^(\.L\d+):\n((?:\t.*\n)*)", text, re.MULTILINE):
        lines = [line for line in body.splitlines() if not line.startswith("\t.")]
        end = next((at for at, line in enumerate(lines) if re.search(r"\.L\d+$", line)), None)
        if end is not None and lines[end].endswith(label):
            longest = max(longest, lines[:end], key=len)
    roots = sum("sqrt" in line for line in longest)
    if 2 * roots * instructions.lanes != instructions.loop_elements:
        raise SystemExit(f"for {instructions.name}, a stride is not one loop without branches")
    return longest


def cycles_of(loop: list[str], architecture: str, cpu: str) -> float:
    rounds = 200
    command = ["llvm-mca-19", f"-mtriple={architecture}", f"-mcpu={cpu}", f"-iterations={rounds}"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / rounds


def main() -> None:
    argparse.ArgumentParser(prog="tools/dev bench cycles", description=__doc__).parse_args()
    print("Modelled cycles for 16 elements, with the instructions in brackets\n")
    print(f"| CPU | Instruction set | {' | '.join(KERNELS)} |\n|---|---|{'---|' * len(KERNELS)}")
    for instructions in INSTRUCTION_SETS:
        loops = [
            inner_loop(assembly(instructions, moments), instructions)
            for moments in KERNELS.values()
        ]
        share = 16 / instructions.loop_elements
        for cpu in instructions.cpus:
            cells = [
                f"{share * cycles_of(loop, instructions.architecture, cpu):.1f} "
                f"({share * len(loop):.0f})"
                for loop in loops
            ]
            print(f"| {cpu} | {instructions.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
