"""offstep.h, pager.h and private.h, which document each struct, through ctypes."""

import ctypes
import errno
import os
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

DEFAULT, BF16, FP16, FP32, INT8 = range(5)
TRANSFERS = {"auto": 0, "stream": 1, "in_place": 2}
CLIPPINGS = {"exact": 0, "running": 1}
HOST = -1
REDUCE_SCATTER, ALL_GATHER, BROADCAST = range(3)
ALL_JOINED, FOLLOWED_GRADIENTS, FOLLOWED_STEP = range(3)
INVALID_STATE = 3

Warn = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [("size", c_size_t)] + [(name, kind) for kind, names in runs for name in names.split()]


class Struct(ctypes.Structure):
    """Starts with the library's defaults, where it has any."""

    init_function = ""

    def __init__(self, **values: Any) -> None:
        self.size = ctypes.sizeof(self)
        if self.init_function:
            getattr(library, self.init_function)(ctypes.byref(self), c_size_t(self.size))
        super().__init__(**values)


class Collective(Struct):
    _fields_ = _fields(
        (c_void_p, "context"),
        (c_int32, "kind slot"),
        (c_void_p, "input output"),
        (c_int64, "count"),
        (c_void_p, "stream"),
        (c_int32, "dtype root"),
        (c_int64, "pending"),
        (c_double, "scale"),
    )


CollectiveCall = ctypes.CFUNCTYPE(ctypes.c_int, POINTER(Collective))


class Ranks(Struct):
    init_function = "offstep_ranks_init"
    _fields_ = _fields(
        (c_int32, "rank world_size device reduce_gradients"),
        (c_double, "timeout_seconds"),
        (c_void_p, "nccl_comm nccl_id"),
        (CollectiveCall, "start wait"),
        (c_void_p, "context"),
        (c_int64, "applies_scale"),
    )


class Config(Struct):
    init_function = "offstep_config_init"
    _fields_ = _fields(
        (c_int32, "master_weights moments transfer threads offload_gradients step_in_backward"),
        (c_int64, "bucket_bytes"),
        (Warn, "warn"),
        (c_void_p, "warn_context"),
        (POINTER(Ranks), "ranks"),
        (c_int32, "clipping measure_waits"),
        (c_double, "ema_decay"),
    )


class Group(Struct):
    init_function = "offstep_group_init"
    _fields_ = _fields(
        (c_double, "lr beta1 beta2 eps weight_decay"),
        (c_uint64, "seed"),
        (c_int32, "maximize l2_decay"),
    )


class Tensor(Struct):
    init_function = "offstep_tensor_init"
    _fields_ = _fields(
        (c_char_p, "name"),
        (c_void_p, "weights"),
        (c_int64, "element_count"),
        (c_int32, "index dtype device group"),
        (c_int64, "amsgrad"),
        (c_char_p, "shape"),
        (c_int64, "total_elements first_element"),
    )


class StepOptions(Struct):
    init_function = "offstep_step_options_init"
    held: object  # whatever owns the memory that `gradients` points to
    _fields_ = _fields(
        (POINTER(c_void_p), "gradients"),
        (c_size_t, "gradient_count"),
        (c_double, "gradient_scale max_grad_norm grad_norm"),
        (c_int32, "skip_nonfinite measure_norm keep_gradients overlap"),
    )


class State(Struct):
    _fields_ = _fields(
        (c_void_p, "weights exp_avg exp_avg_sq max_exp_avg_sq master_remainder"),
        (c_int64, "moment_dtype first_element element_count has_sum"),
        (c_void_p, "ema"),
    )


class Stats(Struct):
    _fields_ = _fields(
        (c_char_p, "backend simd_target"),
        (c_int32, "threads numa_nodes"),
        (c_int64, "bucket_bytes host_bytes pinned_bytes bytes_to_host bytes_to_device copies"),
        (c_int64, "collectives skipped_steps last_step_skipped"),
        (c_double, "grad_norm step_seconds"),
        (c_double, "norm_seconds download_seconds update_seconds upload_seconds waited_seconds"),
        (c_char_p, "bound"),
    )


class PagerStats(Struct):
    _fields_ = _fields(
        (c_int64, "host_bytes pinned_bytes unpinnable_bytes default_bytes device_bytes"),
        (c_int64, "peak_device_bytes bytes_to_device misses"),
        (c_double, "waited_seconds total_waited_seconds"),
    )


class Update(Struct):
    _fields_ = _fields((c_int32, "is_due sum_dtype"), (c_void_p, "sum"), (c_double, "scale"))


class Array(Struct):
    held: object  # whatever owns the memory that `values` points to
    _fields_ = _fields(
        (c_char_p, "name type"), (c_void_p, "values"), (c_int64, "total first count")
    )


# The arguments that follow the optimizer, or the pager.
_METHODS: dict[str, list[Any]] = {
    "destroy": [],
    "set_group": [c_int32, POINTER(Group)],
    "get_group": [c_int32, POINTER(Group)],
    "add_tensors": [POINTER(Tensor), c_size_t],
    "set_weights": [c_int32, c_void_p],
    "set_stream": [c_int32, c_void_p],
    "step": [POINTER(StepOptions)],
    "gradient_norm": [POINTER(c_void_p), c_size_t, POINTER(c_double)],
    "set_order": [POINTER(c_int32), c_size_t],
    "before_use": [c_int32],
    "wait": [],
    "agree": [c_char_p],
    "join": [c_int32, POINTER(c_int32)],
    "gradient_ready": [c_int32, c_void_p, c_void_p],
    "gradient_ready_with_norm": [c_int32, c_void_p, c_void_p, c_void_p],
    "set_accumulating": [c_int32],
    "set_running_limit": [c_double],
    "get_norm_shares": [POINTER(c_double), c_size_t],
    "set_norm_shares": [POINTER(c_double), c_size_t],
    "before_gradient_write": [c_int32],
    "end_backward": [],
    "scale_sum": [c_int32, c_double],
    "reset_sum": [c_int32, c_int32],
    "sum_norm": [c_int32, POINTER(c_double)],
    "read_sum": [c_int32, c_void_p],
    "get_state": [c_int32, POINTER(State)],
    "get_step_counts": [c_void_p, c_size_t],
    "set_step_count": [c_int32, c_int64],
    "lease_state": [POINTER(c_void_p)],
    "get_stats": [POINTER(Stats)],
    "private_set_external": [c_int32, c_int32],
    "private_set_norm": [c_int32, c_double],
    "private_take_update": [c_int32, POINTER(Update)],
    "private_pinned_run": [c_int32, c_void_p, POINTER(c_int64)],
    "private_save": [c_char_p, c_char_p, c_int32, POINTER(Array), c_size_t],
    "private_load": [c_char_p, POINTER(Array), c_size_t],
    "private_free": [],
    "pager_destroy": [],
    "pager_add": [c_int32, c_char_p, c_void_p, c_int64, c_int32],
    "pager_remove": [c_int32],
    "pager_set_memory": [c_void_p, c_int64],
    "pager_acquire": [c_void_p, c_size_t, c_void_p, c_void_p],
    "pager_release": [c_void_p, c_size_t, c_void_p],
    "pager_end_pass": [],
    "pager_before_host_use": [c_int32, c_int32],
    "pager_get_stats": [POINTER(PagerStats)],
}


def _load() -> ctypes.CDLL:
    path = Path(__file__).parents[2] / ".offstep.mesonpy.libs" / "liboffstep.so"
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(
            f"offstep cannot load its library ({error}). Install the package with "
            '"pip install .", and keep oneTBB, hwloc and Highway installed.'
        ) from None
    for name, arguments in _METHODS.items():
        getattr(loaded, f"offstep_{name}").argtypes = [c_void_p, *arguments]
    loaded.offstep_create.argtypes = [POINTER(Config), POINTER(c_void_p)]
    loaded.offstep_pager_create.argtypes = [c_int32, POINTER(c_void_p)]
    loaded.offstep_private_allocate.argtypes = [
        c_int32,
        c_int64,
        *[POINTER(c_void_p)] * 2,
        POINTER(c_int32),
    ]
    loaded.offstep_free_host_bytes.restype = c_int64
    loaded.offstep_read_notes.argtypes = [c_char_p, POINTER(c_char_p)]
    for convert in (loaded.offstep_decode_int8, loaded.offstep_encode_int8):
        convert.argtypes = [c_void_p, c_size_t, c_int32, c_void_p]
    loaded.offstep_release_state.argtypes = [c_void_p]
    loaded.offstep_last_error.restype = loaded.offstep_version.restype = c_char_p
    return loaded


library = _load()


def check(status: int) -> None:
    if status != 0:
        message = library.offstep_last_error().decode(errors="replace")
        kind = {1: ValueError, 2: MemoryError, 6: OSError}.get(status, RuntimeError)
        if kind is OSError and message.endswith(os.strerror(errno.ENOENT)):
            kind = FileNotFoundError
        raise kind(message)
