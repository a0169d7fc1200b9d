"""Keeps a Ctrl-C from leaving a change half made."""

from collections.abc import Callable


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
