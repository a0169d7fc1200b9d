"""Ways to catch the uses of a live tensor that go round __torch_function__."""

import ctypes
import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

# TorchScript, vmap and torch.tensor() all pass through the dispatcher, which calls
# __torch_dispatch__ if a tensor has the Python dispatch keys. PyTorch sets those only when it makes
# a tensor, and its setter is inline C++, so this writes the tensor's key set itself.


class _Dispatching(Tensor):
    """Gets the Python dispatch keys from PyTorch."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def _word(tensor: Tensor, offset: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(tensor._cdata + offset)


@functools.cache
def _python_keys() -> tuple[int, int] | None:
    """The key set's offset in a tensor, and those keys' bits. No layout is assumed: the offset is
    that of the word which PyTorch changes with a key, and PyTorch must confirm the result."""
    with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
        plain = torch.empty(1, device="cpu")
        subclass = Tensor._make_subclass(_Dispatching, plain)
    for offset in range(0, 256, 8):
        word = _word(plain, offset)
        before = word.value
        torch._C._set_neg(plain, True)
        is_key_set = word.value != before
        torch._C._set_neg(plain, False)
        if is_key_set:
            word.value = _word(subclass, offset).value
            is_confirmed = len({str(torch._C._dispatch_keys(x)) for x in (plain, subclass)}) == 1
            bits, word.value = word.value ^ before, before
            return (offset, bits) if is_confirmed and bits else None
    return None


def can_intercept() -> bool:
    return _python_keys() is not None


def intercept(tensor: Tensor, on: bool) -> None:
    """While this is on, every operator on the tensor goes to its class's __torch_dispatch__."""
    offset, bits = _python_keys() or (0, 0)
    word = _word(tensor, offset)
    word.value = word.value | bits if on else word.value & ~bits


def is_called_by_parameter_constructor() -> bool:
    """nn.Parameter(x) requires x.detach() to have the class of x."""
    return sys._getframe(2).f_code is nn.Parameter.__new__.__code__


CAN_LOCK = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")


def lock_storage(storage: Any, message: str) -> Any:
    """Makes any use of the memory raise, through any view and from C++ too, where this version of
    PyTorch can. Returns the storage."""
    if CAN_LOCK:
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)  # type: ignore[attr-defined]
    return storage


def unlock_storage(storage: Any) -> None:
    if CAN_LOCK:
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)  # type: ignore[attr-defined]
