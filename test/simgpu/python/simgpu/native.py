"""The stand-ins for NVIDIA's libraries, and what they export beyond NVIDIA's functions."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

_BUILD = Path(__file__).parents[4] / "build/sim"
Entry = ctypes.CFUNCTYPE(None, c_int64)

# A call through PyDLL keeps the interpreter's lock, as PyTorch's own launches do. The calls that
# wait let go of it by themselves.
_driver, _runtime, _nccl = (
    ctypes.PyDLL(str(_BUILD / name), ctypes.RTLD_GLOBAL)
    for name in ("libcuda.so.1", "libcudart.so.13", "libnccl.so.2")
)


def _declare(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


set_setting = _declare(_driver, "simgpu_set", c_char_p, c_char_p, c_char_p)
get_setting = _declare(_driver, "simgpu_get", c_double, c_char_p)
take_violations = _declare(_driver, "simgpu_take_violations", c_char_p)
contents = _declare(_runtime, "simgpu_contents", c_void_p, c_void_p, c_size_t)
launch = _declare(_runtime, "simgpu_launch", c_int, c_void_p, Entry, c_int64, c_size_t)
stop_clock = _declare(_runtime, "simgpu_stop_clock", c_bool, c_bool)
occupy = _declare(_runtime, "simgpu_occupy", c_int, c_void_p, c_double)
drain = _declare(_runtime, "simgpu_drain", c_int, c_void_p)
drain_all = _declare(_runtime, "simgpu_drain_all", None)
kernel_failed = _declare(_runtime, "simgpu_kernel_failed", None, c_char_p)
host_waits = _declare(_runtime, "simgpu_host_waits", c_int64)
copies = _declare(_runtime, "simgpu_copies", c_int64)
kernel_seconds = _declare(_runtime, "simgpu_kernel_seconds", c_double)
host_bytes = _declare(_runtime, "simgpu_host_bytes", c_int64)
synchronize = _declare(_runtime, "cudaStreamSynchronize", c_int, c_void_p)
give_up_collectives_in = _declare(_nccl, "simgpu_give_up_collectives_in", None, c_double)
_error_text = _declare(_runtime, "cudaGetErrorString", c_char_p, c_int)
_take_error = _declare(_runtime, "cudaGetLastError", c_int)


def check(error: int) -> None:
    if error:
        _take_error()
        raise RuntimeError(f"CUDA error: {_error_text(error).decode()}")
