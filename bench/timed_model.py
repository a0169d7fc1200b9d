"""A model for the simulated GPU, whose forward and backward take time but compute nothing."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch
from torch import Tensor, nn

from machines import SHRINK, llama_3_8b

_GRADIENT_BYTE = 0x3A  # twice over, this is 0.0007 in bf16, so that every step clips
_memset = ctypes.PyDLL(None).cudaMemsetAsync
_memset.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p]


def _occupy(seconds: float) -> None:
    torch.cuda._sleep(round(seconds * 1e9))  # the simulator's clock runs at 1 GHz


class _Product(torch.autograd.Function):
    """Stands for a layer's kernels. A memset writes the gradient, since it takes no time."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, forward: float, backward: float) -> Tensor:
        context.save_for_backward(weight)
        context.seconds = backward
        _occupy(forward)
        return torch.empty_like(x)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gradient = torch.empty_like(*context.saved_tensors)
        _occupy(context.seconds)
        if _memset(gradient.data_ptr(), _GRADIENT_BYTE, gradient.nbytes, None):
            raise RuntimeError("the simulated GPU could not write a gradient")
        return torch.empty_like(incoming), gradient, None, None


class _Layer(nn.Module):
    def __init__(self, shape: tuple[int, ...], flops_per_token: int) -> None:
        super().__init__()
        shrunk = [size // round(SHRINK ** (1 / len(shape))) for size in shape]
        self.weight = nn.Parameter(torch.ones(shrunk, dtype=torch.bfloat16, device="cuda"))
        self.flops_per_token = flops_per_token

    def forward(self, x: Tensor, forward: float, backward: float) -> Tensor:
        flops = self.flops_per_token
        result: Tensor = _Product.apply(x, self.weight, flops * forward, flops * backward)
        return result


class TimedLlama(nn.ModuleDict):
    """Llama-3-8B's tensors, shrunk. Each takes the time of its whole size."""

    def __init__(self) -> None:
        layers = {
            name: _Layer(shape, 0 if name == "embed_tokens" else 2 * math.prod(shape))
            for name, shape in llama_3_8b().items()
        }
        super().__init__(layers)
        self.flops_per_token = sum(layer.flops_per_token for layer in layers.values())

    def forward(self, forward_seconds: float, backward_seconds: float) -> Tensor:
        x = torch.empty((), device="cuda")
        forward, backward = (t / self.flops_per_token for t in (forward_seconds, backward_seconds))
        for layer in self.values():
            x = layer(x, forward, backward)
        return x
