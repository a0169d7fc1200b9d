"""Running clipping's limit and history, which outlive any one engine. The engine does the rest."""

import ctypes
import math
from collections.abc import Iterable, Mapping
from typing import Any

from offstep._native.engine import Engine
from offstep._options import Options, norm_limit
from offstep._params.bound import BoundParam

KEY = "running_clipping"  # in a state dict, a pickle and a checkpoint's notes


def checked(saved: Any) -> dict[str, Any]:
    """What RunningClipping.saved() gave, or nothing for None."""
    saved = {} if saved is None else saved
    try:
        shares, limit = [*map(float, saved.get("norm_shares", ()))], saved.get("limit")
        if all(0 <= share <= 1 for share in shares):
            return {"norm_shares": shares, "limit": limit and norm_limit("limit", limit)}
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(f"offstep: the saved {KEY!r} is not valid. Remove it to start a new history")


class RunningClipping:
    """Does nothing unless clipping="running"."""

    def __init__(self, options: Options, engine: Engine, bound: Mapping[int, BoundParam]) -> None:
        self.is_on = options.clipping == "running"
        self._own_limit, self._engine, self._bound = options.norm_limit, engine, bound
        self._given_limit: float | None = None  # by a trainer, or by clip_grad_norm_
        self._saved_limit: float | None = None  # which stands in, for one step, until one is given
        self.late_limit = math.inf  # the least that has been given since backward opened the step
        self._shares: list[float] = []  # by position; those of bound parameters may be outdated

    @property
    def limit(self) -> float:
        return min(self._own_limit, self._given_limit or self._saved_limit or math.inf)

    def give_limit(self, limit: float) -> None:
        self._given_limit = limit
        self._write_limit()

    def step_ended(self) -> None:
        self.late_limit = math.inf
        if self._saved_limit:  # a script that still clips has said so by now
            self._saved_limit = None
            self._write_limit()

    def _write_limit(self) -> None:
        if self._engine.is_running:
            self._engine.call("set_running_limit", self.limit)

    def has_history(self) -> bool:
        if not any(self._shares):
            self.read_from_engine()
        return any(self._shares)

    def read_from_engine(self) -> None:
        params: Iterable[BoundParam] = self._bound.values()
        if self.is_on and self._bound:
            count = 1 + max(bound.index for bound in params)
            self._engine.call("get_norm_shares", found := (ctypes.c_double * count)(), count)
            self._shares += [0.0] * (count - len(self._shares))
            for bound in params:
                self._shares[bound.index] = found[bound.index]

    def write_to_engine(self) -> None:
        if self.is_on and self._engine.is_running:
            count = len(self._shares)
            self._engine.call("set_norm_shares", (ctypes.c_double * count)(*self._shares), count)
            self._write_limit()

    def saved(self) -> dict[str, Any]:
        """To be merged into whatever is saved."""
        self.read_from_engine()
        limit = self._given_limit or self._saved_limit
        shown = {"norm_shares": list(self._shares), "limit": None if limit == math.inf else limit}
        return {KEY: shown} if any(self._shares) else {}

    def go_on_from(self, saved: Mapping[str, Any]) -> None:
        """Takes what saved() gave, for a copy of the same optimizer, which keeps the limit."""
        self.load(checked(saved.get(KEY)))
        self._given_limit = self._saved_limit

    def load(self, saved: Mapping[str, Any], is_in_engine: bool = False) -> None:
        """Takes what checked() gave. A folder's history has gone straight to the engine."""
        if self.is_on:
            self._shares, self._saved_limit = list(saved["norm_shares"]), saved["limit"]
            if is_in_engine:
                self.read_from_engine()
            self.write_to_engine()
