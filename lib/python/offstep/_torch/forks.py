"""Turns a forked child's use of the state or of paged weights into an error, and no crash.

They are not mapped there, or each step would copy them all while a DataLoader's worker lives.
"""

import os
import weakref
from typing import Any

from torch import Tensor

from offstep._torch.interception import lock_storage

NOT_INHERITED = (
    "offstep: a forked process does not inherit the optimizer's state. Give it "
    "copy.deepcopy(optimizer.state_dict()), or send it the state dict through a queue"
)
# With their addresses, and what to tell a child that uses them.
_storages: weakref.WeakKeyDictionary[Any, tuple[int, str | None]] = weakref.WeakKeyDictionary()


def hide_from_children(view: Tensor, message: str | None = NOT_INHERITED) -> Tensor:
    """With no message, they may use it again."""
    storage = view.untyped_storage()
    _storages[storage] = (storage.data_ptr(), message)
    return view


def _lock_all() -> None:
    while _storages:
        storage, (address, message) = _storages.popitem()
        if message and storage.data_ptr() == address:  # or it has moved to shared memory
            lock_storage(storage, message)


os.register_at_fork(after_in_child=_lock_all)
