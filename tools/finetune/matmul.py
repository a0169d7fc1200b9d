"""Makes bf16 models usable on CPUs with no bf16 matrix instructions."""

from __future__ import annotations

import contextlib
import functools
import timeit
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class _WidenProducts(TorchDispatchMode):
    """Multiplies in fp32 and rounds once, as bf16 matrix units do, in backward too."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return func(*(matrix.float() for matrix in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


@functools.cache  # the two round differently, so all of a process's runs must choose alike
def _is_widening_faster() -> bool:
    narrow = torch.ones(384, 384, dtype=torch.bfloat16)
    native = min(timeit.repeat(lambda: narrow @ narrow, number=1, repeat=5))
    widened = min(timeit.repeat(lambda: narrow.float() @ narrow.float(), number=1, repeat=5))
    return widened < native


def fast_products(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context for forward and backward."""
    widens = device.type == "cpu" and _is_widening_faster()
    return _WidenProducts() if widens else contextlib.nullcontext()
