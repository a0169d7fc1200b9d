"""The handle of the native optimizer."""

import atexit
import contextlib
import ctypes
import itertools
import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from offstep._native import abi
from offstep._native.interrupts import uninterrupted

_TOTALS = ("bytes_to_host", "bytes_to_device", "copies", "collectives", "skipped_steps")


class Engine:
    """Calls the native optimizer, and turns its statuses and warnings into Python's.

    The native optimizer is made at the first call, so the process may fork until then.
    """

    def __init__(self, config: abi.Config) -> None:
        self._handle = ctypes.c_void_p()
        self._destroy = abi.library.offstep_destroy  # modules are emptied at exit
        self._owner = 0
        self.closed = False
        self._turn = threading.RLock()  # so that close() never frees what a call is using
        self._groups: dict[int, bytes] = {}
        self._earlier_totals: Counter[str] = Counter()  # from before the last start
        self._raise_cause: Callable[[], None] | None = None
        self._warnings: dict[bytes, None] = {}
        self._config = config
        # A callback written in Python would swallow a Ctrl-C that came during the step.
        config.warn = abi.Warn(self._warnings.__setitem__)

    @property
    def is_running(self) -> bool:
        return bool(self._handle)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no threads and no state."""
        return self.is_running and os.getpid() != self._owner

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("offstep: this optimizer is closed")

    def start(
        self, ranks: abi.Ranks | None = None, raise_cause: Callable[[], None] | None = None
    ) -> None:
        """Collective if there are ranks. `raise_cause` raises what their callbacks have caught."""
        self.require_open()
        self._config.ranks = ctypes.pointer(ranks) if ranks else None
        self._owner, self._raise_cause = os.getpid(), raise_cause
        self._check(abi.library.offstep_create(self._config, self._handle))
        _started.add(self)

    def stop(self) -> None:
        """Frees the native optimizer. State that a tensor still views stays mapped."""
        if self.is_running and not self.is_inherited:
            with self._turn:
                handle, self._handle.value = self._handle.value, None
                self._destroy(handle)
        self._groups.clear()
        self._raise_cause = None

    def keep_totals(self) -> None:
        """Makes stats() go on counting from here after the next start."""
        if self.is_running:
            stats = self.stats()
            self._earlier_totals = Counter({key: stats[key] for key in _TOTALS})

    def close(self) -> None:
        self.closed = True
        self.stop()

    __del__ = close

    def _check(self, status: int) -> None:
        if status and self._raise_cause:
            self._raise_cause()
        abi.check(status)

    def _status_of(self, name: str, *arguments: Any) -> int:
        with self._turn:
            if not self._handle:
                self.start()
            status: int = getattr(abi.library, f"offstep_{name}")(self._handle, *arguments)
            return status

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._status_of(name, *arguments):
            self._check(status)

    def attempt(self, name: str, *arguments: Any) -> bool:
        """Returns False if the engine cannot do this yet."""
        status = self._status_of(name, *arguments)
        if status != abi.INVALID_STATE:
            self._check(status)
        return status == 0

    def ask(self, kind: Any, name: str, *arguments: Any) -> Any:
        """For a call whose last argument receives a struct or a number of this kind."""
        answer = kind()
        self.call(name, *arguments, answer)
        return getattr(answer, "value", answer)

    def pass_on_warnings(self) -> None:
        while self._warnings:
            message, _ = self._warnings.popitem()
            warnings.warn(message.decode(errors="replace"), RuntimeWarning, stacklevel=2)

    def set_group(self, index: int, values: abi.Group) -> None:
        if self._groups.get(index) != bytes(values):
            self._groups.pop(index, None)  # a Ctrl-C may come between the next two lines
            self.call("set_group", index, values)
            self._groups[index] = bytes(values)

    def call_then(self, then: Callable[[], None], name: str, *arguments: Any) -> None:
        """If the call succeeds, `then` runs to its end in spite of a Ctrl-C. It may run twice."""
        function, statuses = getattr(abi.library, f"offstep_{name}"), list[int]()

        def both() -> None:
            if not statuses:
                with self._turn:  # no Python runs between the call and the noting of its status
                    statuses.extend(itertools.starmap(function, [(self._handle, *arguments)]))
            if statuses == [0]:
                then()

        uninterrupted(both)
        self._check(statuses[0])

    def save(
        self, folder: bytes, notes: bytes, allows_pending_sums: bool, arrays: Sequence[abi.Array]
    ) -> None:
        listed = (abi.Array * len(arrays))(*arrays)
        self.call("private_save", folder, notes, allows_pending_sums, listed, len(listed))

    def load(
        self,
        folder: bytes,
        then: Callable[[], None] = lambda: None,
        arrays: Sequence[abi.Array] = (),
    ) -> None:
        self._groups.clear()
        self.call_then(
            then, "private_load", folder, (abi.Array * len(arrays))(*arrays), len(arrays)
        )

    def stats(self) -> dict[str, Any]:
        native = self.ask(abi.Stats, "get_stats")
        stats = {name: getattr(native, name) for name, *_ in abi.Stats._fields_[1:]}
        return stats | {key: stats[key] + self._earlier_totals[key] for key in _TOTALS}


class StateLease:
    """Keeps the state's memory mapped for as long as any tensor views it."""

    def __init__(self, engine: Engine) -> None:
        self.owner = os.getpid()  # a forked child does not get that memory
        handle = engine.ask(ctypes.c_void_p, "lease_state")
        weakref.finalize(self, abi.library.offstep_release_state, handle).atexit = False


_started: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _let_steps_end() -> None:
    """No worker may still be writing to a tensor when the interpreter frees it."""
    for engine in list(_started):
        if engine.is_running and not engine.is_inherited:
            with contextlib.suppress(RuntimeError):
                engine.call("wait")
