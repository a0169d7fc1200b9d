"""Puts the simulated kernels in the dispatcher, once PyTorch has been imported."""

from __future__ import annotations

import atexit
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from simgpu import native, streams
from simgpu.kernel import Kernel

aten = torch.ops.aten
# These launch nothing: they allocate, look at metadata, or copy through the runtime.
_KEPT = {
    "empty", "empty_strided", "resize_", "set_", "_local_scalar_dense", "record_stream",
    "is_set_to", "is_pinned", "_pin_memory", "_efficientzerotensor", "_fused_sdp_choice", "copy_",
}  # fmt: skip
# These choose among a GPU's libraries by themselves.
_COMPOSITES = [aten.convolution.default, aten.convolution_backward.default]
_library = torch.library.Library("aten", "IMPL")


def _cuda_operators() -> Iterator[OpOverload]:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, name = name.partition("::")
        family, _, overload = name.partition(".")
        if namespace != "aten" or family in _KEPT:
            continue
        op = getattr(getattr(aten, family), overload or "default")
        if not any(r.alias_info and not r.alias_info.is_write for r in op._schema.returns):
            yield op  # it is not a view


def _copy_kernel() -> Callable[..., Any]:
    """copy_ finds its kernel without the dispatcher. Copies between devices stay PyTorch's."""
    between_devices = torch.library.get_kernel(aten.copy_.default, "CUDA")
    on_one_device = Kernel(aten.copy_.default)

    def copy_(keys: Any, to: Tensor, source: Any, non_blocking: bool = False) -> Any:
        with torch._C.DisableTorchFunction():
            is_within = isinstance(source, Tensor) and to.device == source.device
        if is_within:
            return on_one_device(to, source)
        return between_devices.call_boxed(keys, to, source, non_blocking)

    return copy_


def _hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """It would trace the kernels when compiled code calls them."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def _sleep(cycles: int) -> None:
    """The clock runs at 1 GHz."""
    native.check(native.occupy(torch.cuda.current_stream().cuda_stream, cycles / 1e9))


def _profile_only_the_cpu() -> None:
    """The profiler's CUDA half needs the real driver's private tables, and crashes without them."""
    prepare = torch.autograd.profiler._prepare_profiler
    activity = torch.profiler.ProfilerActivity

    def prepare_without_cuda(config: Any, activities: set[Any], *more: Any, **options: Any) -> None:
        if activity.CUDA in activities:
            raise NotImplementedError(
                "simgpu: CUPTI is not simulated. Profile with activities=[ProfilerActivity.CPU]"
            )
        prepare(config, activities, *more, **options)

    torch.autograd.profiler._prepare_profiler = prepare_without_cuda


def install() -> None:
    copy_ = _copy_kernel()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding kernels
        _library.impl("copy_", copy_, "CUDA", with_keyset=True)
        for op in {*_cuda_operators(), *_COMPOSITES}:
            _library.impl(op, Kernel(op), "CUDA", allow_override=True)
    _hide_from_dynamo(Kernel.__call__, copy_)

    _profile_only_the_cpu()
    torch.cuda._sleep = _sleep
    torch.cuda._device_count_nvml = lambda: -1  # it would count the machine's real GPUs
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    atexit.register(streams.close)
