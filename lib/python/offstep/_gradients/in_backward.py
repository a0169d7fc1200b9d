"""step_in_backward: each tensor is stepped as soon as its gradient reaches the host."""

import contextlib
import math
from collections.abc import Iterator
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
from offstep._torch import cuda
from offstep._torch.autograd import backward_id, mark_written
from offstep._torch.holders import is_view
from offstep._torch.tensors import without_subclass_hooks

_SMALL_ELEMENTS = 1 << 14  # the engine keeps smaller gradients, and measures them at once


def _is_like_a_bias(bound: BoundParam) -> bool:
    shape = bound.form.shape
    return max(shape, default=1) == shape.numel() < _SMALL_ELEMENTS


class InBackward(Offloaded):
    """Sending a tensor's last gradient also starts its update, so step() has only to end the step.

    Until then it may have a sum, as with offload_gradients.
    """

    name = "step_in_backward"
    packs_weights = False

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._weights = SteppedWeights(self._updates)
        self._stepped: dict[BoundParam, Tensor | None] = {}  # with the norm that the engine reads
        self._accumulating_depth = 0
        # Last gradients that have been added to placeholders, and wait for their hooks.
        self._addends: dict[BoundParam, Tensor] = {}
        self._stepped_at_end: dict[BoundParam, None] = {}  # sums whose weights backward may read
        self._params_with_host_sums = 0
        self._wants_norms = self.running.is_on
        # step() sets these gradients to None, even if they have stayed in .grad.
        self._made_by_backward: set[BoundParam] = set()
        self._sent_from_grad: set[BoundParam] = set()
        self._latest: BoundParam | None = None
        self._has_stepped_in_backward = False

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        depth = self._accumulating_depth
        try:
            self._accumulating_depth = depth + 1
            yield
        finally:
            self._accumulating_depth = depth
            if not self._stepped:
                self._postponed.clear()  # by a backward that raised; they stay in .grad
                self._session.bind_again()  # the hyperparameters may change before the step

    def _arrived(self, bound: BoundParam) -> None:
        self._latest = bound
        is_sum = bound in self.sums and bound not in self._stepped and self._is_in_grad(bound)
        if not is_sum or self._accumulating_depth:
            super()._arrived(bound)
        elif bound.shard or not (_is_like_a_bias(bound) or bound.is_viewed_elsewhere()):
            self._step_sum(bound)
        else:  # for the reasons in _must_postpone()
            if not _is_like_a_bias(bound):
                self._send_addend(bound)
            self._stepped_at_end[bound] = None
            self._watch_for_end_of_backward()

    def _must_postpone(self, bound: BoundParam) -> bool:
        if bound.shard or bound.param.grad is None:
            return False
        if self._is_made_by_backward(bound.param):
            self._made_by_backward.add(bound)
        if self._accumulating_depth:
            return super()._must_postpone(bound)
        # Adding a bias saves nothing, so its gradient can come before its checkpoint is recomputed.
        if bound is self._latest and backward_id() >= 0 and _is_like_a_bias(bound):
            return True
        # Backward may have saved a view of the weight, such as .data, to read later. But the view
        # may as well be a state dict's, so only a few gradients wait for that.
        return super()._must_postpone(bound) or (
            bound.is_viewed_elsewhere()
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
        if not (bound in self._sent_from_grad and bound in self._stepped):
            super()._take_shared(bound)

    def _offload(self, bound: BoundParam, keeps_grad: bool = False) -> None:
        was_sent, has_old_sum = bound in self._stepped, True
        try:
            self.forget(bound)
            has_old_sum = False
            if keeps_grad and not was_sent:
                self._sent_from_grad.add(bound)
            super()._offload(bound, keeps_grad)
        except BaseException:
            if not was_sent:
                uninterrupted(lambda: self._find_out_if_sent(bound, keeps_grad, has_old_sum))
            raise

    def _find_out_if_sent(self, bound: BoundParam, keeps_grad: bool, has_old_sum: bool) -> None:
        """A gradient that has been stepped must not stay in `.grad`, to be stepped again."""
        if not keeps_grad:  # the traceback may hold it, but it is not the user's
            self._made_by_backward.add(bound)
        if has_old_sum or bound not in self.sums or self._is_in_grad(bound):
            return
        if not self.engine.ask(abi.State, "get_state", bound.index).has_sum:
            del self.sums[bound]
            self._stepped.pop(bound, None)
        elif not keeps_grad:
            bound.param.grad = self._placeholder(bound)

    def _may_stay(self, bound: BoundParam) -> bool:
        return self._accumulating_depth > 0 and super()._may_stay(bound)

    def add(self, bound: BoundParam, gradient: Tensor) -> None:
        is_last = backward_id() >= 0 and not self._accumulating_depth
        if not is_last or bound in self._stepped or self.sums[bound].on_device:
            self._send_addend(bound)
            return super().add(bound, gradient)
        with self._turn:
            self._send_addend(bound)
            may_wait = _is_like_a_bias(bound)  # for the end of backward, whatever the budget
            self._addends[bound] = gradient.clone() if may_wait else self._safe_from_edits(gradient)
            self._watch_for_end_of_backward()

    def _send_addend(self, bound: BoundParam) -> None:
        if bound in self._addends:
            self._send(bound, self._addends.pop(bound))

    def bring_to_host(self, bound: BoundParam) -> None:
        self._send_addend(bound)
        super().bring_to_host(bound)

    def _send(self, bound: BoundParam, gradient: Tensor) -> None:
        """Only adds to the host's sum."""
        with self._turn:
            if self._params_with_host_sums != len(self._bound):  # the engine takes memory for them
                cuda.before_pinning(x.device for x in self._bound.values())
                self._params_with_host_sums = len(self._bound)
            self.engine.call("set_accumulating", True)
            try:
                super()._send(bound, gradient)
            finally:
                uninterrupted(lambda: self.engine.call("set_accumulating", False))

    def _send_first(self, bound: BoundParam, gradient: Tensor) -> None:
        (self._send if self._accumulating_depth else self._send_last)(bound, gradient)

    def _step_sum(self, bound: BoundParam) -> None:
        host_sum = self.sums[bound]
        if host_sum.on_device:
            *first, last = self._terms_in_place_of_copy(bound, host_sum.on_device)
            host_sum.on_device = None
            for term in first:
                self._send(bound, term)
        elif bound in self._addends:
            last = self._addends.pop(bound)
        else:  # something has had it sent already, by using .grad
            last = torch.empty_strided(
                *bound.form[2:], dtype=bound.form.dtype, device=bound.form.device
            ).zero_()
        self._send_last(bound, last)

    def _send_last(self, bound: BoundParam, gradient: Tensor) -> None:
        device_steps = self._updates.device_steps
        device_steps.prepare(list(self._bound.values()) if not self._stepped else [bound])
        self._before_update(bound)
        spares_a_wait = self._wants_norms and gradient.numel() >= _SMALL_ELEMENTS
        if gradient.is_cuda and (spares_a_wait or bound.is_external):  # which then stays there
            norm = torch.linalg.vector_norm(gradient.detach(), dtype=torch.float32)
            self._stepped[bound] = norm
            self._hold_while_read(bound, gradient, "gradient_ready_with_norm", norm.data_ptr())
        else:
            self._stepped[bound] = None
            self._hold_while_read(bound, gradient, "gradient_ready")
        if bound.is_external:  # a larger gradient is not safe from edits once this has returned
            may_wait = backward_id() >= 0 and gradient.nbytes <= self._most_held_bytes
            device_steps.arrived(bound, gradient, may_wait)

    def _before_update(self, bound: BoundParam) -> None:
        updates, in_backward = self._updates, backward_id() >= 0
        # Comparing checksums waits for the GPU, so a backward compares them all at its start.
        if not (in_backward and updates.in_backward):
            waiting = [x for x in self._bound.values() if x not in self._stepped]
            updates.notice_edits(waiting if in_backward else [bound])
        updates.begin([bound])
        if not in_backward:
            return mark_written([bound.param])
        if not updates.in_backward:
            updates.in_backward = self._has_stepped_in_backward = True
            self._weights.guard([*self._stepped])  # whatever waited for them has lifted theirs
        self._weights.guard([bound])

    def _end_backward(self) -> None:
        waiting, self._stepped_at_end = self._stepped_at_end, {}
        for bound in waiting:
            is_sum = bound in self.sums and bound not in self._stepped and self._is_in_grad(bound)
            if is_sum and not self._accumulating_depth:
                self._step_sum(bound)
        super()._end_backward()
        if self._has_stepped_in_backward:
            self._updates.in_backward = self._has_stepped_in_backward = False
            stepped = [bound for bound in self._bound.values() if bound in self._stepped]
            self._updates.device_steps.flush()
            self._weights.backward_ended(stepped)
            self._session.hand_over_weights(stepped)

    def forget(self, bound: BoundParam) -> None:
        if bound in self._stepped:
            raise RuntimeError(
                f"offstep: with step_in_backward=True, backward has stepped {bound.name} already, "
                "so its gradient cannot be discarded or replaced. The update stays. step() ends "
                "that step, even if it raises this. Use offload_gradients=True or, to train with "
                "another optimizer, close() this one"
            )
        super().forget(bound)
        self._addends.pop(bound, None)

    def forget_unstepped(self) -> None:
        for bound in [x for x in self.sums if x not in self._stepped]:
            if self._is_in_grad(bound):
                bound.param.grad = None
            self.forget(bound)

    def read(self, bound: BoundParam, values: Tensor) -> None:
        if not self.engine.attempt("read_sum", bound.index, values.data_ptr()):
            raise RuntimeError(
                f"offstep: with step_in_backward=True, {bound.name} has been stepped, and only "
                "the norm of its gradient is kept. Read it in param.register_hook, or use "
                "offload_gradients=True"
            )

    def overwrite(self, bound: BoundParam, gradient: Tensor) -> None:
        if bound not in self._stepped:
            return super().overwrite(bound, gradient)
        raise RuntimeError(
            f"offstep: with step_in_backward=True, {bound.name} has been stepped already, so its "
            "gradient cannot be edited. Edit it in param.register_hook, or use "
            "offload_gradients=True"
        )

    def collect(self, request: abi.StepOptions) -> list[BoundParam]:
        edited = self._weights.stop_watching()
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
        norms, self._wants_norms = [], True  # which spares later ones the wait for the workers
        for bound in self._bound.values():
            if not (bound.shard or bound in self._stepped or self._is_in_grad(bound)):
                self.forget(bound)  # a sum that has been replaced
            if bound.shard or bound in self.sums:
                self._take(bound)
            elif (gradient := bound.param.grad) is not None:
                norms.append(torch.linalg.vector_norm(gradient, dtype=torch.float32))
        return math.hypot(*map(float, norms))

    def has_open_step(self) -> bool:
        return bool(self._stepped)

    def begin_update(self, params: list[BoundParam]) -> list[BoundParam]:
        self._weights.stop_watching()
        self._has_stepped_in_backward = False
        params, begun = self._with_sums(), self._stepped if self.is_stepping() else {}
        if waiting := [bound for bound in params if bound not in begun]:
            super().begin_update(waiting)
        return params

    def run_step(self, request: abi.StepOptions) -> None:
        """The engine drops its sums even if it refuses the request."""

        def end() -> None:
            for bound in self._made_by_backward:
                bound.param.grad = None
            self._made_by_backward.clear()
            self._sent_from_grad.clear()
            self._stepped_at_end.clear()
            self._drop_placeholders()
            if not calls:
                calls.append(True)
                self.engine.call("step", request)
            elif self._engine_has_sums():  # an interrupt came just before that call
                self.engine.call("step", request)

        calls: list[bool] = []
        try:
            uninterrupted(end)
        finally:
            self._stepped.clear()  # the engine has read their norms

    def step_started(self, params: list[BoundParam]) -> None:
        """Each update began with its gradient. A second checksum would take in edits since."""

    def _engine_has_sums(self) -> bool:
        states = (self.engine.ask(abi.State, "get_state", x.index) for x in self._bound.values())
        return any(state.has_sum for state in states)

    def clear(self) -> None:
        self._weights.clear()
        self._latest, self._params_with_host_sums = None, 0
        for part in (self._stepped, self._addends, self._stepped_at_end):
            part.clear()
        self._made_by_backward.clear()
        super().clear()
