"""Hooks on saved tensors turn off autograd's check for edits, so those here make it themselves."""

import torch
from torch import Tensor

from offstep._torch.autograd import edit_count
from offstep._torch.identity import set_data


def _edited(shape: tuple[int, ...]) -> RuntimeError:
    return RuntimeError(
        f"offstep: a tensor of shape {shape} that is needed for gradient computation has been "
        "modified by an inplace operation since forward saved it"
    )


class EditCheck:
    """Follows a tensor's count of edits, without keeping its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._count = tuple(tensor.shape), edit_count(tensor)
        self._alias = tensor.detach()
        if type(self._alias) is Tensor:
            set_data(self._alias, torch.empty(0, dtype=tensor.dtype, device=tensor.device))

    def require_unedited(self) -> None:
        if edit_count(self._alias) != self._count:
            raise _edited(self._shape)


class Kept:
    """A saved tensor that stays where it is."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._count = tensor.detach(), edit_count(tensor)

    def __call__(self) -> Tensor:
        if edit_count(self._tensor) != self._count:
            raise _edited(tuple(self._tensor.shape))
        return self._tensor
