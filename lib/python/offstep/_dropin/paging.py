"""For install(page=True): moving a model to a GPU pages it instead."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offstep._paging.moving import to_be_paged
from offstep._paging.pager import has_pager, page
from offstep._paging.tensor import paged_weight_of
from offstep._torch.modules import CONVERT

_FEWEST_WEIGHTS = 4  # fewer, such as an adapter's, would all stay on the device anyway


def _is_worth_paging(module: nn.Module) -> bool:
    weights = to_be_paged(module).values()
    on_cpu = all(weight.is_cpu and not paged_weight_of(weight) for weight in weights)
    return on_cpu and len(weights) >= _FEWEST_WEIGHTS and not has_pager(module)


def page_on_moving(parks: Callable[[], bool], announce: Callable[[nn.Module], None]) -> None:
    original, thread = getattr(nn.Module, CONVERT), threading.local()

    def convert(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if getattr(thread, "is_inside", False):
            return original(module, fn, recurse)
        try:
            thread.is_inside = True
            if recurse and _is_worth_paging(module):
                target = fn(torch.empty(0, device="cpu")).device
                if target.type == "cuda":
                    page(module, target, activations=parks())
                    announce(module)
            return original(module, fn, recurse)
        finally:
            thread.is_inside = False

    setattr(nn.Module, CONVERT, convert)
