"""A parameter as the engine knows it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from offstep._native import abi
from offstep._paging.store import PagedWeight
from offstep._paging.tensor import has_other_views, paged_weight_of
from offstep._params.checks import DTYPES, is_plain, memory_order
from offstep._params.index import ParamPosition
from offstep._params.shards import local_gradient, shard_of
from offstep._torch.dtensor import is_dtensor, local_of
from offstep._torch.holders import is_viewed_elsewhere
from offstep._torch.proxy import ProxyTensor
from offstep._torch.tensors import is_lazy


class Form(NamedTuple):
    """All that the engine takes for granted about a tensor, but for its address."""

    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...]


def _form(tensor: Tensor) -> tuple[object, ...]:
    return (tensor.dtype, tensor.device, tensor.shape, tensor.stride())


class BoundParam:
    """A parameter that is registered with the engine, and what the engine was told about it."""

    def __init__(self, position: ParamPosition, slices: bool) -> None:
        """`slices` says that the ranks divide any tensor that is not already sharded."""
        self.param, self.index, self.group, self.amsgrad, self.is_external, self.name = position
        self.position = position
        self.shard = shard_of(self.param, self.name) if is_dtensor(self.param) else None
        self.sliced = slices and self.shard is None
        local = self.local
        self.device = local.get_device()  # which for the CPU is abi.HOST
        self.paged: PagedWeight | None = None
        self.note_address()
        self.form = Form(local.dtype, local.device, local.shape, local.stride())
        self.order = memory_order(local)
        # Small tensors travel in packs. The engine then uses the two views below, and not the
        # parameter and its gradient.
        self.pack: list[BoundParam] = []
        self.packed_weights: Tensor | None = None
        self.packed_gradient: Tensor | None = None

    @property
    def local(self) -> Tensor:
        """The weights that this process has. FSDP may replace them."""
        return local_of(self.param) if self.shard else self.param

    def note_address(self) -> None:
        """Of paged weights, that is the host's copy."""
        local = self.local
        if self.paged:
            self.paged.binders.discard(self)
        self.paged = paged_weight_of(local)
        if self.paged:
            self.paged.binders.add(self)
            self.address = self.paged.host.data_ptr()
        else:
            self.address = local.data_ptr()

    def has_moved(self) -> bool:
        if (paged := paged_weight_of(self.param)) or self.paged:
            return paged is not self.paged or self.address < 0 or bool(self.param.storage_offset())
        return self.local.data_ptr() != self.address

    def is_viewed_elsewhere(self) -> bool:
        """Whether a tensor other than the parameter can read the weights on the device."""
        return has_other_views(self.param) if self.paged else is_viewed_elsewhere(self.local)

    @property
    def weights_address(self) -> int:
        return self.address if self.packed_weights is None else self.packed_weights.data_ptr()

    def readable_grad(self, of_any_proxy: bool = False) -> Tensor | None:
        """This process's part of `.grad`, as the engine can read it."""
        gradient = self.param.grad
        if self.shard and gradient is not None:
            gradient = local_gradient(self.param, gradient, self.name)
        if of_any_proxy and isinstance(gradient, ProxyTensor):
            gradient = gradient.loaded()
        return None if gradient is None else self.readable(gradient)

    def readable(self, gradient: Tensor) -> Tensor:
        """Checks a gradient, and copies it if its memory does not line up with the weights'."""
        if gradient.layout is not torch.strided:
            raise TypeError(f"offstep: the gradient of {self.name} is sparse; use sparse=False")
        if type(gradient) is not Tensor and not is_plain(gradient):
            raise TypeError(
                f"offstep: the gradient of {self.name} is a {type(gradient).__name__}, which this "
                "optimizer cannot read. If another optimizer offloads it, close() that one"
            )
        form = _form(gradient)
        lines_up = form == self.form
        if not lines_up:
            if form[:3] != self.form[:3]:
                raise TypeError(
                    f"offstep: {self.name} is {self.form[0]} on {self.form[1]}, but its gradient "
                    f"is {gradient.dtype} on {gradient.device}, with shape {tuple(gradient.shape)}"
                )
            lines_up = gradient.is_contiguous() and self.local.is_contiguous()
        if lines_up and not is_lazy(gradient):
            return gradient
        return torch.empty_like(self.local, requires_grad=False).copy_(gradient.detach())

    def still_fits(self, position: ParamPosition | None, on_any_device: bool = False) -> bool:
        """Whether what the engine was told still holds, except perhaps for the address."""
        if position is not self.position:
            if position is None or position[1:5] != self.position[1:5]:
                return False
            self.position = position
        if bool(self.paged) != bool(paged_weight_of(self.param)) and not on_any_device:
            return False
        form, old = _form(self.local), self.form
        return form == old or (on_any_device and (form[0], form[2:]) == (old[0], old[2:]))

    def describe(self) -> abi.Tensor:
        # Checkpoints compare this text, so it also gives any unusual order of the elements.
        shape = str(list(self.param.shape))
        if self.shard:
            shape += self.shard.layout
        elif not self.param.is_contiguous():
            shape += f" in order {self.order}"
        return abi.Tensor(
            name=self.name.encode(errors="replace"),
            weights=self.weights_address,
            element_count=self.local.numel(),
            index=self.index,
            dtype=DTYPES[self.param.dtype],
            device=self.device,
            group=self.group,
            amsgrad=self.amsgrad,
            shape=shape.encode(),
            total_elements=-1 if self.sliced else self.param.numel(),
            first_element=self.shard.first if self.shard else 0,
        )


def packs_first(params: list[BoundParam]) -> list[BoundParam]:
    """Keeps the order given, but puts each whole pack in front, so that it goes in one copy."""
    packs = {id(bound.pack): bound.pack for bound in params if bound.pack}
    return [x for pack in packs.values() for x in pack] + [x for x in params if not x.pack]


def require_disjoint(params: Iterable[BoundParam]) -> None:
    """The engine cannot check this for packed tensors, of which it sees only the pack."""
    held = sorted((x for x in params if x.local.numel()), key=lambda x: (x.device, x.address))
    for low, high in pairwise(held):
        if low.device == high.device and high.address < low.address + low.local.nbytes:
            raise ValueError(
                f"offstep: {low.name} and {high.name} overlap in memory. "
                "Tied weights must be one tensor, given once"
            )
