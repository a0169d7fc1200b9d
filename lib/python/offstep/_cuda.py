"""Every line of the package that only a GPU reaches."""

from __future__ import annotations

import torch
from torch import Tensor

from offstep import _native


def device_number(tensor: Tensor) -> int:
    return int(tensor.device.index) if tensor.is_cuda else _native.HOST


def current_stream(device: int) -> int | None:
    return None if device == _native.HOST else int(torch.cuda.current_stream(device).cuda_stream)


def memory_bytes(device: int) -> int | None:
    if device == _native.HOST:
        return None
    return int(torch.cuda.get_device_properties(device).total_memory)


def norm_is_cheap(gradients: list[Tensor]) -> bool:
    """Whether these are all on GPUs, where a norm takes far less time than copying them."""
    return bool(gradients) and all(gradient.is_cuda for gradient in gradients)
