"""The host memory that paged weights live in. Each has a flat tensor, on a storage of its own."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import torch
from torch import Tensor

from offstep._torch.forks import hide_from_children

_NOT_INHERITED = (
    "offstep: a forked process does not inherit paged weights. Give it "
    "copy.deepcopy(model.state_dict())"
)
_MADV_PAGEOUT = 21
_libc = ctypes.CDLL(None)
_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def allocate(count: int, dtype: torch.dtype) -> Tensor:
    """Memory that a forked child does not get, since pinned pages would be copied for it."""
    try:
        mapping = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"offstep: cannot map host memory for a paged weight: {error}") from None
    flat = torch.frombuffer(mapping, dtype=dtype)
    _advise(flat, mmap.MADV_HUGEPAGE)
    _mappings[flat.data_ptr()] = mapping
    set_inherited(flat, False)
    return flat


def is_allocated_here(flat: Tensor) -> bool:
    return flat.data_ptr() in _mappings


def set_inherited(flat: Tensor, is_inherited: bool) -> None:
    if is_allocated_here(flat):
        _advise(flat, mmap.MADV_DOFORK if is_inherited else mmap.MADV_DONTFORK)
        hide_from_children(flat, None if is_inherited else _NOT_INHERITED)


def borrow(tensor: Tensor) -> Tensor:
    """A dense tensor's own memory."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor.untyped_storage()  # type: ignore[attr-defined]
    return torch.frombuffer(memory, dtype=tensor.dtype)


class MappedFiles:
    """The parts of this process's memory that files are mapped to."""

    def __init__(self) -> None:
        rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
        self._ranges = [
            range(*(int(end, 16) for end in row[0].split(b"-")))
            for row in rows
            if row[4] != b"0" and not row[5].startswith((b"/dev/", b"/memfd:", b"/SYSV"))
        ]

    def __contains__(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not (is_plain and tensor.is_cpu) or tensor.untyped_storage().resizable():
            return False
        address = tensor.data_ptr()
        return any(address in mapped for mapped in self._ranges)


def drop_from_ram(mapped: Tensor) -> None:
    """Its values stay, in the file."""
    _advise(mapped, _MADV_PAGEOUT)


def return_freed_memory() -> None:
    """malloc keeps freed blocks of up to 32 MiB, which would add up to a second model."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def _advise(tensor: Tensor, advice: int) -> None:
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    size = tensor.data_ptr() + tensor.nbytes - start
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


def _never_unmap() -> None:
    """In a child those addresses are free, and may come to hold something else."""
    for mapping in list(_mappings.values()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))
    _mappings.clear()


os.register_at_fork(after_in_child=_never_unmap)
