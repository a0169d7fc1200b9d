"""Checks, when training starts, that what every rank should have alike is alike."""

import array
import warnings
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from offstep._dist.collectives import Collectives
from offstep._dist.groups import gather_json
from offstep._native.engine import Engine
from offstep._params.bound import BoundParam
from offstep._params.checks import require_steppable
from offstep._params.checksum import checksum
from offstep._params.index import ParamPosition
from offstep._torch.dtensor import is_dtensor


def _digest(weights: Tensor) -> int:
    words = [word for part in checksum(weights) for word in part.tolist()]
    return zlib.crc32(array.array("q", words))


class ReplicaChecks:
    """Compares weights and gradients over the ranks, at the few moments when they could differ."""

    def __init__(self, engine: Engine, slices: bool, reduces: bool) -> None:
        self._engine, self._slices, self._reduces = engine, slices, reduces
        self._doubts_weights = False
        self._doubts_gradients = True

    def _first_unlike(
        self, ranks: Collectives, found: list[tuple[str, float]], margin: float
    ) -> str:
        if not found:
            return ""
        names, values = zip(*found, strict=True)
        self._engine.call("agree", "\n".join(names).encode(errors="replace"))
        first, *others = gather_json(ranks, values)
        for rank, other in enumerate(others, 1):
            for name, expected, value in zip(names, first, other, strict=True):
                if abs(value - expected) > margin * abs(expected):
                    return f"{name} differs between ranks 0 and {rank}"
        return ""

    def _unlike_weights(
        self, ranks: Collectives | None, params: Iterable[ParamPosition | BoundParam]
    ) -> str:
        if not (ranks and ranks.size > 1):
            return ""
        whole = [x for x in params if not is_dtensor(x.param)]
        for x in whole:
            require_steppable(x.param, x.name)
        digests = [(x.name, _digest(x.param)) for x in whole]
        return self._first_unlike(ranks, [*digests], 0)

    def doubt_weights(self) -> None:
        """Is called after a load, since the model's own may come later, and on one rank only."""
        self._doubts_weights = True

    def before_binding(
        self, ranks: Collectives | None, new: list[ParamPosition], is_training: bool
    ) -> None:
        """The engine is about to give every rank the weights of rank 0."""
        unlike = self._unlike_weights(ranks, new)
        if unlike and not self._slices:
            raise ValueError(
                f"offstep: {unlike}, but beside sharded parameters it counts as a copy. Start it "
                "alike on every rank, or if it is each rank's own, give it another optimizer"
            )
        if unlike and is_training:
            warnings.warn(
                f"offstep: {unlike}, so the first gradients come from different weights. All ranks "
                "now get rank 0's. Load weights on every rank, or before making the optimizer",
                RuntimeWarning,
                stacklevel=2,
            )

    def before_training(self, ranks: Collectives | None, params: Iterable[BoundParam]) -> None:
        if self._doubts_weights and (unlike := self._unlike_weights(ranks, params)):
            raise ValueError(f"offstep: {unlike}. Load the model's weights on every rank")
        self._doubts_weights = False

    def before_step(self, ranks: Collectives | None, params: Iterable[BoundParam]) -> None:
        """Gradients that offstep does not reduce must come reduced. Checks the first step's."""
        if not (self._doubts_gradients and ranks and ranks.size > 1):
            return
        given = (x for x in params if not (x.shard or (x.sliced and self._reduces)))
        norms = [(f"the gradient of {x.name}", _norm(x.param.grad)) for x in given]
        if unlike := self._first_unlike(ranks, norms, 0.01):
            fix = "Reduce it before the step, or pass a process_group"
            if self._slices:
                fix = "Wrap the model in DDP, with that parameter in it, or let offstep reduce"
            raise ValueError(f"offstep: {unlike}, so nothing has averaged it. {fix}")
        self._doubts_gradients = False


def _norm(gradient: Tensor | None) -> float:
    return 0 if gradient is None else float(torch.linalg.vector_norm(gradient, dtype=torch.float32))
