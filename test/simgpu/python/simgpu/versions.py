"""Refuses any build of PyTorch but the one that requirements.txt names."""

from __future__ import annotations

import importlib.util
import re
import runpy
import sys
from pathlib import Path

REQUIREMENTS = Path(__file__).parents[2] / "requirements.txt"


def require_supported_torch(torch_init_file: str) -> None:
    wanted = dict(re.findall(r"^([\w-]+)==([\d.]+)\.\*", REQUIREMENTS.read_text(), re.MULTILINE))
    release, cuda = wanted["torch"], wanted["nvidia-cuda-runtime"]
    found = runpy.run_path(str(Path(torch_init_file).with_name("version.py")))
    if found["__version__"].startswith(f"{release}.") and found["cuda"] == cuda:
        return
    build = f"for CUDA {found['cuda']}" if found["cuda"] else "without CUDA"
    raise ImportError(
        f"the simulated GPU needs PyTorch {release} built for CUDA {cuda}, and this is PyTorch "
        f"{found['__version__']} built {build}. With Python 3.11 or later, run: "
        f"{sys.executable} -m pip install --force-reinstall -r {REQUIREMENTS}"
    )


if __name__ == "__main__":
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    try:
        require_supported_torch(spec.origin)
    except ImportError as error:
        sys.exit(f"simgpu: {error}")
