"""Everything behind an optimizer that is not torch's: binding late, stepping and closing."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from offstep import _native
from offstep._binding import Binding, GradientTable
from offstep._hooks import GradientHooks, refuse_ddp, weakly
from offstep._mirrors import notice_edits
from offstep._offload import Offloader
from offstep._options import Options
from offstep._overlap import Overlap
from offstep._roster import Place, Roster
from offstep._slot import Slot
from offstep._state import Entries
from offstep._tensors import mark_written, require_real_device

_COUNTERS = ("bytes_to_host", "bytes_to_device", "copies", "skipped_steps")


@contextlib.contextmanager
def _outside_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class Runtime:
    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        self.options = options
        self.owner = id(optimizer)
        self._optimizer: Any = weakref.proxy(optimizer)
        reference = weakref.ref(optimizer)
        self._entries: Callable[[], Entries] = lambda: getattr(reference(), "state", {})
        self._roster = Roster()
        self._binding: Binding | None = None
        self._offloader: Offloader | None = None
        self._overlap: Overlap | None = None
        self._hooks = (
            GradientHooks(self._on_gradient, self._on_forward) if options.offloads else None
        )
        self._bound_for_backward = False  # since the last step
        self._looked_for_ddp = False
        self._autograd_turn = threading.Lock()  # autograd has a thread for each GPU
        self._looks_at_gpu_memory = not options.offloads
        self._next_limit: float | None = None  # from clip_grad_norm_
        self._earlier_counts: Counter[str] = Counter()  # of engines that were replaced
        self._step_seconds = 0.0
        self._closed = False

    def look_at_parameters(self) -> None:
        """Sets hooks on whatever is in param_groups now. Takes no memory."""
        if self._closed or not (self._hooks or self._looks_at_gpu_memory):
            return
        with torch._C.DisableTorchFunctionSubclass():  # no value is read, so nothing need wait
            self._roster.refresh(self._optimizer.param_groups)
            if self._hooks:
                self._hooks.watch(place.param for place in self._roster.places.values())
            elif self._roster.warn_if_gradients_cannot_fit():
                self._looks_at_gpu_memory = False

    def forget_limit(self) -> None:
        self._next_limit = None

    def _on_forward(self, *_: Any) -> None:
        assert self._hooks
        self._hooks.training_started()
        self.look_at_parameters()

    def _on_gradient(self, param: Tensor) -> None:
        with self._autograd_turn:
            self._offload(param)

    def _offload(self, param: Tensor) -> None:
        if not self._looked_for_ddp:
            refuse_ddp((place.param for place in self._roster.places.values()), self.options.mode)
            self._looked_for_ddp = True
        if not self._bound_for_backward or not self._is_current(param):
            self._bind_for_training()
            self._bound_for_backward = True
        assert self._offloader
        if slot := self._offloader.binding.slots.get(id(param)):
            self._offloader.take(slot)

    def _is_current(self, param: Tensor) -> bool:
        slot = self._binding.slots.get(id(param)) if self._binding else None
        return (
            slot is not None
            and slot.address == param.data_ptr()
            and slot.still_fits(self._roster.places.get(id(param)))
        )

    def _open(self) -> Binding:
        if self._closed:
            raise RuntimeError("offstep: this optimizer is closed")
        if self._binding is None:
            self._binding = Binding(self.options, self._entries)
            if self.options.offloads:
                self._offloader = Offloader(self._binding, weakly(self._guard_or_wait))
        return self._binding

    def _release_engine(self) -> None:
        """The state stays in optimizer.state, from where another engine can take it over."""
        if self._binding is None:
            return
        if self._offloader:
            self._offloader.drop_sums()
        self._binding.engine.close()
        self._binding = self._offloader = None

    def _replace_engine(self) -> Binding:
        offloader = self._offloader
        if offloader and any(map(offloader.holds, offloader.with_sums())):
            raise RuntimeError(
                f"offstep: a parameter's type, device, layout or group changed while "
                f"{self.options.mode}=True held gradients for it. Call zero_grad() first"
            )
        stats = self._open().engine.stats()
        self._earlier_counts.update({key: getattr(stats, key) for key in _COUNTERS})
        self._release_engine()
        for param, entry in self._entries().items():
            if id(param) not in self._roster.places:  # its views would keep all the old state alive
                entry.update({k: v.clone() for k, v in entry.items() if isinstance(v, Tensor)})
        return self._open()

    def _trains(self, place: Place) -> bool:
        param = place.param
        if param.requires_grad:
            require_real_device(param, place.name)
        return param.grad is not None or (self.options.offloads and param.requires_grad)

    def _bind_for_training(self) -> Binding:
        self._looks_at_gpu_memory = False
        if self._hooks:
            self._hooks.training_started()
            self.look_at_parameters()
        return self._bind(self._optimizer.param_groups, self._optimizer.state, self._trains)

    def load(self, groups: list[dict[str, Any]], entries: Entries) -> None:
        """Copies the entries in, and replaces their tensors with views of the engine's own."""
        offloader = self._offloader
        if offloader and offloader.sums and self.options.step_in_backward:
            # Going back to a checkpoint ends the step that a failed backward left open.
            offloader.drop_sums()
            self._run(offloader.binding, [], _native.StepOptions())
        self._bind(groups, entries, lambda _: False)

    def _bind(
        self, groups: list[dict[str, Any]], entries: Entries, trains: Callable[[Place], bool]
    ) -> Binding:
        """Brings the engine up to date with the parameters, their groups and their state."""
        self.wait()
        binding, roster = self._open(), self._roster
        with _outside_autograd():
            roster.refresh(groups)
            if not binding.fits(roster):
                binding = self._replace_engine()
            binding.engine.set_groups(groups)
            binding.follow_moves()
            new = [
                place
                for key, place in roster.places.items()
                if key not in binding.slots and (trains(place) or entries.get(place.param))
            ]
            if new:
                binding.add(new, roster.count)
                binding.engine.pass_on_warnings()
            binding.state.take_over(entries)
        return binding

    def _gradients(self, binding: Binding) -> tuple[list[Slot], GradientTable | None]:
        if self._offloader:
            return self._offloader.take_all(), None
        table = GradientTable(binding, self._roster.count)
        return table.slots, table

    def clip_next_step(self, limit: float) -> float:
        """Returns the norm."""
        if limit < math.inf:
            self.options.refuse_in_backward("clip_grad_norm_")
        binding = self._bind_for_training()
        with _outside_autograd():
            _, table = self._gradients(binding)
            norm = table.norm_on_device() if table else None
        if norm is None:
            binding.announce_streams()
            addresses = table.addresses if table else None
            norm = binding.engine.norm("gradient_norm", addresses, len(addresses or ()))
        self._next_limit = min(limit, self._next_limit or math.inf)
        return norm

    def step(self, gradient_scale: float, found_inf: bool) -> None:
        start = time.perf_counter()
        request = _native.StepOptions(
            gradient_scale=gradient_scale,
            max_grad_norm=min(self.options.norm_limit, self._next_limit or math.inf),
            measure_norm=self._next_limit is not None or self.options.max_grad_norm is not None,
            keep_gradients=True,  # as in torch, until zero_grad()
            overlap=self._overlap is not None,
        )
        if self.options.skip_nonfinite is not None:
            request.skip_nonfinite = self.options.skip_nonfinite
        if found_inf:
            request.skip_nonfinite, request.grad_norm = True, math.inf
        with _outside_autograd():
            if self.options.step_in_backward:
                self._complete_step(request)
            else:
                self._take_step(request)
        self._step_seconds = time.perf_counter() - start
        self._open().engine.pass_on_warnings()

    def _take_step(self, request: _native.StepOptions) -> None:
        binding = self._bind_for_training()
        slots, table = self._gradients(binding)
        if table:
            request.gradients, request.gradient_count = table.addresses, len(table.addresses)
            wanted = request.measure_norm or request.skip_nonfinite > 0
            if wanted and request.grad_norm < 0 and (norm := table.norm_on_device()) is not None:
                request.grad_norm = norm
        notice_edits(binding.engine, slots)
        binding.begin_update(slots)
        mark_written([slot.param for slot in slots])
        self._run(binding, slots, request)

    def _complete_step(self, request: _native.StepOptions) -> None:
        """Whatever backward has stepped stays stepped, so the step ends even on an error."""
        binding = self._open()
        places = self._roster.places
        unbound = any(
            k not in binding.slots and p.param.grad is not None for k, p in places.items()
        )
        if not self._bound_for_backward or unbound:
            binding = self._bind_for_training()
        offloader = self._offloader
        assert offloader
        binding.engine.set_groups(self._optimizer.param_groups)
        try:
            offloader.take_all()
        finally:
            slots = offloader.with_sums()
            offloader.drop_sums()
            self._run(binding, slots, request)

    def _run(self, binding: Binding, slots: list[Slot], request: _native.StepOptions) -> None:
        if binding.unguarded:  # backward raised, and its weights have been open to edits since
            self.wait()
        if self._overlap:
            self._overlap.send_in_order_of_use(binding)
        binding.announce_streams()
        try:
            binding.engine.call("step", request)
            self._guard_or_wait(slots)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self.wait()
            raise
        finally:
            self._next_limit = None
            self._bound_for_backward = False

    def _guard_or_wait(self, slots: list[Slot]) -> None:
        """Makes it safe to hand control back while these slots are being stepped."""
        if self._overlap:
            self._overlap.guard(self._open(), slots)
        else:
            self.wait()

    def overlap_forward(self, model: torch.nn.Module) -> None:
        self._open()
        self._overlap = self._overlap or Overlap()
        self._overlap.watch(model)

    def wait(self) -> None:
        if self._binding:
            self._binding.settle()
        if self._overlap:
            self._overlap.unguard_all()

    def make_state_readable(self) -> None:
        """Like wait(), but also after a device error, if that left the host's state whole."""
        if self._closed or self._binding:
            binding = self._open()
            with contextlib.suppress(RuntimeError):
                self.wait()
            binding.check_state()

    def stats(self) -> dict[str, Any]:
        native = self._open().engine.stats()
        stats = {name: getattr(native, name) for name, *_ in native._fields_[1:]}
        for key in _COUNTERS:
            stats[key] += self._earlier_counts[key]
        stats.update(
            backend=native.backend.decode(),
            simd_target=native.simd_target.decode(),
            last_step_skipped=bool(native.last_step_skipped),
            grad_norm=None if native.grad_norm < 0 else native.grad_norm,
            step_seconds=self._step_seconds,
            engine_seconds=native.step_seconds,
        )
        return stats

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._binding and not (self._binding.engine.inherited or sys.is_finalizing()):
                with contextlib.suppress(RuntimeError):  # a device error has been raised before
                    self._binding.settle()
        finally:
            for part in (self._overlap, self._hooks):
                if part:
                    part.close()
            self._release_engine()
            self._overlap = self._hooks = None
            self._roster = Roster()
