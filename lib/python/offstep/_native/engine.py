"""Owns one native optimizer."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from offstep._dist.collectives import Collectives
from offstep._native import abi
from offstep._options import Options, native_group


class Lease:
    """Keeps the state's memory mapped for as long as any tensor views it."""

    def __init__(self, engine: Engine) -> None:
        handle = ctypes.c_void_p()
        engine.call("lease_state", handle)
        weakref.finalize(self, abi.library.offstep_release_state, handle).atexit = False


class Engine:
    def __init__(self, options: Options, collectives: Collectives | None = None) -> None:
        self._handle = ctypes.c_void_p()
        self.collectives = collectives
        self._destroy = abi.library.offstep_destroy  # modules are emptied at exit
        self._owner = os.getpid()
        self._turn = threading.RLock()  # so that close() never frees what a call is using
        self._groups: dict[int, bytes] = {}
        self._warnings: dict[bytes, None] = {}
        # A callback written in Python would swallow a Ctrl-C that came during the step.
        self._warn = abi.Warn(self._warnings.__setitem__)
        config = options.native_config()
        config.warn = self._warn
        if collectives:
            config.ranks = ctypes.pointer(collectives.describe(options.reduce_gradients))
        self._check(abi.library.offstep_create(config, self._handle))
        _open_engines.add(self)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no threads and no state."""
        return os.getpid() != self._owner

    def _check(self, status: int) -> None:
        if status and self.collectives:
            self.collectives.raise_failure()
        abi.check(status)

    def _status_of(self, name: str, *arguments: Any) -> int:
        with self._turn:
            if not self._handle:
                raise RuntimeError("offstep: this optimizer is closed")
            status: int = getattr(abi.library, f"offstep_{name}")(self._handle, *arguments)
            return status

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._status_of(name, *arguments):
            self._check(status)

    def attempt(self, name: str, *arguments: Any) -> bool:
        """Returns False if the call has to wait for another time."""
        status = self._status_of(name, *arguments)
        if status != abi.INVALID_STATE:
            self._check(status)
        return status == 0

    def state_of(self, index: int) -> abi.State:
        state = abi.State()
        self.call("get_state", index, state)
        return state

    def norm(self, name: str, *arguments: Any) -> float:
        norm = ctypes.c_double()
        self.call(name, *arguments, norm)
        return norm.value

    def pass_on_warnings(self) -> None:
        while self._warnings:
            message, _ = self._warnings.popitem()
            warnings.warn(message.decode(errors="replace"), RuntimeWarning, stacklevel=2)

    def set_groups(self, groups: list[dict[str, Any]]) -> None:
        for index, group in enumerate(groups):
            values = native_group(group, index)
            if self._groups.get(index) == bytes(values):
                continue
            try:
                self.call("set_group", index, values)
            except ValueError as error:
                raise ValueError(f"{error} (in parameter group {index})") from None
            self._groups[index] = bytes(values)

    def read_group(self, index: int) -> abi.Group:
        group = abi.Group()
        self.call("get_group", index, group)
        return group

    def load(self, folder: bytes, then: Callable[[], None] = lambda: None) -> None:
        """`then` runs if the engine has loaded, even if a Ctrl-C came meanwhile."""
        self._groups.clear()
        statuses: list[int] = []
        try:
            with self._turn:  # no Python runs between the call and the noting of its status
                statuses.extend(map(abi.library.offstep_load, [self._handle], [folder], [True]))
        finally:
            if statuses == [0]:
                then()
        self._check(statuses[0])

    def stats(self) -> abi.Stats:
        stats = abi.Stats()
        self.call("get_stats", stats)
        return stats

    def close(self) -> None:
        if self.inherited:
            return
        with self._turn:
            handle, self._handle.value = self._handle.value, None
            self._destroy(handle)

    def __del__(self) -> None:
        if self._handle:
            self.close()


_open_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _let_steps_end() -> None:
    """No worker may still be writing to a tensor when the interpreter frees it."""
    for engine in list(_open_engines):
        if not engine.inherited:
            with contextlib.suppress(RuntimeError):
                engine.call("wait")
