"""The pinned memory that holds state between steps, and its copies on the device."""

import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._classes.nested import Path
from offstep._native import abi
from offstep._params.checks import fills_its_memory
from offstep._torch import cuda
from offstep._torch.forks import hide_from_children

_ALIGNMENT_BYTES = 64


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def host_bytes_at(address: int, size: int, owner: object = None) -> Tensor:
    if size == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    memory: Any = (ctypes.c_char * size).from_address(address)
    memory.owner = owner
    return torch.frombuffer(memory, dtype=torch.uint8)


def require_host_room(size: int, what: str, ranks_on_machine: int = 1) -> None:
    free = abi.library.offstep_free_host_bytes() if size else -1
    if 0 <= free < size * ranks_on_machine:
        each = f" on each of {ranks_on_machine} ranks" * (ranks_on_machine > 1)
        raise MemoryError(
            f"offstep: {what} needs {size / 1e9:.3g} GB of host memory{each}, but only "
            f"{free / 1e9:.3g} GB is free. Freeze some parameters, give some to AdamW with "
            'moments="int8", or add memory'
        )


class Slab:
    """Stays mapped and pinned for as long as a block or a tensor has it."""

    def __init__(self, device: int, size: int) -> None:
        handle, address, is_pinned = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int32()
        cuda.before_pinning([device])
        abi.check(abi.library.offstep_private_allocate(device, size, handle, address, is_pinned))
        weakref.finalize(self, abi.library.offstep_private_free, handle).atexit = False
        self.address, self.is_pinned = address.value or 0, bool(is_pinned)
        if not self.is_pinned:
            warnings.warn(
                "offstep: cannot pin all of the optimizer's state, as happens under WSL2 and in "
                "some containers. Copies of the rest are slower, and make the GPU wait",
                RuntimeWarning,
                stacklevel=1,
            )


class Leaf(NamedTuple):
    """Where one tensor lies in a block."""

    offset: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


Layout = dict[Path, Leaf]


def layout_of(tensors: dict[Path, Tensor]) -> Layout:
    layout, end = {}, 0
    for path, x in tensors.items():
        dense = x if fills_its_memory(x) else torch.empty(x.shape, device="meta")
        layout[path] = Leaf(end, x.dtype, x.shape, dense.stride())
        end += _padded(layout[path].size)
    return layout


class Region(NamedTuple):
    """Some host memory. One copy takes neighbours that have the same `owner`."""

    address: int
    size: int
    owner: object
    # How much one copy may take from an address, or 0 for all. None if all is pinned as one.
    run_at: Callable[[int], int] | None = None


class Block(NamedTuple):
    """The tensors of one parameter's state, end to end."""

    region: Region
    layout: Layout

    def view(self, path: Path) -> Tensor:
        """It has a storage of its own, so that saving it does not save the slab."""
        leaf, (address, _, slab, _) = self.layout[path], self.region
        if leaf.size == 0:
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        flat = host_bytes_at(address + leaf.offset, leaf.size, slab).view(leaf.dtype)
        return hide_from_children(flat.as_strided(leaf.shape, leaf.strides).detach())

    def is_at(self, address: int, tensors: dict[Path, Tensor]) -> bool:
        """Whether these are the block's tensors, with the block or its copy at that address."""
        return tensors.keys() == self.layout.keys() and all(
            (x.dtype, x.shape, x.stride()) == leaf[1:]
            and (x.data_ptr() == address + leaf.offset or not leaf.size)
            for x, leaf in zip(
                map(tensors.__getitem__, self.layout), self.layout.values(), strict=True
            )
        )


def allocate_blocks(device: int, layouts: list[Layout]) -> list[Block]:
    """In one slab, so that tensors that are stepped together travel together."""
    sizes = [sum(_padded(leaf.size) for leaf in layout.values()) for layout in layouts]
    slab = Slab(device, sum(sizes)) if any(sizes) else None
    blocks, address = [], slab.address if slab else 0
    for layout, size in zip(layouts, sizes, strict=True):
        blocks.append(Block(Region(address, size, slab), layout))
        address += size
    return blocks


class DeviceCopy:
    """One buffer on the device, with room for some regions. It belongs to the current stream."""

    def __init__(self, regions: list[Region], device: torch.device) -> None:
        self._runs: list[tuple[int, Region]] = []  # each with its offset in the buffer
        self._offsets: dict[int, int] = {}
        end = 0
        for region in sorted((x for x in regions if x.size), key=lambda x: x.address):
            start, last = self._runs[-1] if self._runs else (0, None)
            if last and last.owner is region.owner and last.address + last.size == region.address:
                self._runs[-1] = start, last._replace(size=last.size + region.size)
            else:
                end = _padded(end) + region.address % _ALIGNMENT_BYTES
                self._runs.append((end, region))
            self._offsets[region.address], end = end, end + region.size
        self._buffer = torch.empty(_padded(end), dtype=torch.uint8, device=device)
        self._typed: dict[torch.dtype, Tensor] = {}

    def address_of(self, region: Region) -> int:
        return self._buffer.data_ptr() + self._offsets.get(region.address, 0)

    def view(self, region: Region, leaf: Leaf) -> Tensor:
        if leaf.size == 0:
            return self._buffer.new_empty(leaf.shape, dtype=leaf.dtype)
        if leaf.dtype not in self._typed:
            self._typed[leaf.dtype] = self._buffer.view(leaf.dtype)
        offset = (self._offsets[region.address] + leaf.offset) // leaf.dtype.itemsize
        return self._typed[leaf.dtype].as_strided(leaf.shape, leaf.strides, offset)

    def flat(self, region: Region, dtype: torch.dtype) -> Tensor:
        return self.view(region, Leaf(0, dtype, torch.Size([region.size // dtype.itemsize]), (1,)))

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The two sides of each copy: the device's, and the host's."""
        for offset, (address, size, _, run_at) in self._runs:
            done = 0
            while done < size:
                count = min(size - done, (run_at and run_at(address + done)) or size)
                yield (
                    self._buffer.narrow(0, offset + done, count),
                    host_bytes_at(address + done, count),
                )
                done += count
