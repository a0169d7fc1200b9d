"""The handle of the native pager."""

import ctypes
import itertools
from typing import Any

from offstep._native import abi


class NativePager:
    """Keeps all the memory that the native pager uses, so that none is freed before it."""

    def __init__(self, device: int) -> None:
        self.handle = ctypes.c_void_p()
        self._destroy = abi.library.offstep_pager_destroy  # modules are emptied at exit
        self._owners: dict[int, object] = {}
        self._memory: object = None
        self._indices = itertools.count()
        abi.check(abi.library.offstep_pager_create(device, self.handle))

    def __del__(self) -> None:
        self._destroy(self.handle)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(abi.library, f"offstep_pager_{name}")(self.handle, *arguments):
            abi.check(status)

    @property
    def count(self) -> int:
        return len(self._owners)

    def add(self, name: str, owner: object, address: int, size: int, pins: bool) -> int:
        index = next(self._indices)
        self._owners[index] = owner
        self.call("add", index, name.encode(errors="replace"), address, size, pins)
        return index

    def remove(self, index: int) -> None:
        """May run in a finalizer, so it keeps the memory of a weight that it cannot remove."""
        if abi.library.offstep_pager_remove(self.handle, index) == 0:
            del self._owners[index]

    def set_memory(self, owner: object, address: int | None, size: int) -> None:
        earlier = self._memory
        self._memory = (earlier, owner)
        self.call("set_memory", address, size)
        self._memory = owner

    def stats(self) -> abi.PagerStats:
        self.call("get_stats", stats := abi.PagerStats())
        return stats
