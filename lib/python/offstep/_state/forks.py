"""Turns a forked child's use of the state, which is not mapped there, from a crash into an error.

If the child inherited it, each step would copy the whole state while a DataLoader's worker lives.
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
_storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # with addresses


def hide_from_children(view: Tensor) -> Tensor:
    storage = view.untyped_storage()
    _storages[storage] = storage.data_ptr()
    return view


def _lock_all() -> None:
    while _storages:
        storage, address = _storages.popitem()
        if storage.data_ptr() == address:  # or it has moved to shared memory
            lock_storage(storage, NOT_INHERITED)


os.register_at_fork(after_in_child=_lock_all)
