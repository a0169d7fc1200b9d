"""Writes C functions that refuse by name, one for every function of an NVIDIA library.

They are weak, so those that the simulator defines take their place.
"""

import re
import subprocess
import sys
from pathlib import Path

BODIES = {
    "cuda": 'simgpu_refuse("{}"); return 801; /* CUDA_ERROR_NOT_SUPPORTED */',
    "cudart": 'return simgpu_refuse_runtime("{}");',
    "nccl": 'return simgpu_refuse_nccl("{}");',
}


def functions_of(source):
    """The driver is not installed, so its functions are read from its header."""
    if source.endswith(".h"):
        text = subprocess.check_output(["cc", "-E", source], text=True)
        return re.findall(r"\bCUresult\s+(cu\w+)\s*\(", text)
    text = subprocess.check_output(["nm", "--dynamic", "--defined-only", source], text=True)
    return re.findall(r" [TW] (_*(?:cuda|p?nccl)\w+)", text)


def main():
    library, source, output = sys.argv[1:]
    lines = ["void simgpu_refuse(const char*);"]
    lines += [f"int simgpu_refuse_{kind}(const char*);" for kind in ("runtime", "nccl")]
    lines += [
        f"__attribute__((weak)) int {name}(void) {{ {BODIES[library].format(name)} }}"
        for name in sorted(set(functions_of(source)))
    ]
    Path(output).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
