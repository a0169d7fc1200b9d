"""Gives a class fp32 weights and gradients, and brings its result back to the model's type."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from offstep._options import Options
from offstep._params.bound import BoundParam
from offstep._torch.tensors import add_each, copy_each, scale_each

# These keys of an entry are offstep's own, and the class does not see them.
MASTER, AVERAGE = "offstep_master", "offstep_ema"
_PERIOD = 1 << 16  # of the noise, and the number of fp32 values between two of bf16
_STRIDE = 25033  # odd, and near the period times 0.382, so that neighbours' noise is far apart


def digest(size: int, *values: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=size).digest(), "big")


def has_master(dtype: torch.dtype, options: Options) -> bool:
    return dtype == torch.float16 or (dtype == torch.bfloat16 and options.master_weights)


def own_keys(dtype: torch.dtype, options: Options) -> list[str]:
    return [MASTER] * has_master(dtype, options) + [AVERAGE] * (options.ema_decay is not None)


def shaped(flat: Tensor, bound: BoundParam) -> Tensor:
    return flat.as_strided(bound.form.shape, bound.form.strides)


def _joined(sources: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """An fp32 copy of flat tensors, so that one kernel can work on them all."""
    sizes = [source.numel() for source in sources]
    whole = sources[0].new_empty(sum(sizes), dtype=torch.float32)
    copy_each(parts := list(whole.split(sizes)), list(sources))
    return whole, parts


def scaled_gradients(gradients: list[Tensor], scales: list[float]) -> list[Tensor]:
    """Always a copy, since a class may write to its gradients."""
    if len(gradients) == 1:  # a factor with a dimension makes one kernel both widen and scale
        return [gradients[0] * gradients[0].new_full((1,), scales[0], dtype=torch.float32)]
    _, parts = _joined(gradients)
    if any(scale != 1 for scale in scales):
        scale_each(parts, scales)
    return parts


def noise_on(device: torch.device) -> Tensor:
    """Every 16-bit value, twice over."""
    places = torch.arange(2 * _PERIOD, dtype=torch.int64, device=device)
    return places.mul_(_STRIDE).bitwise_and_(_PERIOD - 1).int()


def round_stochastically(
    whole: Tensor, targets: list[Tensor], phases: list[int], noise: Tensor
) -> None:
    """From fp32, which it spoils, to flat bf16 tensors. An element's noise depends only on its
    tensor's phase and its place, so it is the same however the tensors are grouped or sharded."""
    # A GPU's NaN has every bit set, and would carry over into a zero.
    whole.nan_to_num_(torch.nan, torch.inf, -torch.inf)
    sizes, tails, addends = [target.numel() for target in targets], [], []
    if not any(sizes):
        return
    for bits, phase in zip(whole.view(torch.int32).split(sizes), phases, strict=True):
        start = phase % _PERIOD
        if even := bits.numel() // _PERIOD * _PERIOD:
            bits[:even].view(-1, _PERIOD).add_(noise[start : start + _PERIOD])
        tails.append(bits[even:])
        addends.append(noise[start : start + bits.numel() - even])
    add_each(tails, addends)
    high_halves = whole.view(torch.bfloat16)[1::2]
    # One kernel copies many tensors only if they have no gaps.
    copy_each(targets, (high_halves.contiguous() if targets[1:] else high_halves).split(sizes))


class WorkingWeights:
    """The fp32 weights of some parameters of one type. Theirs are given flat, in memory's order."""

    def __init__(
        self, params: list[BoundParam], weights: list[Tensor], states: list[Any], options: Options
    ) -> None:
        """Takes offstep's own keys out of `states`."""
        self._flats, self._weights = weights, list(map(shaped, weights, params))
        self._decay, dtype = options.ema_decay, params[0].form.dtype
        self._whole: Tensor | None = None
        taken = [{key: x.pop(key, None) for key in (MASTER, AVERAGE)} for x in states]
        self._own = [
            {
                key: w.to(torch.float32, copy=True) if x[key] is None else x[key]
                for key in own_keys(dtype, options)
            }
            for x, w in zip(taken, self._weights, strict=True)
        ]
        if has_master(dtype, options):
            self.values = [own[MASTER] for own in self._own]
            for master, rounded in zip(self.values, self._weights, strict=True):
                # Where the two differ, the weight has been edited.
                torch.where(master.to(dtype) == rounded, master, rounded, out=master)
        elif dtype == torch.bfloat16:
            self._whole, parts = _joined(weights)
            self.values = list(map(shaped, parts, params))
        else:
            self.values = self._weights

    def put_back(
        self,
        stepped: list[Tensor],
        states: list[Any],
        phases: list[int],
        noise: Callable[[], Tensor],
    ) -> None:
        """`stepped` are the stand-ins, to which a class may have assigned new memory."""
        for value, param in zip(self.values, stepped, strict=True):
            if param.data_ptr() != value.data_ptr():
                value.copy_(param)
        if self._whole is not None:
            round_stochastically(self._whole, self._flats, phases, noise())
        elif self.values is not self._weights:
            copy_each(self._weights, self.values)
        for state, own, weights in zip(states, self._own, self._weights, strict=True):
            state.update(own)
            if self._decay is not None:
                change = torch.sub(weights, own[AVERAGE]).masked_fill_(weights == own[AVERAGE], 0)
                own[AVERAGE].add_(change, alpha=1 - float(self._decay))  # which keeps an infinity
