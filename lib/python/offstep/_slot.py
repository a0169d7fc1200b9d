"""A parameter that the engine holds state for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from offstep import _cuda, _native
from offstep._roster import Place
from offstep._tensors import DTYPES

if TYPE_CHECKING:
    from offstep._mirrors import Mirror


def _form(param: Tensor) -> tuple[Any, ...]:
    return (param.dtype, param.device, param.shape, param.stride())


class Slot:
    def __init__(self, place: Place) -> None:
        self.param, self.index, self.group, self.amsgrad, self.name = place
        self.device = _cuda.device_number(self.param)
        self.address = self.param.data_ptr()
        self._form = _form(self.param)
        self.mirror: Mirror | None = None  # None in place
        # In a pack, the engine reads and writes these instead of the parameter and its gradient.
        self.packed_weights: Tensor | None = None
        self.packed_gradient: Tensor | None = None

    def still_fits(self, place: Place | None) -> bool:
        """Whether the engine's record holds, if perhaps for the address."""
        return (
            place is not None
            and place[1:4] == (self.index, self.group, self.amsgrad)
            and _form(self.param) == self._form
        )

    @property
    def weights_address(self) -> int:
        return self.address if self.packed_weights is None else self.packed_weights.data_ptr()

    def describe(self) -> _native.Tensor:
        return _native.Tensor(
            name=self.name.encode(errors="replace"),
            weights=self.weights_address,
            element_count=self.param.numel(),
            index=self.index,
            dtype=DTYPES[self.param.dtype],
            device=self.device,
            group=self.group,
            amsgrad=self.amsgrad,
        )
