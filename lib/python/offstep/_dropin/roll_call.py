"""Finds out, before a framework saves a sharded optimizer, whether every rank is going to.

A collective cannot ask this, since it would be matched with whichever one the others start next.
So the ranks meet in their group's store. A rank that is only slow is waited for. One that has
ended, or has started a collective that the waiting ranks have not, can never come.
"""

import atexit
import contextlib
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from offstep._dist.collectives import open_collectives
from offstep._dist.groups import gather_json, reachable_device
from offstep._torch.distributed import describe_backend

_ALL_CAME = "all came"
_POLL_SECONDS = 0.2


def _unhook(reference: Any, hook_id: int) -> None:
    if (group := reference()) is not None:
        group.unregister_pre_hook(hook_id)


def _collective_counter(group: Any) -> Callable[[Any], int]:
    """gloo's own count includes send and recv, which only a pair of ranks have alike."""
    if dist.get_backend(group) != "nccl" and hasattr(group, "register_pre_hook"):
        count = 0

        def hook(operation: Any) -> None:
            nonlocal count
            count += operation.name.name not in ("SEND", "RECV")

        group.register_pre_hook(id(hook), hook)
        # torch would free the hook after the interpreter has gone, and crash.
        atexit.register(_unhook, weakref.ref(group), id(hook))
        return lambda _: count
    if dist.get_backend(group) == "nccl" or group.size() == 2:
        return lambda group: int(group._get_sequence_number_for_group())
    return lambda _: 0


def _process_space() -> str:
    """Is equal for processes that see each other under the same ids."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(os.stat("/proc").st_dev)
    except OSError:
        return uuid.uuid4().hex


def _has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)


class RollCall:
    """One rank's part in its group's meetings. A thread answers for it while it is elsewhere."""

    def __init__(self, group: Any, params: Iterable[Tensor]) -> None:
        device, space = reachable_device(group, params), _process_space()
        own = (uuid.uuid4().hex, space, os.getpid())
        ranks = gather_json(open_collectives(group, device), own)
        self._prefix = f"offstep/{ranks[0][0]}"  # a store may outlive its group
        self._neighbours = {rank: pid for rank, (_, at, pid) in enumerate(ranks) if at == space}
        self._group, self._rank, self._pid = weakref.ref(group), group.rank(), os.getpid()
        # Rank 0 may serve the store, which must then end with the group, to free its port.
        self._kept_store = group.get_group_store() if self._rank else None
        self._timeout_seconds = describe_backend(group, device)[1]
        self._count = _collective_counter(group)
        self._meeting = 0
        self._turn, self._exiting = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="offstep-roll-call", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _store(self) -> Any:
        return self._kept_store or self._live_group().get_group_store()

    def _live_group(self) -> Any:
        if (group := self._group()) is None:
            raise ValueError("offstep: the optimizer's process group has been destroyed")
        dist.get_backend(group)  # which raises likewise
        return group

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{self._meeting}/{name}"

    def _skip_decided(self, store: Any) -> None:
        while store.check([self._key("verdict")]):
            self._meeting += 1

    def _decide(self, store: Any, verdict: str) -> None:
        store.compare_set(self._key("verdict"), "", verdict)  # the first one stands

    def _answer(self) -> None:
        count, store = self._count(self._live_group()), self._store()
        self._skip_decided(store)
        if store.check([key := self._key("collectives")]) and count > int(store.get(key)):
            self._decide(store, f"rank {self._rank} has gone on to a backward, step or collective")

    def _watch(self) -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # the store is gone
            with contextlib.suppress(ValueError):  # the group has been destroyed
                while not self._exiting.wait(_POLL_SECONDS):
                    with self._turn:
                        self._answer()
            self._store().set(f"{self._prefix}/left", str(self._rank))
        self._kept_store = None

    def _stop(self) -> None:
        if os.getpid() == self._pid:
            self._exiting.set()
            self._thread.join(1)  # a thread that is inside torch as Python ends would abort it

    def _who_has_left(self, store: Any) -> int | None:
        # Ranks that save from an exit handler have all said that they have left.
        if threading.main_thread().is_alive() and store.check([key := f"{self._prefix}/left"]):
            return int(store.get(key))
        return next((rank for rank, pid in self._neighbours.items() if _has_ended(pid)), None)

    def _meet(self, group: Any) -> str:
        store, start = self._store(), time.monotonic()
        self._skip_decided(store)
        store.set(self._key("collectives"), str(self._count(group)))
        if store.add(self._key("present"), 1) == group.size():
            self._decide(store, _ALL_CAME)
        # Waits for the others, so that nothing is written or removed for a save that cannot end.
        while not store.check([self._key("verdict")]):
            waited = time.monotonic() - start
            if (rank := self._who_has_left(store)) is not None:
                self._decide(store, f"rank {rank} has ended")
            elif waited > self._timeout_seconds:
                self._decide(store, "the others have let the process group time out")
            else:
                time.sleep(min(0.001 + waited / 10, _POLL_SECONDS))
        return str(store.get(self._key("verdict")).decode())

    def attend(self, call: str) -> None:
        try:
            group = self._live_group()
        except ValueError:
            return  # a save that needs the group will say so
        with self._turn:
            try:
                verdict = self._meet(group)
            except RuntimeError as error:
                verdict = f"the rank that serves the group's store ({error}) has ended"
        if verdict != _ALL_CAME:
            raise RuntimeError(
                f"offstep: rank {self._rank} called {call}(), but {verdict} without calling it. "
                "Each rank holds only a slice of the optimizer's state, so call it on every rank, "
                "and not under a test such as `if rank == 0`. No checkpoint has been changed"
            )


_roll_calls: weakref.WeakKeyDictionary[Any, RollCall] = weakref.WeakKeyDictionary()


def prepare(group: Any, params: Iterable[Tensor]) -> None:
    """Is called on every rank of the group, while they are known to be at the same point."""
    if group not in _roll_calls and group.size() > 1 and hasattr(group, "get_group_store"):
        _roll_calls[group] = RollCall(group, params)


def attend(groups: Iterable[Any], call: str) -> None:
    """Returns once every rank of these groups has come to `call`, and raises if one never will."""
    for group in dict.fromkeys(groups):
        if group is not None and group in _roll_calls:
            _roll_calls[group].attend(call)
