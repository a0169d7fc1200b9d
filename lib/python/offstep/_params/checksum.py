"""A checksum of a whole tensor, taken on its device with integer arithmetic."""

import math

import torch
from torch import Tensor

from offstep._params.checks import as_flat


def checksum(tensor: Tensor) -> Tensor:
    """The row and column sums of the tensor's bytes, seen as a square of 64-bit words.

    An edit shows unless it cancels in every row and in every column, so swaps and sign flips,
    which one sum would miss, show too. The odd width keeps the square out of step with the
    tensor's own rows. Nothing the size of the tensor is allocated.
    """
    data = as_flat(tensor).view(torch.uint8)
    head = min(-data.storage_offset() % 8, data.numel())
    word_count = (data.numel() - head) // 8
    width = math.isqrt(word_count) | 1
    end = head + word_count // width * width * 8
    parts = [data[:head], data[end:]]
    if end > head:
        square = data[head:end].view(torch.int64).view(-1, width)
        parts += [square.sum(0).view(torch.uint8), square.sum(1).view(torch.uint8)]
    return torch.cat(parts)


def differing(pairs: list[tuple[Tensor, Tensor]]) -> list[bool]:
    """Compares checksums. Where none differs, that takes one comparison for each device."""
    answers = [old.shape != new.shape for old, new in pairs]
    by_device: dict[torch.device, list[int]] = {}
    for position, (_, new) in enumerate(pairs):
        if not answers[position]:
            by_device.setdefault(new.device, []).append(position)
    for positions in by_device.values():
        olds, news = zip(*(pairs[position] for position in positions), strict=True)
        if not torch.equal(torch.cat(olds), torch.cat(news)):
            flags = torch.stack([(old != new).any() for old, new in zip(olds, news, strict=True)])
            for position, answer in zip(positions, flags.tolist(), strict=True):
                answers[position] = answer
    return answers
