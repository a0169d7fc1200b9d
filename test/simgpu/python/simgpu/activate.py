"""Makes the next `import torch` find the simulated GPU. A process that has none pays nothing."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


def _turn_off_what_cannot_run() -> None:
    """Libraries then take the paths that they have for a GPU without these."""
    sys.modules["triton"] = None  # type: ignore[assignment]
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    for name in os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        os.environ[name] = os.environ[name].replace("segments:True", "segments:False")


class _TorchLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module("simgpu.versions").require_supported_torch(self.path)
        # Once loaded, the stand-ins answer to their sonames, whatever PyTorch's RPATH says.
        importlib.import_module("simgpu.native")
        super().exec_module(module)
        importlib.import_module("simgpu.install").install()


class _TorchFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "torch" else None
        if spec and spec.origin:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


_turn_off_what_cannot_run()
sys.meta_path.insert(sys.meta_path.index(PathFinder), _TorchFinder)
