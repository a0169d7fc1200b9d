"""Acts on modules once they have been imported, so that those that go unused cost nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_actions: dict[str, list[Callable[[ModuleType], None]]] = {}
_executing: set[str] = set()
_sought: set[str] = set()


class _Loader:
    """Loads a module as its own loader does, and then runs the module's actions."""

    def __init__(self, spec: Any) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        _executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.discard(name)
        for action in _actions.pop(name, ()):
            action(module)


class _Finder:
    """Asks the other finders for a watched module."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _actions or name in _sought:  # another such finder asks this one in turn
            return None
        _sought.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (x.find_spec(name, path, target) for x in finders)), None)
        finally:
            _sought.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


def watch(name: str) -> None:
    """Lets a later when_imported() tell a module that is only half executed from a whole one."""
    _actions.setdefault(name, [])
    if _Finder not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules and name not in _executing:
        action(sys.modules[name])
    else:
        watch(name)
        _actions[name].append(action)
