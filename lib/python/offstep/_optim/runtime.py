"""Clipping and stepping, in every gradient mode."""

from __future__ import annotations

import contextlib
import ctypes
import math
import time
import warnings
from typing import Any

import torch

from offstep._native import abi
from offstep._optim.binding import Binding, GradientTable
from offstep._optim.session import COUNTERS, Binder, outside_autograd
from offstep._params.bound import Slot
from offstep._params.checks import mark_written
from offstep._params.shards import is_dtensor
from offstep._state.adamw import Entries
from offstep._weights.edits import notice_edits
from offstep._weights.overlap import Overlap


class Runtime:
    def __init__(self, binder: Binder) -> None:
        self.binder = binder
        self.options = binder.options
        self.gathered: Entries | None = None  # every rank's state, until it next changes
        self._next_limit: float | None = None  # from clip_grad_norm_
        self._step_seconds = 0.0

    def forget_limit(self) -> None:
        self._next_limit = None

    def before_load(self) -> None:
        """Going back to a checkpoint ends the step that a failed backward left open."""
        self.binder.refuse_in_join("load")
        self.gathered = None
        offloader = self.binder.offloader
        if offloader and offloader.sums and self.options.step_in_backward:
            offloader.drop_sums()
            self._run(offloader.binding, [], abi.StepOptions())

    def _gradients(self, binding: Binding) -> tuple[list[Slot], GradientTable | None]:
        if self.binder.offloader:
            return self.binder.offloader.take_all(), None
        table = GradientTable(binding, self.binder.roster.count)
        return table.slots, table

    def clip_next_step(self, limit: float) -> float:
        """Returns the norm."""
        if limit < math.inf:
            self.options.refuse_in_backward("clip_grad_norm_")
        norm = self.norm()
        self._next_limit = min(limit, self._next_limit or math.inf)
        return norm

    def norm(self) -> float:
        binding = self.binder.bind_for_training()
        with outside_autograd():
            _, table = self._gradients(binding)
            norm = table.norm_on_device() if table else None
        if norm is not None:
            return norm
        binding.announce_streams()
        self.binder.before_collective()
        addresses = table.addresses if table else None
        return binding.engine.norm("gradient_norm", addresses, len(addresses or ()))

    def step(self, gradient_scale: float, found_inf: bool) -> None:
        start = time.perf_counter()
        self.gathered = None
        request = abi.StepOptions(
            gradient_scale=gradient_scale,
            max_grad_norm=min(self.options.norm_limit, self._next_limit or math.inf),
            measure_norm=self._next_limit is not None or self.options.max_grad_norm is not None,
            keep_gradients=True,  # as in torch, until zero_grad()
            overlap=self.binder.overlap is not None,
        )
        if self.options.skip_nonfinite is not None:
            request.skip_nonfinite = self.options.skip_nonfinite
        if found_inf:
            request.skip_nonfinite, request.grad_norm = True, math.inf
        with outside_autograd():
            if self.options.step_in_backward:
                self._complete_step(request)
            else:
                self._take_step(request)
        self._step_seconds = time.perf_counter() - start
        self.binder.open().engine.pass_on_warnings()

    def make_entries(self) -> None:
        """Fills optimizer.state, and leaves the run as it is."""
        binding = self.binder.bind_for_training()
        slots = [slot for slot in binding.slots.values() if slot.param.requires_grad]
        with outside_autograd():
            binding.state.show_fresh(slots, self.binder.optimizer.state)

    def _take_step(self, request: abi.StepOptions) -> None:
        binding = self.binder.bind_for_training()
        slots, table = self._gradients(binding)
        if table:
            request.gradients, request.gradient_count = table.addresses, len(table.addresses)
            wanted = request.measure_norm or request.skip_nonfinite > 0
            if wanted and request.grad_norm < 0 and (norm := table.norm_on_device()) is not None:
                request.grad_norm = norm
        if not slots and not self.binder.optimizer.state:
            warnings.warn(
                "offstep: none of the optimizer's parameters has a gradient. If the model's have "
                "been replaced, as fully_shard does, make the optimizer after that",
                RuntimeWarning,
                stacklevel=2,
            )
        if not self.binder.on_collective:
            self.binder.replicas.before_step(binding)
        if binding.slices:  # another rank may have a gradient where this one has none
            slots = list(binding.slots.values())
        self.binder.before_collective()
        self._ready_weights(binding, slots)
        self._run(binding, slots, request)

    @staticmethod
    def _ready_weights(binding: Binding, slots: list[Slot]) -> None:
        notice_edits(binding.engine, slots)
        binding.begin_update(slots)
        mark_written([slot.param for slot in slots])

    def _complete_step(self, request: abi.StepOptions) -> None:
        """Whatever backward has stepped stays stepped, so the step ends even on an error."""
        binder = self.binder
        binding, places = binder.open(), binder.roster.places
        unbound = any(
            k not in binding.slots and p.param.grad is not None for k, p in places.items()
        )
        if not binder.bound_for_backward or unbound:
            binding = binder.bind_for_training()
        offloader = binder.offloader
        assert offloader
        binding.engine.set_groups(binder.optimizer.param_groups)
        try:
            offloader.take_all()
        finally:
            slots = offloader.with_sums()
            offloader.drop_sums()
            self._run(binding, slots, request)

    def _run(self, binding: Binding, slots: list[Slot], request: abi.StepOptions) -> None:
        binder = self.binder
        if binding.unguarded:  # backward raised, and its weights have been open to edits since
            binder.wait()
        if binder.overlap:
            binder.overlap.send_in_order_of_use(binding)
        binding.announce_streams()
        try:
            binding.engine.call("step", request)
            binder.guard_or_wait(slots)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                binder.wait()
            raise
        finally:
            self._next_limit = None
            binder.bound_for_backward = False

    def follow(self, divide_by_active_ranks: bool) -> int:
        """Takes part in the other ranks' next call, and returns which that was."""
        self.gathered = self._next_limit = None
        binding, followed = self.binder.bind_for_training(), ctypes.c_int32()
        with outside_autograd():
            self._ready_weights(binding, list(binding.slots.values()))
            binding.announce_streams()
            binding.engine.call("join", divide_by_active_ranks, followed)
            self.binder.wait()
        binding.engine.pass_on_warnings()
        return followed.value

    def gathers_weights(self) -> bool:
        groups = self.binder.optimizer.param_groups
        return self.binder.process_group is not None and any(
            param.requires_grad and not is_dtensor(param) for g in groups for param in g["params"]
        )

    def overlap_forward(self, model: torch.nn.Module) -> None:
        if self.gathers_weights():
            raise ValueError(
                "offstep: with a process_group the step ends by gathering the weights, which "
                "forward cannot do, since one rank may run it alone. To overlap, shard the model "
                "with FSDP2, and leave process_group as None"
            )
        self.binder.open()
        self.binder.overlap = self.binder.overlap or Overlap()
        self.binder.overlap.watch(model)

    def make_state_readable(self) -> None:
        """Waits for the step. Works after a device error too, if that left the state whole."""
        if self.binder.closed or self.binder.binding:
            binding = self.binder.open()
            with contextlib.suppress(RuntimeError):
                self.binder.wait()
            binding.check_state()
            self.binder.int8_copies.write_back()

    def stats(self) -> dict[str, Any]:
        native = self.binder.open().engine.stats()
        stats = {name: getattr(native, name) for name, *_ in native._fields_[1:]}
        for key in COUNTERS:
            stats[key] += self.binder.earlier_counts[key]
        stats.update(
            backend=native.backend.decode(),
            simd_target=native.simd_target.decode(),
            last_step_skipped=bool(native.last_step_skipped),
            grad_norm=None if native.grad_norm < 0 else native.grad_norm,
            step_seconds=self._step_seconds,
            engine_seconds=native.step_seconds,
        )
        return stats
