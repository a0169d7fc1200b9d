"""Finds and ends the processes of one launched command, including those that have left its tree."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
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


def end_all(folder: str, roots: Iterable[int] = ()) -> None:
    """Asks them to end, and kills those that have not done so in time."""
    left = of_command(folder, roots)
    try:
        send(left, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while left and time.monotonic() < deadline:
            time.sleep(0.05)
            left = of_command(folder, left)
    finally:  # at once, after another Ctrl-C
        send(left, signal.SIGKILL)
    deadline = time.monotonic() + _GRACE_SECONDS
    while left and time.monotonic() < deadline:  # freeing their memory takes a while
        time.sleep(0.01)
        left = of_command(folder, left)
