"""Deals with frameworks without importing them, so that those that go unused cost nothing."""

import importlib.abc
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


class _Finder(importlib.abc.MetaPathFinder):
    """Finds one module as usual, and runs an action once it has been executed."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is None:
            return None
        loader, action = spec.loader, self._action

        class Loader:
            def __getattr__(self, attribute: str) -> Any:
                return getattr(loader, attribute)

            def exec_module(self, module: ModuleType) -> None:
                spec.loader = module.__loader__ = loader
                loader.exec_module(module)
                action(module)

        spec.loader = Loader()
        return spec


def is_instance(value: Any, module: str, name: str) -> bool:
    """A class whose module has not been imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_lightnings(value: Any, module: str, name: str) -> bool:
    return any(is_instance(value, f"{package}.{module}", name) for package in LIGHTNING)


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))
