"""The moving average of the weights. The engine moves it in the step, and this does the rest."""

import ctypes
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from offstep._dist.collectives import Collectives
from offstep._dist.groups import gather_json
from offstep._native.engine import Engine
from offstep._native.interrupts import uninterrupted
from offstep._params.bound import BoundParam
from offstep._params.checks import as_flat
from offstep._state.entry import Averages, own_part
from offstep._torch import cuda
from offstep._torch.autograd import outside_autograd
from offstep._torch.dtensor import is_dtensor, local_of
from offstep._torch.fsdp import reshard_owners_of


def warn_of_dropped_average() -> None:
    warnings.warn(
        "offstep: the loaded average of the weights is dropped, since ema_decay is not set",
        RuntimeWarning,
        stacklevel=2,
    )


def _has_started(view: Tensor) -> bool:
    return view.numel() > 0 and not as_flat(view)[0].isnan()


class Average:
    """The averages of the parameters that are bound to one engine. Without a decay it has none."""

    def __init__(self, engine: Engine, decay: float | None, views: Callable[[], Averages]) -> None:
        self._engine, self._decay = engine, decay
        self._views: Callable[[], Averages] = dict if decay is None else views

    def follow_all_but(self, stepped: Collection[BoundParam]) -> None:
        """Comes after a step. The average of a weight that had no gradient moves towards it too."""
        views = self._views()
        idle = views.keys() - stepped if views else ()
        started = [bound for bound in idle if _has_started(views[bound][0])]
        if not started or self._engine.stats()["last_step_skipped"]:
            return
        for bound in started:
            view, part = views[bound]
            weights = own_part(bound.param, bound, part).detach().to("cpu").float()
            change = (weights - view).mul_(1 - float(self._decay or 0))
            view.add_(change.masked_fill_(weights == view, 0))  # which keeps an infinity

    def step_counts(self) -> dict[BoundParam, int]:
        """Waits for the step. Only these tell whether another rank had a gradient."""
        if not (params := list(self._views())):
            return {}
        counts = (ctypes.c_int64 * (1 + max(bound.index for bound in params)))()
        self._engine.call("get_step_counts", counts, len(counts))
        return {bound: counts[bound.index] for bound in params}

    def follow_unstepped_since(
        self, counts: dict[BoundParam, int], stepped_on_device: list[BoundParam]
    ) -> None:
        stepped = [x for x, count in self.step_counts().items() if count != counts[x]]
        self.follow_all_but(stepped + stepped_on_device)

    def in_the_model(self, ranks: Collectives | None) -> Iterator[None]:
        """Yields once, while the model has the average. The engine must be at rest."""
        views = self._views()
        shards: list[Any] = [bound.param for bound in views if bound.shard]

        def change_weights(change: Callable[[], None]) -> None:
            # With CPUOffloadPolicy, FSDP's copies may still be reading the host's shards.
            if any(x.is_cpu and x.device_mesh.device_type == "cuda" for x in shards):
                cuda.finish_work(torch.cuda.current_device())
            with outside_autograd():
                change()
                torch.clear_autocast_cache()
                if shards:
                    reshard_owners_of(shards)

        def restore() -> None:
            change_weights(lambda: _put_back(kept))

        with outside_autograd():
            kept = [(x.param, x.local.detach().to("cpu", copy=True)) for x in views]
        try:
            change_weights(lambda: _put_in(views, ranks))
            yield
        finally:
            try:
                restore()
            except BaseException:  # a Ctrl-C, which could also come before uninterrupted() begins
                uninterrupted(restore)
                raise


def _put_back(kept: list[tuple[Tensor, Tensor]]) -> None:
    for param, weights in kept:
        if param.dtype != weights.dtype and not is_dtensor(param):  # it was cast, to be exported
            param.data = weights.to(param.device)
        else:
            local_of(param).copy_(weights)


def _put_in(views: Averages, ranks: Collectives | None) -> None:
    for bound, (view, part) in views.items():
        if _has_started(view):
            own = as_flat(bound.local).narrow(0, *part[:2]) if part.is_flat else bound.local
            own.copy_(view.to(own.dtype))
    sliced = {bound: part[:2] for bound, (_, part) in views.items() if part.is_flat}
    if ranks and sliced:
        for rank, parts in enumerate(gather_json(ranks, list(sliced.values()))):
            runs = (as_flat(x.local).narrow(0, *at) for x, at in zip(sliced, parts, strict=True))
            for end in [ranks.broadcast(x.view(torch.uint8), rank) for x in runs if x.numel()]:
                end()
