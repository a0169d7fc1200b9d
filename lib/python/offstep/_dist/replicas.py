"""Checks, when training starts, that what every rank should have alike is alike."""

from __future__ import annotations

import warnings
import zlib

import torch
from torch import Tensor

from offstep._dist.groups import gather_json
from offstep._optim.binding import Binding
from offstep._params.bound import Slot
from offstep._params.checks import require_steppable
from offstep._params.checksum import checksum
from offstep._params.index import Place
from offstep._params.shards import is_dtensor


def _first_unlike(binding: Binding, names: list[str], values: list[float], margin: float) -> str:
    assert binding.collectives
    binding.engine.call("agree", "\n".join(names).encode(errors="replace"))
    first, *others = gather_json(binding.collectives, values)
    for rank, other in enumerate(others, 1):
        for name, expected, found in zip(names, first, other, strict=True):
            if abs(found - expected) > margin * abs(expected):
                return f"{name} differs between ranks 0 and {rank}"
    return ""


def _digest(tensor: Tensor) -> int:
    return zlib.crc32(bytes(checksum(tensor).tolist()))


class Replicas:
    def __init__(self) -> None:
        self._doubts_weights = False
        self._doubts_gradients = True

    def doubt_weights(self) -> None:
        """After a load, since the model's own may come later, and on one rank only."""
        self._doubts_weights = True

    @staticmethod
    def _unlike_weights(binding: Binding, places: list[Place] | list[Slot]) -> str:
        whole = [place for place in places if not is_dtensor(place.param)]
        if not (whole and binding.collectives and binding.collectives.size > 1):
            return ""
        for place in whole:
            require_steppable(place.param, place.name)
        names = [place.name for place in whole]
        return _first_unlike(binding, names, [_digest(place.param) for place in whole], 0)

    def before_binding(self, binding: Binding, new: list[Place], trains: bool) -> None:
        """The engine is about to give every rank the weights of rank 0."""
        unlike = self._unlike_weights(binding, new)
        if unlike and not binding.slices:
            raise ValueError(
                f"offstep: {unlike}, but beside sharded parameters it counts as a copy. Start it "
                "alike on every rank, or if it is each rank's own, give it another optimizer"
            )
        if unlike and trains:
            warnings.warn(
                f"offstep: {unlike}, so the first gradients come from different weights. All ranks "
                "now get rank 0's. Load weights on every rank, or before making the optimizer",
                RuntimeWarning,
                stacklevel=2,
            )

    def before_training(self, binding: Binding) -> None:
        if self._doubts_weights:
            if unlike := self._unlike_weights(binding, list(binding.slots.values())):
                raise ValueError(f"offstep: {unlike}. Load the model's weights on every rank")
            self._doubts_weights = False

    def before_step(self, binding: Binding) -> None:
        """Gradients that offstep does not reduce must come reduced. Checks the first step's."""
        if not (self._doubts_gradients and binding.collectives and binding.collectives.size > 1):
            return
        reduces = binding.options.reduce_gradients
        slots = [s for s in binding.slots.values() if not (s.shard or (s.sliced and reduces))]
        if slots:
            norms = [_norm(slot.param.grad) for slot in slots]
            names = [f"the gradient of {slot.name}" for slot in slots]
            if unlike := _first_unlike(binding, names, norms, 0.01):
                fix = "Reduce it before the step, or pass a process_group"
                if binding.slices:
                    fix = "Wrap the model in DDP, with that parameter in it, or let offstep reduce"
                raise ValueError(f"offstep: {unlike}, so nothing has averaged it. {fix}")
        self._doubts_gradients = False


def _norm(gradient: Tensor | None) -> float:
    return 0 if gradient is None else float(torch.linalg.vector_norm(gradient, dtype=torch.float32))
