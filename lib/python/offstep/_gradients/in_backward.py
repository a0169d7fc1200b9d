"""step_in_backward: each tensor is stepped as soon as its gradient reaches the host."""

import math
from typing import Any

import torch
from torch import Tensor

from offstep._gradients.offloaded import Offloaded
from offstep._gradients.sharing import has_others_hooks, is_fresh
from offstep._gradients.stepped import SteppedWeights
from offstep._native import abi
from offstep._native.interrupts import uninterrupted
from offstep._params.bound import BoundParam
from offstep._params.checks import is_plain
from offstep._torch.autograd import backward_id, mark_written
from offstep._torch.holders import is_view, is_viewed_elsewhere
from offstep._torch.tensors import without_subclass_hooks

_MOST_BIAS_ELEMENTS = (1 << 14) - 1


def _is_like_a_bias(bound: BoundParam) -> bool:
    shape = bound.form.shape
    return max(shape, default=1) == shape.numel() <= _MOST_BIAS_ELEMENTS


class InBackward(Offloaded):
    """Sending a gradient also starts its update, so step() has only to end the step."""

    name = "step_in_backward"
    packs_weights = False

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._stepped = SteppedWeights(self._updates)
        # step() sets these gradients to None, even if they have stayed in .grad.
        self._made_by_backward: set[BoundParam] = set()
        self._sent_from_grad: set[BoundParam] = set()
        self._latest: BoundParam | None = None
        self._has_stepped_in_backward = False

    def _arrived(self, bound: BoundParam) -> None:
        self._latest = bound
        super()._arrived(bound)

    def _must_postpone(self, bound: BoundParam) -> bool:
        if bound.shard or bound.param.grad is None:
            return False
        if self._is_made_by_backward(bound.param):
            self._made_by_backward.add(bound)
        # Adding a bias saves nothing, so its gradient can come before its checkpoint is recomputed.
        if bound is self._latest and backward_id() >= 0 and _is_like_a_bias(bound):
            return True
        # Backward may have saved a view of the weight, such as .data, to read later. But the view
        # may as well be a state dict's, so only a few gradients wait for that.
        return super()._must_postpone(bound) or (
            is_viewed_elsewhere(bound.local)
            and sum(x.local.nbytes for x in self._postponed if x is not bound)
            <= self._most_held_bytes
        )

    @staticmethod
    def _is_made_by_backward(param: Tensor) -> bool:
        """One that autograd has summed in place looks like a buffer of the user's. Only a hook can
        have kept it, though, and it is no view."""
        gradient: Any = param.grad
        return is_fresh(gradient) or (
            is_plain(gradient) and not is_view(gradient) and has_others_hooks(param)
        )

    def _take_shared(self, bound: BoundParam) -> None:
        # A step() that was interrupted may have sent it.
        if not (bound in self._sent_from_grad and bound in self.sums):
            super()._take_shared(bound)

    def _offload(self, bound: BoundParam, keeps_grad: bool = False) -> None:
        was_sent = bound in self.sums
        try:
            if keeps_grad and not was_sent:
                self._sent_from_grad.add(bound)
            super()._offload(bound, keeps_grad)
        except BaseException:
            if not was_sent:
                uninterrupted(lambda: self._find_out_if_sent(bound, keeps_grad))
            raise

    def _find_out_if_sent(self, bound: BoundParam, keeps_grad: bool) -> None:
        """A gradient that has been stepped must not stay in `.grad`, to be stepped again."""
        if not keeps_grad:  # the traceback may hold it, but it is not the user's
            self._made_by_backward.add(bound)
        if bound not in self.sums or self._is_in_grad(bound):
            return
        if not self.engine.ask(abi.State, "get_state", bound.index).has_sum:
            del self.sums[bound]
        elif not keeps_grad:
            bound.param.grad = self._placeholder(bound)

    def _before_first_gradient(self, bound: BoundParam) -> None:
        updates, in_backward = self._updates, backward_id() >= 0
        # Comparing checksums waits for the GPU, so a backward compares them all at its start.
        if not (in_backward and updates.in_backward):
            waiting = [x for x in self._bound.values() if x not in self.sums]
            updates.notice_edits(waiting if in_backward else [bound])
        updates.begin([bound])
        if not in_backward:
            return mark_written([bound.param])
        if not updates.in_backward:
            updates.in_backward = self._has_stepped_in_backward = True
            self._stepped.guard(self._with_sums())  # whatever waited for them has lifted theirs
        self._stepped.guard([bound])

    def _end_backward(self) -> None:
        super()._end_backward()
        if self._has_stepped_in_backward:
            self._updates.in_backward = self._has_stepped_in_backward = False
            stepped = self._with_sums()
            self._stepped.backward_ended(stepped)
            self._session.hand_over_weights(stepped)

    def forget(self, bound: BoundParam) -> None:
        if bound in self.sums:
            raise RuntimeError(
                f"offstep: with step_in_backward=True, backward has stepped {bound.name} already, "
                "so its gradient cannot be discarded or replaced. The update stays. step() ends "
                "that step, even if it raises this. Use offload_gradients=True or, to train with "
                "another optimizer, close() this one"
            )

    def require_readable(self, bound: BoundParam) -> None:
        if bound not in self._updates.detectors:
            raise RuntimeError(
                f"offstep: with step_in_backward=True, {bound.name} is stepped in place, and only "
                "the norm of its gradient is kept. Read it in param.register_hook, or use "
                "offload_gradients=True"
            )

    def overwrite(self, bound: BoundParam, gradient: Tensor) -> None:
        raise RuntimeError(
            f"offstep: with step_in_backward=True, {bound.name} has been stepped already, so its "
            "gradient cannot be edited. Edit it in param.register_hook, or use "
            "offload_gradients=True"
        )

    def collect(self, request: abi.StepOptions) -> list[BoundParam]:
        edited = self._stepped.stop_watching()
        with without_subclass_hooks():
            params = super().collect(request)
        if edited:
            raise RuntimeError(
                f"offstep: {edited[0].name} was edited between backward and step(). With "
                "step_in_backward=True, backward had stepped it already, so restoring a weight "
                "undoes its step. This step has now ended, with the edit kept. Edit weights after "
                "step(), or use offload_gradients=True"
            )
        return params

    def collect_for_norm(self, request: abi.StepOptions) -> float:
        """Sending the gradients that are still in `.grad` would step them."""
        norms = []
        for bound in self._bound.values():
            if bound.shard or bound in self.sums:
                self._take(bound)
            elif (gradient := bound.param.grad) is not None:
                norms.append(torch.linalg.vector_norm(gradient, dtype=torch.float32))
        return math.hypot(*map(float, norms))

    def has_open_step(self) -> bool:
        return bool(self.sums)

    def begin_update(self, params: list[BoundParam]) -> list[BoundParam]:
        self._stepped.stop_watching()
        self._has_stepped_in_backward = False
        return self._with_sums()

    def run_step(self, request: abi.StepOptions) -> None:
        """The engine drops its sums even if it refuses the request."""

        def end() -> None:
            for bound in self._made_by_backward:
                bound.param.grad = None
            self._made_by_backward.clear()
            self._sent_from_grad.clear()
            self._drop_placeholders()
            if not calls:
                calls.append(True)
                self.engine.call("step", request)
            elif self._engine_has_sums():  # an interrupt came just before that call
                self.engine.call("step", request)

        calls: list[bool] = []
        uninterrupted(end)

    def step_started(self, params: list[BoundParam]) -> None:
        """Each update began with its gradient. A second checksum would take in edits since."""

    def _engine_has_sums(self) -> bool:
        states = (self.engine.ask(abi.State, "get_state", x.index) for x in self._bound.values())
        return any(state.has_sum for state in states)

    def clear(self) -> None:
        self._stepped.clear()
        self._latest = None
        self._made_by_backward.clear()
        super().clear()
