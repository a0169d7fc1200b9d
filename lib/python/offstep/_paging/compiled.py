"""Compiled code needs ordinary tensors, so a compiled block gets copies of its weights on entry."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offstep._native.interrupts import uninterrupted
from offstep._paging.saved import EditCheck, Kept
from offstep._paging.tensor import PagedTensor
from offstep._torch.autograd import current_saved_tensor_hooks, edit_count, saving_with
from offstep._torch.modules import parameter_table


class WithPlainWeights:
    """Stands in front of a block's compiled call. The copies go when it returns, and backward
    fetches again whichever of them it had saved."""

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, call, updated=())
        self._block, self.call = block, call

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        places = [
            (table, name, param)
            for table in map(parameter_table, self._block.modules())
            for name, param in table.items()
            if type(param) is PagedTensor
        ]
        copies = {param: param.clone() for param in dict.fromkeys(x[2] for x in places)}
        by_address = {copy.data_ptr(): param for param, copy in copies.items()}
        pack = functools.partial(_pack, by_address, current_saved_tensor_hooks())
        try:
            for table, name, param in places:
                table[name] = copies[param]
            result = saving_with(pack, functools.partial(self.call, *arguments, **options))
        finally:
            uninterrupted(lambda: [table.update({name: param}) for table, name, param in places])
        for param, copy in copies.items():
            if edit_count(copy):
                param.detach().copy_(copy.detach())
        return result


def _pack(by_address: Mapping[int, Tensor], outer: Any, tensor: Tensor) -> Callable[[], Tensor]:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
    param = by_address.get(tensor.untyped_storage().data_ptr()) if is_dense else None
    if param is None or tensor.dtype != param.dtype or edit_count(tensor):
        return functools.partial(outer[1], outer[0](tensor)) if outer else Kept(tensor)
    weight, check = param.detach(), EditCheck(param)
    layout = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def fetch() -> Tensor:
        check.require_unedited()
        return weight.clone().as_strided(*layout)

    return fetch
