"""The seam for how new weights reach their readers."""

import contextlib

from torch import nn

from offstep._native.interrupts import uninterrupted
from offstep._params.bound import BoundParam
from offstep._weights.updates import Updates


class WeightDelivery:
    """Decides who waits for new weights. This kind, the default, makes step() wait for them all."""

    overlaps = False  # whether the engine's step may return before the weights are back

    def __init__(self, updates: Updates) -> None:
        self._updates = updates
        self.models: list[nn.Module] = []  # whose forward overlaps the step

    def before_step(self) -> None:
        pass

    def hand_over(self, params: list[BoundParam]) -> None:
        """Makes it safe to give control back to the user while these are being stepped."""
        self.wait()

    def wait(self) -> None:
        """When this returns, anyone may read or write every weight."""
        self._updates.wait_for_all()

    def close(self) -> None:
        pass


class WaitOnFailure(contextlib.AbstractContextManager[None]):
    """Goes around code that starts updates. If that raises, as on a Ctrl-C, nothing guards the
    weights that are in flight, and whatever the caller then wrote to them would be lost."""

    def __init__(self, delivery: WeightDelivery) -> None:
        self._delivery = delivery

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            with contextlib.suppress(RuntimeError):  # the first error is the one to report
                uninterrupted(self._delivery.wait)
