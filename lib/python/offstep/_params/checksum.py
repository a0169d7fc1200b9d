"""Checksums of whole tensors, taken on their device with integer arithmetic."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from offstep._params.checks import as_flat

# Its parts are vectors of int64. Joining them would take a kernel for each tensor.
Checksum = tuple[Tensor, ...]

# A stack takes three kernels, where its tensors would take two each.
_LEAST_STACKED = 4


@functools.cache
def _row_stride(word_count: int) -> int:
    """Near the square root, with little left over. It is odd, and so is out of step with the
    tensor's own rows."""
    root = math.isqrt(word_count - 1) | 1
    return min(range(root, max(root // 2, root - 256), -2), key=lambda x: word_count % x)


def _sums(words: Tensor) -> Checksum:
    """Takes one tensor's words, or a stack of them. Each row runs on into the next by as many
    words as are left over, so that the last row ends where its tensor does."""
    *stacked, word_count = words.shape
    stride = _row_stride(word_count)
    shape = (*stacked, word_count // stride, stride + word_count % stride)
    square = words.as_strided(shape, (*words.stride()[:-1], stride, 1))
    return square.sum(-2), square.sum(-1)


def _is_whole_words(tensor: Tensor) -> bool:
    offset_bytes = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.nbytes > 0 and tensor.nbytes % 8 == offset_bytes % 8 == 0


def checksum(tensor: Tensor) -> Checksum:
    """The column and row sums of the tensor's bytes, seen as a square of 64-bit words.

    An edit shows unless it cancels in every row and in every column, so swaps and sign flips,
    which one sum would miss, show too. Nothing the size of the tensor is allocated.
    """
    data, ends = as_flat(tensor), []
    if not _is_whole_words(data):
        data = data.view(torch.uint8)
        head = min(-int(data.storage_offset()) % 8, len(data))
        end = head + (len(data) - head) // 8 * 8
        data, ends = data[head:end], [x.long() for x in (data[:head], data[end:]) if len(x)]
    return (*(_sums(data.view(torch.int64)) if len(data) else ()), *ends)


def checksums(tensors: Sequence[Tensor], scratch_bytes: int) -> list[Checksum]:
    """Each tensor's checksum. On a GPU, launching a kernel costs more than copying a small tensor,
    so those of one shape are stacked, `scratch_bytes` at a time, and summed together."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for position, x in enumerate(tensors):
        if x.is_cuda and x.is_contiguous() and _is_whole_words(x):
            alike.setdefault((x.device, x.dtype, x.shape), []).append(position)
    found: dict[int, Checksum] = {}
    for positions in alike.values():
        most = scratch_bytes // tensors[positions[0]].nbytes
        if min(most, len(positions)) >= _LEAST_STACKED:
            stack_count = math.ceil(len(positions) / most)
            for some in (positions[first::stack_count] for first in range(stack_count)):
                found.update(zip(some, _of_stack([tensors[x] for x in some]), strict=True))
    return [found.get(position) or checksum(x) for position, x in enumerate(tensors)]


def _of_stack(tensors: list[Tensor]) -> list[Checksum]:
    with torch.no_grad():
        words = torch.stack(tensors).reshape(len(tensors), -1).view(torch.int64)
    return list(zip(*(sums.unbind() for sums in _sums(words)), strict=True))


def differing(pairs: list[tuple[Checksum, Checksum]]) -> list[bool]:
    """Compares checksums, and waits once for each device, or twice if any differs."""
    answers = [[x.shape for x in old] != [x.shape for x in new] for old, new in pairs]
    by_device: dict[torch.device, list[int]] = {}
    for position, (_, new) in enumerate(pairs):
        if new and not answers[position]:
            by_device.setdefault(new[0].device, []).append(position)
    for positions in by_device.values():
        olds, news = (
            torch.cat([part for position in positions for part in pairs[position][side]])
            for side in (0, 1)
        )
        if not torch.equal(olds, news):
            unlike = (olds != news).cpu()
            lengths = [sum(map(len, pairs[position][0])) for position in positions]
            for position, flags in zip(positions, unlike.split(lengths), strict=True):  # type: ignore[no-untyped-call]
                answers[position] = bool(flags.any())
    return answers
