"""The seam for how new weights reach their readers."""

from torch import nn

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
