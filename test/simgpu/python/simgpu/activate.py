"""Makes the next `import torch` find the simulated GPU. A process that has none pays nothing."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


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


sys.meta_path.insert(0, _TorchFinder)
