"""step_in_backward: each tensor is stepped as soon as its gradient reaches the host."""

from offstep._gradients.offloaded import Offloaded
from offstep._params.bound import BoundParam
from offstep._torch.autograd import backward_id, mark_written
from offstep._torch.tensors import without_subclass_hooks


class InBackward(Offloaded):
    """Sending a gradient also starts its update, so step() has only to end the step."""

    name = "step_in_backward"
    packs_weights = False

    def _before_first_gradient(self, bound: BoundParam) -> None:
        updates, in_backward = self._updates, backward_id() >= 0
        # Comparing checksums waits for the GPU, so a backward compares them all at its start.
        if not (in_backward and updates.in_backward):
            waiting = [x for x in self._bound.values() if x not in self.sums]
            updates.notice_edits(waiting if in_backward else [bound])
        updates.in_backward |= in_backward
        updates.begin([bound])
        # Views of one buffer share a version, and backward has yet to use the others.
        if not in_backward or bound.local.nbytes == bound.local.untyped_storage().nbytes():
            mark_written([bound.param])

    def _end_backward(self) -> None:
        super()._end_backward()
        if self._updates.in_backward:
            self._updates.in_backward = False
            stepped = self._with_sums()
            with without_subclass_hooks():
                mark_written([bound.param for bound in stepped])
            self._session.hand_over_weights(stepped)

    def has_open_step(self) -> bool:
        return bool(self.sums)

    def begin_update(self, params: list[BoundParam]) -> list[BoundParam]:
        stepped = self._with_sums()
        self._drop_placeholders()
        return stepped
