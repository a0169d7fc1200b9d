"""A parameter that the engine holds state for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from offstep._native import abi
from offstep._params.checks import DTYPES, memory_order, require_gradient_of
from offstep._params.index import Place
from offstep._params.shards import is_dtensor, local_gradient, shard_of
from offstep._torch import cuda

if TYPE_CHECKING:
    from offstep._weights.edits import Mirror


def _form(param: Tensor) -> tuple[Any, ...]:
    return (param.device, param.dtype, param.shape, param.stride())


class Slot:
    def __init__(self, place: Place, slices: bool) -> None:
        """`slices` says that the ranks divide any tensor that is not already sharded."""
        self.param, self.index, self.group, self.amsgrad, self.name = place
        self.shard = shard_of(self.param, self.name) if is_dtensor(self.param) else None
        self.sliced = slices and self.shard is None
        local = self.local
        self.device = cuda.device_number(local)
        self.address = local.data_ptr()
        self._form = _form(local)
        self.order = memory_order(local)
        self.mirror: Mirror | None = None  # None in place
        # In a pack, the engine reads and writes these instead of the parameter and its gradient.
        self.packed_weights: Tensor | None = None
        self.packed_gradient: Tensor | None = None

    @property
    def local(self) -> Tensor:
        """The weights that this process has. FSDP may replace them."""
        return self.param._local_tensor if self.shard else self.param  # type: ignore[attr-defined,no-any-return]

    def local_gradient(self, gradient: Tensor) -> Tensor:
        """The part of a `.grad` that this process has, checked."""
        if self.shard:
            gradient = local_gradient(self.param, gradient, self.name)
        require_gradient_of(self.local, gradient, self.name)
        return gradient

    def takes_as_it_is(self, gradient: Tensor) -> bool:
        """A quick test for the usual gradient, which needs no other check, and no copy."""
        return (
            type(gradient) is Tensor
            and self.shard is None
            and gradient.layout is torch.strided
            and _form(gradient) == self._form
            and not (gradient.is_neg() or gradient._is_zerotensor())
        )

    def still_fits(self, place: Place | None, on_any_device: bool = False) -> bool:
        """Whether the engine's record holds, if perhaps for the address."""
        form = _form(self.local)
        return (
            place is not None
            and place[1:4] == (self.index, self.group, self.amsgrad)
            and (form == self._form or (on_any_device and form[1:] == self._form[1:]))
        )

    @property
    def weights_address(self) -> int:
        return self.address if self.packed_weights is None else self.packed_weights.data_ptr()

    def _shape(self) -> str:
        """Says, too, in what order the engine sees the elements, unless that is the usual one."""
        shape = str(list(self.param.shape))
        if self.shard:
            return shape + self.shard.layout
        return shape if self.param.is_contiguous() else f"{shape} in order {self.order}"

    def describe(self) -> abi.Tensor:
        return abi.Tensor(
            name=self.name.encode(errors="replace"),
            weights=self.weights_address,
            element_count=self.local.numel(),
            index=self.index,
            dtype=DTYPES[self.param.dtype],
            device=self.device,
            group=self.group,
            amsgrad=self.amsgrad,
            shape=self._shape().encode(),
            total_elements=-1 if self.sliced else self.param.numel(),
            first_element=self.shard.first if self.shard else 0,
        )
