"""The default mode: gradients stay in `.grad`, and the engine reads them during step()."""

import array
import ctypes
import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from offstep._gradients.mode import GradientMode
from offstep._native import abi
from offstep._params.bound import BoundParam
from offstep._params.checks import address_of_gradient
from offstep._params.unchanged import ReadableGradients
from offstep._torch import cuda
from offstep._torch.tensors import copy_each, norm_each


class _Layout:
    """Where some parameters' gradients go in a request. Most steps reuse the last step's."""

    def __init__(self, params: list[BoundParam], index_count: int) -> None:
        self.made_for = (params, index_count)
        self.packed = [at for at, bound in enumerate(params) if bound.packed_gradient is not None]
        self._indices = [bound.index for bound in params]
        self._index_count = index_count
        self._is_in_order = self._indices == list(range(index_count))

    def by_index(self, addresses: Iterable[int]) -> "array.array[int]":
        """Each address at its parameter's index, in an array that fills faster than ctypes'."""
        if self._is_in_order:
            return array.array("Q", addresses)
        spread = array.array("Q", [0]) * self._index_count
        for index, address in zip(self._indices, addresses, strict=True):
            spread[index] = address
        return spread


class AtStep(GradientMode):
    """Puts the address of every `.grad` in the step's request."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.clear()

    def clear(self) -> None:
        self._gradients = ReadableGradients()
        self._layout = _Layout([], 0)

    def collect(self, request: abi.StepOptions) -> list[BoundParam]:
        params, gradients = self._gradients.of(self._bound.values())
        if self._layout.made_for != (params, self._index.count):
            self._layout = _Layout(list(params), self._index.count)
        read = list(gradients)
        if packed := self._layout.packed:
            for at in packed:
                read[at] = cast(Tensor, params[at].packed_gradient)
            copy_each([read[at] for at in packed], [gradients[at] for at in packed])
        found = list(map(Tensor.data_ptr, read))
        addresses = self._layout.by_index(found if all(found) else map(address_of_gradient, read))
        request.gradients = (ctypes.c_void_p * len(addresses)).from_buffer(addresses)
        request.gradient_count = len(addresses)
        request.held = gradients  # some are copies, which must live until the engine has read them
        if not (request.measure_norm or request.skip_nonfinite > 0):
            return params
        if request.grad_norm < 0 and cuda.norm_is_cheap(gradients) and self._has_whole_gradients():
            norm = math.hypot(*_norms(gradients))
            # Otherwise the host takes it, since it may have overflowed, or a tensor must be named.
            if math.isfinite(norm):
                request.grad_norm = norm
                return params
        self._give_external_norms(params, gradients)
        return params

    def _give_external_norms(self, params: list[BoundParam], gradients: list[Tensor]) -> None:
        """The host has no room for these gradients, and so cannot measure them."""
        pairs = zip(params, gradients, strict=True)
        own = {x: found for x, found in pairs if x.is_external and found.is_cuda and not x.sliced}
        for bound, norm in zip(own, _norms(list(own.values())), strict=True):
            if math.isinf(norm):  # only the sum of squares may have overflowed
                norm = float(torch.linalg.vector_norm(own[bound], dtype=torch.float64))
            self.engine.call("private_set_norm", bound.index, norm)

    def _has_whole_gradients(self) -> bool:
        """A shard's norm is not the global norm, nor is that of a gradient yet to be reduced."""
        reduces = self._options.reduce_gradients
        return not any(x.shard or (x.sliced and reduces) for x in self._bound.values())


def _norms(gradients: list[Tensor]) -> list[float]:
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in filter(Tensor.numel, gradients):
        alike.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    stacks = [torch.stack(norm_each(some, 2, torch.float32)) for some in alike.values()]
    by_id = {
        id(gradient): norm
        for some, norms in zip(alike.values(), stacks, strict=True)
        for gradient, norm in zip(some, norms.tolist(), strict=True)
    }
    return [by_id.get(id(gradient), 0.0) for gradient in gradients]
