"""The default mode: gradients stay in `.grad`, and the engine reads them during step()."""

import ctypes
import math

import torch
from torch import Tensor

from offstep._gradients.mode import GradientMode
from offstep._native import abi
from offstep._params.bound import BoundParam
from offstep._params.checks import address_of_gradient
from offstep._torch import cuda
from offstep._torch.tensors import copy_each, norm_each


class AtStep(GradientMode):
    """Puts the address of every `.grad` in the step's request."""

    def collect(self, request: abi.StepOptions) -> list[BoundParam]:
        addresses = (ctypes.c_void_p * self._index.count)()
        params, gradients, packed, unpacked = [], [], [], []
        for bound in self._bound.values():
            if (gradient := bound.readable_grad()) is None:
                continue
            params.append(bound)
            gradients.append(gradient)
            if bound.packed_gradient is not None:
                unpacked.append(gradient)
                packed.append(gradient := bound.packed_gradient)
            addresses[bound.index] = address_of_gradient(gradient)
        if packed:
            copy_each(packed, unpacked)
        request.gradients, request.gradient_count = addresses, len(addresses)
        request.held = gradients  # some are copies, which must live until the engine has read them
        wants_norm = (request.measure_norm or request.skip_nonfinite > 0) and request.grad_norm < 0
        if wants_norm and cuda.norm_is_cheap(gradients) and self._has_whole_gradients():
            norm = _norm(gradients)
            # Otherwise the host takes it, since it may have overflowed, or a tensor must be named.
            if math.isfinite(norm):
                request.grad_norm = norm
        return params

    def _has_whole_gradients(self) -> bool:
        """A shard's norm is not the global norm, nor is that of a gradient yet to be reduced."""
        reduces = self._options.reduce_gradients
        return not any(x.shard or (x.sliced and reduces) for x in self._bound.values())


def _norm(gradients: list[Tensor]) -> float:
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in filter(Tensor.numel, gradients):
        alike.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    norms = [torch.stack(norm_each(some, 2, torch.float32)) for some in alike.values()]
    return math.hypot(*(norm for found in norms for norm in found.tolist()))
