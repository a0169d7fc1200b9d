"""Every line of the package that only a GPU reaches."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace
from typing import Any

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


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def on_stream(stream: int | None, device: torch.device) -> Any:
    if stream is None:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))


def finish_all_work(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def await_offloaded_gradient(mesh_device_type: str, local: Tensor) -> None:
    """Older FSDP2 calls gradient hooks while its copy to the host is still running."""
    if mesh_device_type == "cuda" and not local.is_cuda:
        torch.cuda.current_stream().synchronize()
