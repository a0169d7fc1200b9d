"""offload_gradients: each gradient goes to the host as backward makes it, and is summed there."""

import contextlib
import functools
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from offstep._dist.groups import find_ddp
from offstep._gradients.budget import Budget
from offstep._gradients.device_sum import DeviceSum
from offstep._gradients.footprint import CompileWatch
from offstep._gradients.hooks import GradientHooks
from offstep._gradients.host_sum import HostSum
from offstep._gradients.mode import GradientMode
from offstep._gradients.placeholder import OffloadedGradient
from offstep._gradients.sharing import is_shared, is_unseen, parts_of_one_gradient
from offstep._native import abi
from offstep._paging.tensor import paged_weight_of
from offstep._params.bound import BoundParam
from offstep._params.checks import address_of_gradient
from offstep._torch import cuda
from offstep._torch.autograd import at_end_of_backward, backward_id, next_node_of_outer_backward
from offstep._torch.dtensor import local_of, sharded_like
from offstep._torch.holders import are_referenced_elsewhere
from offstep._torch.tensors import without_subclass_hooks


def _stream(bound: BoundParam) -> int | None:
    return cuda.current_stream(bound.device)


class Offloaded(GradientMode):
    """Sends each gradient from its hook, and leaves a placeholder for the host's sum in `.grad`.

    From _send() until _release(), the engine may be reading a gradient, so nobody may write it.
    A gradient that other code holds stays in `.grad`, and is sent whenever it is needed.
    """

    name = "offload_gradients"
    offloads = True

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.sums: dict[BoundParam, HostSum] = {}
        # Without this, the caching allocator would reuse a gradient's memory under its copy.
        self._held: deque[tuple[BoundParam, Tensor]] = deque()
        self._held_bytes = 0
        self._known_budget: Budget | None = None
        # Of the last step's sums on the device. The next are sent when they have as many.
        self._usual_micro_batches: dict[BoundParam, int] = {}
        # Gradients that their hooks have left in .grad, with the streams that made them.
        self._postponed: dict[BoundParam, int | None] = {}
        self._backward = -1
        # The callbacks that will tell of the end of a backward. Autograd drops them if it raises.
        # A WeakSet would run Python as each one goes, and could swallow a Ctrl-C.
        self._endings: list[weakref.ref[Any]] = []
        self._turn = self._updates.turn  # autograd has a thread for each GPU
        self._hooks = GradientHooks(self._on_gradient, self._on_first_forward)
        self._compile_watch = CompileWatch(self.name)
        self._has_looked_for_ddp = False

    def _on_gradient(self, param: Tensor) -> None:
        if self.engine.is_inherited:  # a forked worker may differentiate, but cannot train
            return
        if param.is_cuda and cuda.is_capturing():
            if not isinstance(local_of(param.grad), OffloadedGradient):
                param.grad = None  # its kernels were recorded, and never ran
            cuda.refuse_capture(f"a backward with {self.name}=True", [param])
        with self._turn:
            self._refuse_ddp()
            self._session.bind_for_gradient(param)
            if bound := self._bound.get(id(param)):
                self._arrived(bound)
            self._compile_watch.look(backward_id(), self._index)

    def _arrived(self, bound: BoundParam) -> None:
        if bound in self.sums and self._is_in_grad(bound):
            return
        if self._postponed:  # autograd's own references to the last gradient are gone by now
            last = next(reversed(self._postponed))
            if last is not bound and self._postponed[last] == _stream(last):
                self._take_if_ours(last)
        if self._must_postpone(bound):
            self._postponed[bound] = _stream(bound)
            self._release(self._room_for_held())
            self._watch_for_end_of_backward()
        else:
            self._take(bound, is_ours=True)

    def _take_if_ours(self, bound: BoundParam) -> None:
        if not self._must_postpone(bound):
            self._take(bound, is_ours=True)
        elif not torch.is_grad_enabled():
            for part in parts_of_one_gradient(bound, self._postponed):
                self._take(part, is_ours=True)

    def _must_postpone(self, bound: BoundParam) -> bool:
        if bound.shard or backward_id() < 0 or bound.param.grad is None:
            return False
        # With create_graph=True, a later backward needs the gradient and the old weights.
        return torch.is_grad_enabled() or (not is_unseen(bound) and is_shared(bound))

    def _take(self, bound: BoundParam, is_ours: bool = False) -> None:
        """Makes the host's sum equal to whatever `.grad` now is."""
        if bound in self.sums and self._is_in_grad(bound):
            return self.bring_to_host(bound)
        self._postponed.pop(bound, None)
        if bound.param.grad is None:
            self.forget(bound)
        elif not is_ours and is_shared(bound):
            self._take_shared(bound)
        else:
            self._offload(bound)

    def _take_shared(self, bound: BoundParam) -> None:
        if backward_id() < 0:
            self._offload(bound, keeps_grad=True)

    def _offload(self, bound: BoundParam, keeps_grad: bool = False) -> None:
        gradient = bound.readable_grad(of_any_proxy=True)
        assert gradient is not None
        self.forget(bound)
        # Noted first, so that an interrupt cannot leave the host a sum that nothing knows of.
        self.sums[bound] = HostSum(self, bound)
        if not keeps_grad and backward_id() >= 0 and self._may_stay(bound):
            self.sums[bound].on_device = DeviceSum(gradient)
            self._summed_on_device(bound)
        else:
            self._send_first(bound, gradient)
        if not keeps_grad:
            bound.param.grad = self._placeholder(bound)

    def _may_stay(self, bound: BoundParam) -> bool:
        return bound in self._budget.sums_that_stay

    def _send_first(self, bound: BoundParam, gradient: Tensor) -> None:
        self._send(bound, gradient)

    def _summed_on_device(self, bound: BoundParam) -> None:
        """A sum that is probably whole is sent now, so that its copy hides behind backward."""
        on_device = self.sums[bound].on_device
        if on_device and on_device.micro_batches == self._usual_micro_batches.get(bound):
            self.bring_to_host(bound)

    def bring_to_host(self, bound: BoundParam) -> None:
        """Makes the host's sum hold all that has been added to the gradient."""
        if (on_device := self.sums[bound].on_device) and not on_device.is_on_host:
            with self._turn:
                for term in self._terms_in_place_of_copy(bound, on_device):
                    self._send(bound, term)
                on_device.is_on_host = True

    def _terms_in_place_of_copy(self, bound: BoundParam, on_device: DeviceSum) -> list[Tensor]:
        self.engine.call("reset_sum", bound.index, False)
        return on_device.terms(is_precise=self._options.master_weights)

    def require_readable(self, bound: BoundParam) -> None:
        pass

    def read(self, bound: BoundParam, values: Tensor) -> None:
        self.engine.call("read_sum", bound.index, values.data_ptr())

    def overwrite(self, bound: BoundParam, gradient: Tensor) -> None:
        self.engine.call("reset_sum", bound.index, True)
        self._send(bound, gradient)

    def add(self, bound: BoundParam, gradient: Tensor) -> None:
        """Adds a later gradient, which comes through the placeholder and not through the hook."""
        if on_device := self.sums[bound].on_device:
            on_device.add(gradient)
            return self._summed_on_device(bound)
        self._send(bound, self._safe_from_edits(gradient))

    def _safe_from_edits(self, gradient: Tensor) -> Tensor:
        """Another branch of the graph may share this tensor, and overwrite it next. Outside
        backward it may be any tensor, even the weight, as in p.grad.add_(p)."""
        if backward_id() >= 0 and gradient.nbytes > self._most_held_bytes:
            return gradient  # which _send() will not return before it has been read
        with self._turn:
            self._release(self._budget.passing_bytes - 2 * gradient.nbytes)
        return gradient.detach().clone()

    def _send(self, bound: BoundParam, gradient: Tensor) -> None:
        self._hold_while_read(bound, gradient, "gradient_ready")

    def _hold_while_read(self, bound: BoundParam, gradient: Tensor, call: str, *more: int) -> None:
        with self._turn:
            self._updates.device_steps.wait_for(bound)  # the last step may be reading the sum
            self._held.append((bound, gradient))
            self._held_bytes += gradient.nbytes
            # The copy starts only after the work on this stream, which computes the gradient.
            address, stream = address_of_gradient(gradient), _stream(bound)
            try:
                self.engine.call(call, bound.index, address, *more, stream)
            except ValueError:  # it may have been given the memory that a weight has moved from
                self._session.follow_moves()
                self.engine.call(call, bound.index, address, *more, stream)
            if in_backward := backward_id() >= 0:
                self._watch_for_end_of_backward()
            # Outside backward the tensor is the caller's, who may change it next.
            self._release(self._room_for_held() if in_backward else -1)

    def _room_for_held(self) -> int:
        return max(0, self._most_held_bytes - sum(x.local.nbytes for x in self._postponed))

    def _release(self, kept_bytes: int) -> None:
        """Lets go of the oldest gradients, each only once its copy has read it."""
        while self._held and self._held_bytes > kept_bytes:
            self.engine.call("before_gradient_write", self._held[0][0].index)
            self._held_bytes -= self._held.popleft()[1].nbytes

    def _watch_for_end_of_backward(self) -> None:
        if backward_id() != self._backward:
            self._backward = backward_id()
            callback = functools.partial(self._after_backward)
            self._expect(callback)
            at_end_of_backward(callback)

    def _expect(self, ending: Any) -> None:
        self._endings = [*(x for x in self._endings if x()), weakref.ref(ending)]

    def _is_backward_running(self) -> bool:
        return any(ending() for ending in self._endings)

    def _after_backward(self) -> None:
        if (node := next_node_of_outer_backward()) is None:
            with self._turn:
                for bound in list(self._postponed):
                    parts = parts_of_one_gradient(bound, self._postponed)
                    for part in parts or [bound]:
                        self._take(part, is_ours=bool(parts))
                return self._end_backward()

        # Only a reentrant checkpoint's backward has ended. Meet the outer one at its next node.
        def resume(*_: Any) -> None:
            handle.remove()
            self._watch_for_end_of_backward()

        self._expect(resume)
        handle = node.register_prehook(resume)

    def _end_backward(self) -> None:
        self._release(-1)  # the user may still hold a gradient, and write to it now

    def collect(self, request: abi.StepOptions) -> list[BoundParam]:
        self._take_all()
        return self._with_sums()

    def _take_all(self) -> None:
        for bound in self._bound.values():
            self._take(bound)

    @property
    def _budget(self) -> Budget:
        if self._known_budget is None or self._known_budget.param_count != len(self._bound):
            self._known_budget = Budget(
                self._bound.values(),
                self._updates.detectors,
                self._options.gpu_gradient_bytes,
                self.engine.stats()["bucket_bytes"],
            )
        return self._known_budget

    @property
    def _most_held_bytes(self) -> int:
        return self._budget.held_bytes

    def _placeholder(self, bound: BoundParam) -> Tensor:
        with without_subclass_hooks():
            placeholder = OffloadedGradient(self.sums[bound], bound.local, bound.form.device)
        return sharded_like(bound.param, placeholder)

    def _is_in_grad(self, bound: BoundParam) -> bool:
        """Whether `.grad` is the placeholder of this parameter's present sum."""
        gradient = local_of(bound.param.grad)
        is_ours = isinstance(gradient, OffloadedGradient) and gradient.backing is self.sums.get(
            bound
        )
        return is_ours and gradient.is_whole  # type: ignore[attr-defined]

    def _with_sums(self) -> list[BoundParam]:
        return [bound for bound in self._bound.values() if bound in self.sums]

    def with_visible_sums(self) -> list[BoundParam]:
        return list(filter(self._is_in_grad, self.sums))

    def notice_dropped(self) -> None:
        for bound in self._with_sums():
            if not self._is_in_grad(bound):
                self.forget(bound)

    def free_dropped(self) -> None:
        for bound in [x for x, host_sum in self.sums.items() if host_sum.on_device]:
            if not self._is_in_grad(bound):
                self.forget(bound)

    def bring_all_to_host(self) -> None:
        for bound in self.sums:
            self.bring_to_host(bound)

    def forget(self, bound: BoundParam) -> None:
        if bound in self.sums:
            self._copy_if_held(bound)
            self.engine.call("reset_sum", bound.index, False)
            self.sums.pop(bound).on_device = None

    def _copy_if_held(self, bound: BoundParam) -> None:
        if self.engine.is_running and are_referenced_elsewhere(map(self.sums.get, [bound])):
            with contextlib.suppress(RuntimeError):  # its holder is then told that it is gone
                self.sums[bound].outlive_the_sum()

    def _drop_placeholders(self) -> None:
        for bound in self.sums:
            if self._is_in_grad(bound):
                bound.param.grad = None
            self._copy_if_held(bound)
            self.sums[bound].on_device = None
        self.sums.clear()

    def clear(self) -> None:
        self._drop_placeholders()
        self._postponed.clear()
        self._held.clear()
        self._usual_micro_batches.clear()
        self._known_budget = None
        self._held_bytes = 0

    def _refuse_ddp(self) -> None:
        if not self._has_looked_for_ddp and find_ddp(self._index.params()) is not None:
            if any(map(paged_weight_of, self._index.params())):
                raise RuntimeError(
                    "offstep: paged weights can be trained in one process only, but this model is "
                    "under DistributedDataParallel. Start one process, as trainers do if "
                    "CUDA_VISIBLE_DEVICES names one GPU; or train only adapters; or do not page"
                )
            raise RuntimeError(
                f"offstep: {self.name}=True would take gradients before DistributedDataParallel "
                f"has averaged them. Use {self.name}=False, or leave out DDP and pass a "
                "process_group (with offstep.attach, shard=True does both, as does --shard)"
            )
        self._has_looked_for_ddp = True

    def watch_parameters(self) -> None:
        self._hooks.watch(self._index.params())

    def _on_first_forward(self, *_: Any) -> None:
        self.training_started()
        self._session.look_at_parameters()

    def training_started(self) -> None:
        self._hooks.training_started()

    def step_ended(self) -> None:
        for bound, host_sum in self.sums.items():
            if host_sum.on_device and host_sum.on_device.is_on_host:
                self._usual_micro_batches[bound] = host_sum.on_device.micro_batches
                host_sum.on_device = None
        self.running.step_ended()
        self._hooks.step_ended()

    def close(self) -> None:
        self._hooks.close()
