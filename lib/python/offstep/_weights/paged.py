"""For a paged model. The pager makes each use of a weight wait for its step."""

from collections.abc import Callable

from offstep._params.bound import BoundParam
from offstep._weights.delivery import WeightDelivery
from offstep._weights.updates import Updates


def in_order_of_use(params: list[BoundParam]) -> list[BoundParam]:
    """The paged ones among these."""
    places = {x: x.paged.first_use for x in params if x.paged and x.paged.first_use is not None}
    return sorted(places, key=places.__getitem__)


class ThroughPager(WeightDelivery):
    """Lets step() return once the weights that stay on the device, which go first, are back."""

    overlaps = True

    def __init__(
        self, updates: Updates, bound: dict[int, BoundParam], is_state_held: Callable[[], bool]
    ) -> None:
        super().__init__(updates)
        self._bound, self._is_state_held = bound, is_state_held
        self._order: list[BoundParam] = []

    def before_step(self) -> None:
        params = list(self._bound.values())
        order = [bound for bound in params if not bound.paged] + in_order_of_use(params)
        if order != self._order:
            self._updates.set_order(order)
            self._order = order

    def hand_over(self, params: list[BoundParam]) -> None:
        if self._is_state_held():
            return self.wait()
        for bound in params:
            if not bound.paged or bound.paged.is_lent():
                self._updates.wait_for(bound)

    def close(self) -> None:
        self._order = []
