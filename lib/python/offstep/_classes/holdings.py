"""The bound parameters that other classes step, and which of them have their state on this rank."""

from collections.abc import Callable
from typing import Any

from offstep._classes.groups import Classes
from offstep._dist.collectives import Collectives
from offstep._native.engine import Engine
from offstep._options import Options
from offstep._params.bound import BoundParam
from offstep._params.index import is_external
from offstep._state.rule import Entries


class Holdings:
    """What the steps of those parameters, and the saving of their state, both need to know."""

    def __init__(
        self, engine: Engine, entries: Callable[[], Entries], classes: Classes, options: Options
    ) -> None:
        self.engine, self.entries, self.classes, self.options = engine, entries, classes, options
        self.groups: list[dict[str, Any]] = []
        self.params: dict[int, BoundParam] = {}  # by index
        self.ranks: Collectives | None = None  # if there are others
        self.has_state = False  # on any rank

    def add(self, params: list[BoundParam], ranks: Collectives | None) -> None:
        self.ranks = ranks if ranks and ranks.size > 1 else None
        if sliced := [bound for bound in params if bound.sliced]:
            self.classes.owners.assign(sliced, ranks.size if ranks else 1)
        self.params = dict(sorted((self.params | {x.index: x for x in params}).items()))
        self.has_state |= any(self.entries().get(bound.param) for bound in params)
        for bound in params:
            if not self.holds(bound):
                self.entries().pop(bound.param, None)

    def external_groups(self) -> dict[int, dict[str, Any]]:
        return {index: group for index, group in enumerate(self.groups) if is_external(group)}

    def owner_of(self, bound: BoundParam) -> int | None:
        return self.classes.owners.of(bound) if self.ranks else None

    def holds(self, bound: BoundParam) -> bool:
        return self.ranks is None or self.owner_of(bound) in (None, self.ranks.rank)

    def entry_of(self, bound: BoundParam) -> dict[str, Any]:
        return self.entries().get(bound.param) or {}
