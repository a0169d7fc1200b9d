"""ZeRO-2: offloading in which each backward is also a round of reductions over the ranks."""

import itertools
import weakref
from collections import deque
from typing import Any

from torch import Tensor

from offstep._gradients.host_sum import HostSum
from offstep._gradients.offloaded import Offloaded
from offstep._native import abi
from offstep._params.bound import BoundParam
from offstep._params.checks import is_plain
from offstep._params.checksum import Checksum, checksum, differing
from offstep._torch.autograd import at_end_of_backward, backward_id


class Reduced(Offloaded):
    """Has the engine reduce-scatter each gradient before it goes to the host.

    A round runs from a backward's first sliced gradient to its end, and every rank takes part.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._in_round = False
        self._is_taking_all = False
        self._is_deferred = False  # this backward's round, until the backward ends
        self._deferred_addends: dict[BoundParam, Tensor] = {}  # for sums that exist already
        # Gradients that other code still holds, though sums have replaced them, with checksums.
        self._shared: dict[BoundParam, tuple[Tensor, Checksum]] = {}
        _all_reduced.add(self)

    def _must_defer(self) -> bool:
        """Among FSDP's or another optimizer's, collectives could come in a different order on each
        rank. So these gradients then stay on the device until backward ends."""
        if self._in_round or self._is_taking_all or backward_id() < 0:
            return False
        if not (self._is_deferred and self._is_backward_running()):
            self._deferred_addends.clear()  # of a backward that raised
            has_both = any(x.shard for x in self._bound.values()) and bool(self._sliced())
            self._is_deferred = has_both or any(x.is_reducing() for x in _all_reduced)
        if self._is_deferred:
            self._watch_for_end_of_backward()
        return self._is_deferred

    def is_reducing(self) -> bool:
        return self._in_round and self._is_backward_running()

    def _sliced(self) -> list[BoundParam]:
        return [bound for bound in self._bound.values() if bound.sliced]

    def _begin_round(self) -> None:
        if self.is_reducing() or (self._in_round and self._is_taking_all):
            return
        self._close_round()  # that of a backward that raised
        # Other ranks add to a sum even if this one does not, so it must be dropped beforehand.
        self._reset_dropped()
        self._require_shared_unedited()
        for param in self._index.params():  # binding is collective, so it cannot come in mid-round
            if id(param) not in self._bound and param.requires_grad:
                self._session.bind_for_gradient(param)
        self._session.before_collective()
        self._in_round = True

    def _reset_dropped(self) -> None:
        for bound in self._sliced():
            if not self._is_in_grad(bound):
                self.sums.pop(bound, None)
                self.engine.call("reset_sum", bound.index, False)

    def _close_round(self) -> bool:
        was_open, self._in_round = self._in_round, False
        if was_open:
            self.engine.call("end_backward")
            self._release(-1)
        return was_open

    def _take(self, bound: BoundParam, is_ours: bool = False) -> None:
        with self._turn:
            if self._must_defer() and bound.sliced:
                return
            if bound.sliced and bound.param.grad is not None and not self._is_in_grad(bound):
                self._begin_round()
        super()._take(bound, is_ours)

    def _take_shared(self, bound: BoundParam) -> None:
        """Only a reduced gradient can be clipped or logged, so it cannot stay in `.grad`."""
        if not bound.sliced:
            return super()._take_shared(bound)
        shared: Any = bound.param.grad
        self._offload(bound)
        self.sums[bound].had_graph = shared.requires_grad
        if is_plain(shared) and not shared.requires_grad:
            self._shared[bound] = (shared, checksum(shared.contiguous()))

    def _require_shared_unedited(self) -> None:
        self._shared = {x: found for x, found in self._shared.items() if self._is_in_grad(x)}
        pairs = [(old, checksum(shared.contiguous())) for shared, old in self._shared.values()]
        for bound in itertools.compress(self._shared, differing(pairs)):
            raise RuntimeError(
                f"offstep: the gradient of {bound.name} was edited through another tensor, such as "
                "a flat buffer. But the ranks have reduced it, and it is on the hosts. Call "
                "zero_grad(), and from now on edit .grad itself, or leave out offload_gradients"
            )

    def require_readable(self, bound: BoundParam) -> None:
        if bound.sliced:
            raise RuntimeError(
                f"offstep: each rank holds only a slice of the gradient of {bound.name}, so it can "
                "only be measured by its 2-norm, scaled, zeroed or replaced. To read it, use "
                "param.register_hook, or leave out offload_gradients. offstep averages it, so "
                "drop any all-reduce of your own"
            )

    def add(self, bound: BoundParam, gradient: Tensor) -> None:
        if not bound.sliced:
            return super().add(bound, gradient)
        if backward_id() < 0 and not self._is_taking_all:
            raise RuntimeError(
                f"offstep: the ranks have reduced the gradient of {bound.name}, and each holds a "
                "slice of it, so only backward can add to it. Add that term to the loss"
            )
        with self._turn:
            if self._must_defer():
                self._deferred_addends[bound] = gradient + self._deferred_addends.get(bound, 0)
                return None
            self._begin_round()
            earlier = next((held for owner, held in self._held if owner is bound), None)
            # The engine refuses a second gradient if it has already read the first.
            self._send(bound, gradient.clone() if earlier is None else earlier.add_(gradient))

    def _release(self, kept_bytes: int) -> None:
        if self._in_round:  # a gradient may have to wait for others, even to the round's end
            kept_bytes = self._most_held_bytes
        waiting: deque[tuple[BoundParam, Tensor]] = deque()
        try:
            while self._held and self._held_bytes > kept_bytes:
                if self.engine.attempt("before_gradient_write", self._held[0][0].index):
                    self._held_bytes -= self._held.popleft()[1].nbytes
                else:
                    waiting.appendleft(self._held.popleft())
        finally:
            self._held.extendleft(waiting)

    def _end_backward(self) -> None:
        if self._is_deferred:  # behind every callback that has been queued so far, such as FSDP's
            self._is_deferred = False
            at_end_of_backward(self._take_all)
        elif self._in_round:
            self._take_all()
        super()._end_backward()

    def collect(self, request: abi.StepOptions) -> list[BoundParam]:
        if self._close_round():
            self._reset_dropped()
        self._require_shared_unedited()
        return super().collect(request)

    def notice_dropped(self) -> None:
        if not self._in_round:
            super().notice_dropped()

    def _take_all(self) -> None:
        """Gradients that were assigned by hand go in the same round as backward's."""
        self._is_taking_all = True
        try:
            while self._deferred_addends:
                self.add(*self._deferred_addends.popitem())
            super()._take_all()
        finally:
            self._is_taking_all = False
        if self._close_round():
            self.show_sums([bound for bound in self._sliced() if not self._is_in_grad(bound)])

    def show_sums(self, params: list[BoundParam] | None = None) -> None:
        """Gives a tensor a gradient on this rank if, and only if, it has one on any rank."""
        for bound in self._sliced() if params is None else params:
            has_sum = self.engine.ask(abi.State, "get_state", bound.index).has_sum
            if bool(has_sum) != self._is_in_grad(bound):
                if has_sum:
                    self.sums[bound] = HostSum(self, bound)
                bound.param.grad = self._placeholder(bound) if has_sum else None

    def clear(self) -> None:
        super().clear()
        self._deferred_addends.clear()
        self._shared.clear()
        self._in_round = self._is_deferred = False


_all_reduced: weakref.WeakSet[Reduced] = weakref.WeakSet()
