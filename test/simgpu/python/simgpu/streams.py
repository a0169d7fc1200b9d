"""Runs Python functions on the threads of the simulated streams."""

from __future__ import annotations

import gc
import itertools
import threading
import traceback
from collections import Counter
from collections.abc import Callable

from simgpu import native

Work = Callable[[], None]

launched: Counter[str] = Counter()  # by operator
_queued: dict[int, Work] = {}
_captured: dict[int, Work] = {}  # kept, since a graph may be replayed at any time
_tickets = itertools.count()
_is_closed = False


class _Collector:
    """Keeps garbage collection off streams' threads, where a finalizer would wait for itself."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pauses = 0
        self._threshold = 0

    # These have no `with`, since even that allocates, and so may start a collection.
    def pause(self) -> None:
        self._lock.acquire()
        self._pauses += 1
        if self._pauses == 1:
            self._threshold = gc.get_threshold()[0]
            gc.set_threshold(0)
        self._lock.release()

    def resume(self) -> None:
        self._lock.acquire()
        self._pauses -= 1
        if self._pauses == 0:
            gc.set_threshold(self._threshold)
        self._lock.release()


_collector = _Collector()


def _run(ticket: int) -> None:
    _collector.pause()
    try:
        (_captured.get(ticket) or _queued.pop(ticket))()
    except BaseException:
        native.kernel_failed(f"a kernel failed: {traceback.format_exc()}".encode())
    finally:
        _collector.resume()


_entry = native.Entry(_run)


def enqueue(stream: int, work: Work, is_capturing: bool, moved_bytes: int) -> None:
    """Runs `work` after all that is on the stream already."""
    if _is_closed:
        native.check(native.drain(stream))
        work()
        return
    ticket = next(_tickets)
    (_captured if is_capturing else _queued)[ticket] = work
    native.check(native.launch(stream, _entry, ticket, moved_bytes))


def close() -> None:
    """No other thread can run Python once the interpreter is going, so later work runs at once."""
    global _is_closed
    _is_closed = True
    native.give_up_collectives_in(10)
    native.drain_all()
