"""Lets the user at optimizer.state only while no step is writing it."""

import contextlib
from collections.abc import Callable

from offstep._gradients.mode import GradientMode
from offstep._state.rule import RuleState
from offstep._torch.autograd import backward_id
from offstep._weights.updates import Updates


class StateAccess:
    """Waits for the step before the state is used, and knows if anyone has kept part of it."""

    def __init__(
        self, state: RuleState, gradients: GradientMode, updates: Updates, wait: Callable[[], None]
    ) -> None:
        self._state, self._gradients, self._updates, self._wait = state, gradients, updates, wait
        self._engine = gradients.engine
        self._is_lent = False
        self.step_ended()

    def step_ended(self) -> None:
        self._is_current = False
        self._when_lent: object = None  # the state's fingerprint, if backward had stepped it

    def lend(self) -> None:
        """Comes before every use of optimizer.state, and so is quick unless a step has begun."""
        self._is_lent = True
        if self._updates.in_flight or not self._is_current:
            self._is_current = True
            with contextlib.suppress(RuntimeError):  # the next call that matters raises it again
                self.make_readable()
        if self._when_lent is None and backward_id() < 0 and self._gradients.has_open_step():
            with self._updates.turn:
                if self._gradients.has_open_step():
                    self._when_lent = self._state.fingerprint()

    def show(self) -> None:
        """Brings optimizer.state up to date, which is no edit of the user's."""
        is_unedited = self._when_lent is not None and self._when_lent == self._state.fingerprint()
        self._state.show()
        if is_unedited:
            self._when_lent = self._state.fingerprint()

    def require_unedited_in_open_step(self) -> None:
        if self._when_lent is not None and self._when_lent != self._state.fingerprint():
            raise RuntimeError(
                "offstep: optimizer.state was edited between backward and step(), but with "
                "step_in_backward=True, backward had used it already. This step has now ended, "
                "with the edit kept. Edit the state after step(), or use offload_gradients=True"
            )

    def is_held(self) -> bool:
        """Costs nothing in a loop that never asks for the state."""
        self._is_lent = self._is_lent and self._state.is_held_elsewhere()
        return self._is_lent

    def make_readable(self) -> None:
        """Works after a device error too, if that left the state whole."""
        self._engine.require_open()
        if not self._engine.is_running:
            return
        with self._updates.turn:
            with contextlib.suppress(RuntimeError):
                self._wait()  # or a reader would see moments that are half written
            self._engine.call("get_step_counts", None, 0)  # which fails if the state is not whole
            if self._updates.in_flight:
                self.show()
            self._state.reattach()
            self._state.collect_edits()
