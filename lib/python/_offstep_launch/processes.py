"""Finds and ends the processes of one launched command, including those that have left its tree."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable, Set
from pathlib import Path

from _offstep_launch import ledger

_GRACE_SECONDS = 10


def _has_ledger(process: Path, folder: str) -> bool:
    prefix = f"{ledger.VARIABLE}=".encode()
    with contextlib.suppress(OSError):  # it is another user's
        for entry in (process / "environ").read_bytes().split(b"\0"):
            if entry.startswith(prefix):
                return folder in os.fsdecode(entry[len(prefix) :]).split(os.pathsep)
    return False


def of_command(folder: str, roots: Iterable[int] = ()) -> set[int]:
    """Those that were started with this ledger, and all that descend from them or from `roots`."""
    found, parents = set(roots), {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            state, parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(process.name)] = int(parent)
                if _has_ledger(process, folder):
                    found.add(int(process.name))
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return (found & parents.keys()) - {os.getpid()}


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def end_all(
    folder: str,
    roots: Iterable[int] = (),
    asked: Set[int] = frozenset(),
    seconds: float = _GRACE_SECONDS,
    is_urged: Callable[[], bool] = bool,
) -> None:
    """Asks them to end, unless they have been `asked`, and kills those that do not in time."""
    left = of_command(folder, roots)

    def wait(seconds: float, gives_up: Callable[[], bool]) -> None:
        nonlocal left
        deadline = time.monotonic() + seconds
        while left and time.monotonic() < deadline and not gives_up():
            time.sleep(0.05)
            left = of_command(folder, left)

    try:
        send(left - asked, signal.SIGTERM)
        wait(min(seconds, _GRACE_SECONDS), is_urged)
        if left and seconds > _GRACE_SECONDS and not is_urged():
            ledger.say(f"waiting for processes {sorted(left)}. Another signal kills them")
            wait(seconds - _GRACE_SECONDS, is_urged)
    finally:  # at once, after another Ctrl-C
        send(left, signal.SIGKILL)
    if left:
        ledger.say(f"killed processes {sorted(left)}, which the command had left behind")
    wait(_GRACE_SECONDS, bool)  # freeing their memory takes a while
