"""Keeps a Ctrl-C from leaving a change half made."""

import signal
import threading
from collections.abc import Callable
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def uninterrupted(action: Callable[[], object]) -> None:
    """Runs an action that is safe to repeat until it has ended, and then raises any interrupt.

    Masking the signal would not do: only the main thread can, and other handlers raise too.
    """
    try:
        action()
    except Exception:
        raise
    except BaseException:
        uninterrupted(action)
        raise


def before_any_handler(action: Callable[[], object]) -> None:
    """For an action that cannot be repeated, since it runs the user's code. The handlers of the
    signals that stop or checkpoint a run wait for its end."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {x: signal.getsignal(x) for x in _STOPPING if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    received: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, received.__setitem__)
        action()
    finally:
        uninterrupted(lambda: [signal.signal(*pair) for pair in handlers.items()])
        for number, frame in received.items():
            handlers[number](number, frame)
