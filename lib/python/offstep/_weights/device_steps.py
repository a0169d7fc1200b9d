"""The seam for the tensors that a class of their own steps on their device."""

from typing import Any

from torch import Tensor

from offstep._params.bound import BoundParam


class DeviceSteps:
    """Steps the engine's external tensors. This kind is for an optimizer that has none."""

    is_used = False

    def take_arguments(self, arguments: dict[str, Any]) -> None:
        """Is given the keywords of each call of step()."""
        for name in arguments:
            raise TypeError(f"offstep: step() got an unexpected keyword argument {name!r}")

    def prepare(self, params: list[BoundParam], can_agree: bool = False) -> None:
        """Raises, before anything has changed, if these cannot be stepped. With `can_agree`, every
        rank is in this call."""

    def arrived(self, bound: BoundParam, gradient: Tensor, may_wait: bool) -> None:
        """Follows the engine's taking of a gradient that steps in backward."""

    def flush(self) -> None:
        """Starts the steps of all that have arrived."""

    def finish(self, params: list[BoundParam], overlaps: bool) -> list[BoundParam]:
        """Follows the engine's step. Starts those of these that are due, and returns them."""
        return []

    def follow_leader(self, has_joined: bool) -> None:
        """Follows the engine's step inside a Join, where some ranks' schedulers have stopped."""

    def require_same_groups(self) -> None:
        """Ends a step by raising, if backward used hyperparameters that have since changed."""

    def wait_for(self, bound: BoundParam) -> None:
        """Afterwards anyone may use this parameter's weights, and overwrite its gradient."""

    def wait(self) -> None:
        """The same for all of them, and for the state."""

    def added_to(self, stats: dict[str, Any]) -> dict[str, Any]:
        return stats
