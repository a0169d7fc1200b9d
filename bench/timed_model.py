"""A model for the simulated GPU, whose forward and backward take time but compute nothing."""

from __future__ import annotations

import ctypes
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from machines import SHRINK, llama_3_8b

_GRADIENT_BYTE = 0x3A  # twice over, this is 0.0007 in bf16, so that every step clips
_memset = ctypes.PyDLL(None).cudaMemsetAsync
_memset.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p]


def _occupy(weight: Tensor, seconds: float) -> None:
    torch.cuda._sleep(round(seconds * 1e9))  # the simulator's clock runs at 1 GHz


# As an operator, this makes a pager fetch the weight, and keep it until the time has passed.
_library = torch.library.Library("timed_model", "DEF")
_library.define("use(Tensor weight, float seconds) -> ()")
_library.impl("use", _occupy, "CompositeExplicitAutograd")
_use = torch.ops.timed_model.use.default


class _Pace(NamedTuple):
    """The seconds that each FLOP of forward stands for, in each direction."""

    forward: float
    backward: float


class _Product(torch.autograd.Function):
    """Stands for a layer's kernels. A memset writes the gradient, since it takes no time."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, layer: _Layer, pace: _Pace) -> Tensor:
        context.save_for_backward(weight)
        context.layer, context.pace = layer, pace
        _use(weight, layer.flops_per_token * pace.forward)
        return torch.empty_like(x)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (weight,) = context.saved_tensors
        gradient = torch.empty_like(weight) if context.needs_input_grad[1] else None
        if not context.layer.is_looked_up:
            _use(weight, context.layer.flops_per_token * context.pace.backward)
        if gradient is not None and _memset(
            gradient.data_ptr(), _GRADIENT_BYTE, gradient.nbytes, None
        ):
            raise RuntimeError("the simulated GPU could not write a gradient")
        return torch.empty_like(incoming), gradient, None, None


class _Layer(nn.Module):
    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        shrunk = [size // round(SHRINK ** (1 / len(shape))) for size in shape]
        self.weight = nn.Parameter(torch.ones(shrunk, dtype=torch.bfloat16, device="cuda"))
        self.is_looked_up = name == "embed_tokens"
        is_free = self.is_looked_up or "lora" in name  # the adapters would add 0.6%
        self.flops_per_token = 0 if is_free else 2 * math.prod(shape)

    def forward(self, x: Tensor, pace: _Pace) -> Tensor:
        result: Tensor = _Product.apply(x, self.weight, self, pace)
        return result


def _through(layers: list[_Layer], x: Tensor, pace: _Pace) -> Tensor:
    for layer in layers:
        x = layer(x, pace)
    return x


def _block_of(name: str) -> str | None:
    return name.split("_")[1] if name.startswith("layer_") else None


class TimedLlama(nn.ModuleDict):
    """Llama-3-8B's tensors, shrunk. Each takes the time of its whole size."""

    def __init__(self, recomputes: bool, lora: bool) -> None:
        layers = {name: _Layer(name, shape) for name, shape in llama_3_8b(lora).items()}
        super().__init__(layers)
        for name, layer in layers.items():
            layer.requires_grad_(not lora or "lora" in name)
        self.flops_per_token = sum(layer.flops_per_token for layer in layers.values())
        # Each run of layers, and whether backward repeats its forward.
        self._runs = [
            (recomputes and block is not None, [layers[name] for name in names])
            for block, names in itertools.groupby(layers, _block_of)
        ]
        self._is_frozen = lora

    def forward(self, forward_seconds: float, backward_seconds: float) -> Tensor:
        """The time of backward includes that of recomputation."""
        x = torch.empty((), device="cuda", requires_grad=self._is_frozen)
        pace = _Pace(*(t / self.flops_per_token for t in (forward_seconds, backward_seconds)))
        rest = _Pace(pace.forward, pace.backward - pace.forward)
        for is_recomputed, layers in self._runs:
            if is_recomputed:
                x = checkpoint(
                    _through, layers, x, rest, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x = _through(layers, x, pace)
        return x
