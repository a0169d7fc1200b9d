"""CUDA calls. A device is a GPU's number, or abi.HOST, for which most of these do nothing."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from offstep._native import abi


def current_stream(device: int) -> int | None:
    """Paging asks for every operator, and the public way is many times slower."""
    return None if device == abi.HOST else int(torch._C._cuda_getCurrentRawStream(device))


def memory_bytes(device: int) -> int | None:
    if device == abi.HOST:
        return None
    return int(torch.cuda.get_device_properties(device).total_memory)


def norm_is_cheap(gradients: list[Tensor]) -> bool:
    """Whether these are all on GPUs, where a norm takes far less time than copying them."""
    return bool(gradients) and all(gradient.is_cuda for gradient in gradients)


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """The public way, __cuda_array_interface__, works only where NumPy is installed."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[attr-defined]
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def on_stream(stream: int | None, device: torch.device) -> Any:
    if stream is None:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))


def stream_of(device: int) -> Any:
    return None if device == abi.HOST else torch.cuda.current_stream(device)


@contextlib.contextmanager
def ahead_of_current_stream(stream: Any) -> Iterator[None]:
    """Queues the block's work on `stream`, and makes the current stream follow it."""
    if stream is None or (current := torch.cuda.current_stream(stream.device)) == stream:
        yield
        return
    with torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)


def side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def copy_aside(target: Tensor, source: Tensor, stream: Any, after: Any) -> Any:
    """Copies on that stream, after the other one's work. Returns the event that ends it."""
    if stream is None:
        target.copy_(source)
        return None
    stream.wait_stream(after)
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    return stream.record_event()


def follow(stream: Any, event: Any) -> None:
    if stream is not None and event is not None:
        stream.wait_event(event)


def keep_for(stream: Any, tensor: Tensor) -> None:
    """The allocator then reuses its memory only after the work of that stream."""
    if stream is not None:
        tensor.record_stream(stream)


def finish_work(device: int) -> None:
    if device != abi.HOST:
        torch.cuda.synchronize(device)


def return_cached_memory(device: int) -> None:
    if device != abi.HOST:
        torch.cuda.empty_cache()


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


def refuse_capture(action: str, tensors: Iterable[Tensor]) -> None:
    if is_capturing() and any(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(
            f"offstep: {action} works on the host, so a CUDA graph cannot capture it. Nothing has "
            "changed. Capture only forward and backward, with gradients that are not offloaded"
        )


@functools.cache
def before_each_replay(action: Callable[[], None]) -> None:
    """For graphs that the user replays, where this version of PyTorch has the hook. PyTorch's own,
    as in compiled or graphed modules, get their weights as arguments."""

    def hook(_: Any) -> None:
        stack = traceback.walk_stack(inspect.currentframe())
        modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
        caller = next(name for name in modules if name not in (__name__, "torch.cuda.graphs"))
        if not caller.startswith(("torch.autograd.", "torch._inductor.")):
            action()

    if register := getattr(torch.cuda.graphs, "register_graph_replay_start_hook", None):
        register(hook)


def before_pinning(devices: Iterable[int]) -> None:
    """Pinning memory while any collective is in flight, DDP's too, can deadlock."""
    for device in set(devices) - {abi.HOST}:
        torch.cuda.synchronize(device)


def await_fsdps_copy_to_host(mesh_device_type: str, local: Tensor) -> None:
    """Older FSDP2 calls gradient hooks while its copy to the host is still running."""
    if mesh_device_type == "cuda" and not local.is_cuda:
        torch.cuda.current_stream().synchronize()
