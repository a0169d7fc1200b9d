"""The seam for how gradients reach the engine."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from offstep._gradients.running import RunningClipping
from offstep._native import abi
from offstep._native.engine import Engine
from offstep._options import Options
from offstep._params.bound import BoundParam
from offstep._params.index import ParamIndex
from offstep._torch.autograd import mark_written
from offstep._weights.updates import Updates


class SessionCalls(NamedTuple):
    """All that a mode may ask of its session, from its hooks in forward and backward."""

    look_at_parameters: Callable[[], None]
    bind_for_gradient: Callable[[Tensor], None]
    follow_moves: Callable[[], None]
    hand_over_weights: Callable[[list[BoundParam]], None]
    before_collective: Callable[[], None]
    bind_again: Callable[[], None]  # at the next gradient


class GradientMode:
    """Gets gradients to the engine. A session chooses one subclass when it starts."""

    name = "the default mode"  # for messages
    offloads = False  # gradients leave in backward, so parameters are bound before they have one
    packs_weights = True  # small tensors are all stepped at once, and so can travel together

    def __init__(
        self,
        options: Options,
        engine: Engine,
        index: ParamIndex,
        bound: dict[int, BoundParam],
        updates: Updates,
        session: SessionCalls,
    ) -> None:
        self._options, self.engine, self._index = options, engine, index
        self._bound, self._updates, self._session = bound, updates, session
        self.running = RunningClipping(options, engine, bound)

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def collect(self, request: abi.StepOptions) -> list[BoundParam]:
        """Gives the engine, or this request to it, each gradient. Returns whose they are."""
        raise NotImplementedError

    def collect_for_norm(self, request: abi.StepOptions) -> float:
        """Does the same for a norm, and returns the norm of any gradients that it has left out."""
        self.collect(request)
        return 0

    def begin_update(self, params: list[BoundParam]) -> list[BoundParam]:
        """Comes just before the engine's step, and returns the parameters that it will update."""
        self._updates.notice_edits(params)
        self._updates.begin(params)
        mark_written([bound.param for bound in params])
        return params

    def run_step(self, request: abi.StepOptions) -> None:
        self.engine.call("step", request)

    def step_started(self, params: list[BoundParam]) -> None:
        """A signal handler may have waited since begin_update(), and found nothing to wait for."""
        if not self._updates.in_flight:
            self._updates.begin(params)

    def step_ended(self) -> None:
        pass

    def has_open_step(self) -> bool:
        """Whether some tensors have been stepped already, so that the step can only be ended."""
        return False

    def is_stepping(self) -> bool:
        """Whether it is certain that the open step's updates began in backward, and do not all wait
        for step(), as the first of running clipping do."""
        return self.has_open_step() and (not self.running.is_on or self.running.has_history())

    def with_visible_sums(self) -> list[BoundParam]:
        """The parameters whose gradients the host holds, and the user can still see in `.grad`."""
        return []

    def watch_parameters(self) -> None:
        """Is called whenever the parameters in the index may have changed."""

    def training_started(self) -> None:
        pass

    def notice_dropped(self) -> None:
        """Forgets the host's sums for gradients that the user has dropped."""

    def free_dropped(self) -> None:
        """Does that only for sums that take the device's memory."""

    def forget_unstepped(self) -> None:
        """Discards the sums that an open step has not reached."""

    def bring_all_to_host(self) -> None:
        pass

    def clear(self) -> None:
        """Is called when the engine has stopped, and taken the host's sums with it."""

    def close(self) -> None:
        pass
