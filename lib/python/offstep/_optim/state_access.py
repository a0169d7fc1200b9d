"""Lets the user at optimizer.state only while no step is writing it."""

import contextlib
from collections.abc import Callable

from offstep._native.engine import Engine
from offstep._state.rule import RuleState
from offstep._weights.updates import Updates


class StateAccess:
    """Waits for the step before the state is used, and knows if anyone has kept part of it."""

    def __init__(
        self, engine: Engine, state: RuleState, updates: Updates, wait: Callable[[], None]
    ) -> None:
        self._engine, self._state, self._updates, self._wait = engine, state, updates, wait
        self._is_lent = False
        self.is_current = False  # since the last step

    def lend(self) -> None:
        """Comes before every use of optimizer.state, and so is quick unless a step has begun."""
        self._is_lent = True
        if self._updates.in_flight or not self.is_current:
            self.is_current = True
            with contextlib.suppress(RuntimeError):  # the next call that matters raises it again
                self.make_readable()

    def is_held(self) -> bool:
        """Costs nothing in a loop that never asks for the state."""
        self._is_lent = self._is_lent and self._state.is_held_elsewhere()
        return self._is_lent

    def make_readable(self) -> None:
        """Works after a device error too, if that left the state whole."""
        self._engine.require_open()
        if self._engine.is_running:
            with contextlib.suppress(RuntimeError):
                self._wait()  # or a reader would see moments that are half written
            self._engine.call("get_step_counts", None, 0)  # which fails if the state is not whole
            if self._updates.in_flight:
                self._state.show()
            self._state.reattach()
            self._state.collect_edits()
