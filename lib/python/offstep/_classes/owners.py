"""Gives each tensor to one rank, which holds its state and steps it."""

from collections.abc import Iterable

from offstep._params.bound import BoundParam


class Owners:
    """Every rank comes to the same answer, and a tensor keeps its owner."""

    def __init__(self) -> None:
        self._ranks: dict[int, int] = {}  # by id(param)
        self._loads: list[int] = []

    def assign(self, params: Iterable[BoundParam], rank_count: int) -> None:
        if len(self._loads) != rank_count:
            if len(self._loads) > 1:
                raise RuntimeError(
                    f"offstep: the state is divided among {len(self._loads)} ranks, so it cannot "
                    f"go on with {rank_count}. Save it, and load it into a new optimizer"
                )
            self._ranks, self._loads = {}, [0] * rank_count
        new = (bound for bound in params if id(bound.param) not in self._ranks)
        for bound in sorted(new, key=lambda x: (-x.form.shape.numel(), x.index)):
            rank = self._ranks[id(bound.param)] = self._loads.index(min(self._loads))
            self._loads[rank] += bound.form.shape.numel()

    def of(self, bound: BoundParam) -> int | None:
        """None if every rank steps what it has of the tensor."""
        return self._ranks[id(bound.param)] if bound.sliced else None
