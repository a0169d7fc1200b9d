"""A checksum of a whole tensor, taken on its device with integer arithmetic."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from offstep._tensors import as_flat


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
    """Compares checksums, waiting for each device only once."""
    answers = [True] * len(pairs)
    flags: dict[torch.device, dict[int, Tensor]] = {}
    for position, (old, new) in enumerate(pairs):
        if old.shape == new.shape:
            flags.setdefault(new.device, {})[position] = (old != new).any()
    for found in flags.values():
        for position, answer in zip(found, torch.stack(list(found.values())).tolist(), strict=True):
            answers[position] = answer
    return answers
