"""Prints the folder that holds cuda.h: a CUDA Toolkit's, or that of NVIDIA's PyPI package."""

import os
import sys
from pathlib import Path


def main() -> None:
    toolkits = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [Path(root, "include") for root in (*toolkits, "/usr/local/cuda") if root]
    for entry in sys.path:
        folders += sorted(Path(entry).glob("nvidia/*/include"))
    if prefix := os.environ.get("CONDA_PREFIX"):
        folders += Path(prefix).glob("targets/*/include")
    print(next((folder.resolve() for folder in folders if (folder / "cuda.h").is_file()), ""))


if __name__ == "__main__":
    main()
