"""Binds late: keeps an engine in step with whatever is in param_groups when training needs one."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor

from offstep._dist.collectives import Collectives
from offstep._dist.groups import collectives_for
from offstep._dist.replicas import Replicas
from offstep._gradients.footprint import CompileWatch, warn_if_gradients_cannot_fit
from offstep._gradients.hooks import GradientHooks, refuse_ddp, weakly
from offstep._gradients.offloaded import Offloader, backward_id
from offstep._gradients.placeholder import OffloadedGradient
from offstep._gradients.reduced import ReducingOffloader
from offstep._optim.binding import Binding
from offstep._options import Options
from offstep._params.bound import Slot
from offstep._params.checks import memory_order, realign, require_real_device
from offstep._params.index import Place, Roster
from offstep._params.shards import is_dtensor, local_of
from offstep._state.adamw import Entries
from offstep._state.int8 import Copies
from offstep._torch import cuda
from offstep._weights.overlap import Overlap

COUNTERS = ("bytes_to_host", "bytes_to_device", "copies", "collectives", "skipped_steps")


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class Binder:
    def __init__(self, optimizer: torch.optim.Optimizer, options: Options, group: Any) -> None:
        self.options, self.process_group = options, group
        self.optimizer: Any = weakref.proxy(optimizer)
        reference = weakref.ref(optimizer)
        self._entries: Callable[[], Entries] = lambda: getattr(reference(), "state", {})
        self.roster = Roster()
        self.replicas = Replicas()
        self.int8_copies = Copies()
        self.binding: Binding | None = None
        self.offloader: Offloader | None = None
        self.overlap: Overlap | None = None
        self.on_collective: Callable[[], None] | None = None  # set inside a Join
        self.bound_for_backward = False  # since the last step
        self.earlier_counts: Counter[str] = Counter()  # of engines that were replaced
        self.closed = False
        self._hooks = (
            GradientHooks(self._on_gradient, self._on_forward) if options.offloads else None
        )
        self._looked_for_ddp = False
        self._autograd_turn = threading.Lock()  # autograd has a thread for each GPU
        self._looks_at_gpu_memory = True
        self._compile_watch = CompileWatch(options.mode)

    def look_at_parameters(self) -> None:
        """Sets hooks on whatever is in param_groups now. Takes no memory."""
        if self.closed or not (self._hooks or self._looks_at_gpu_memory):
            return
        with torch._C.DisableTorchFunctionSubclass():  # no value is read, so nothing need wait
            self.roster.refresh(self.optimizer.param_groups)
            if self._hooks:
                self._hooks.watch(self.roster.params())
            if self._looks_at_gpu_memory and warn_if_gradients_cannot_fit(
                self.roster.params(), self.options.offloads
            ):
                self._looks_at_gpu_memory = False

    def refuse_capture(self, action: str) -> None:
        groups = self.optimizer.param_groups
        cuda.refuse_capture(action, (param for group in groups for param in group["params"]))

    def _on_forward(self, *_: Any) -> None:
        assert self._hooks
        self._hooks.training_started()
        self.look_at_parameters()

    def _on_gradient(self, param: Tensor) -> None:
        try:
            self.refuse_capture(f"a backward with {self.options.mode}=True")
        except RuntimeError:
            if not isinstance(local_of(param.grad), OffloadedGradient):
                param.grad = None  # its kernels were recorded, and never ran
            raise
        with self._autograd_turn:
            self._offload(param)
            self._compile_watch.look(backward_id(), self.roster.params())

    def _offload(self, param: Tensor) -> None:
        if not self._looked_for_ddp:
            refuse_ddp(self.roster.params(), self.options.mode)
            self._looked_for_ddp = True
        if not self.bound_for_backward or not self._is_current(param):
            self.bind_for_training()
            self.bound_for_backward = True
        assert self.offloader
        if slot := self.offloader.binding.slots.get(id(param)):
            self.offloader.take(slot)

    def _is_current(self, param: Tensor) -> bool:
        slot = self.binding.slots.get(id(param)) if self.binding else None
        return (
            slot is not None
            and slot.address == slot.local.data_ptr()
            and slot.still_fits(self.roster.places.get(id(param)))
        )

    def before_collective(self) -> None:
        if self.on_collective:
            self.on_collective()

    def refuse_in_join(self, call: str) -> None:
        if self.on_collective:
            raise RuntimeError(
                f"offstep: {call}() needs every rank, but inside a Join some may have left the "
                "loop. Call it after the Join"
            )

    def open(self, collectives: Collectives | None = None) -> Binding:
        """Until it has tensors an engine has no ranks, so that this is never collective."""
        if self.closed:
            raise RuntimeError("offstep: this optimizer is closed")
        if self.binding is None:
            slices = self.process_group is not None
            self.binding = binding = Binding(self.options, self._entries, collectives, slices)
            on_stepped = weakly(self.guard_or_wait)
            if self.options.offloads and binding.slices:
                self.offloader = ReducingOffloader(
                    binding, on_stepped, weakly(self.before_collective)
                )
            elif self.options.offloads:
                self.offloader = Offloader(binding, on_stepped)
        return self.binding

    def _release_engine(self) -> None:
        """The state stays in optimizer.state, from where another engine can take it over."""
        if self.binding is None:
            return
        if self.offloader:
            self.offloader.drop_sums()
        self.binding.engine.close()
        self.binding = self.offloader = None

    def _replace_engine(self, collectives: Collectives | None) -> Binding:
        offloader, old = self.offloader, self.open()
        if offloader and any(map(offloader.holds, offloader.with_sums())):
            raise RuntimeError(
                f"offstep: a parameter's type, device, layout or group changed while "
                f"{self.options.mode}=True held gradients for it. Call zero_grad() first"
            )
        for slot, part in old.state.parts.items():
            reordered = part.is_flat and memory_order(slot.param) != slot.order
            if reordered and self._entries().get(slot.param):
                raise RuntimeError(
                    f"offstep: the memory format of {slot.name} changed, but the ranks have "
                    "sliced its state in the old one. Change it before training starts"
                )
        stats = old.engine.stats()
        self.earlier_counts.update({key: getattr(stats, key) for key in COUNTERS})
        self._release_engine()
        for param, entry in self._entries().items():
            if id(param) not in self.roster.places:  # its views would keep all the old state alive
                entry.update({k: v.clone() for k, v in entry.items() if isinstance(v, Tensor)})
        return self.open(collectives)

    def _is_shared(self, place: Place) -> bool:
        return self.process_group is not None or is_dtensor(place.param)

    def _trains(self, place: Place) -> bool:
        param = place.param
        if param.requires_grad:
            require_real_device(param, place.name)
        # Ranks must bind the same tensors, whichever each has used.
        eager = self.options.offloads or self._is_shared(place)
        return param.grad is not None or (eager and param.requires_grad)

    def bind_for_training(self) -> Binding:
        self._looks_at_gpu_memory = False
        if self._hooks:
            self._hooks.training_started()
            self.look_at_parameters()
        binding = self.bind(self.optimizer.param_groups, self.optimizer.state, self._trains)
        self.int8_copies.forget()
        with outside_autograd():
            self.replicas.before_training(binding)
        return binding

    def bind_shared(self, only_reads: bool = False) -> Binding:
        """Binds what the ranks share, so that the engine has them, and what has state."""
        groups, entries = self.optimizer.param_groups, self.optimizer.state
        return self.bind(
            groups, entries, lambda p: p.param.requires_grad and self._is_shared(p), only_reads
        )

    def bind_for_saving(self) -> Binding:
        """After a device error the engine takes no changes, but its state may still be whole."""
        try:
            self.wait()
        except RuntimeError:
            return self.open()
        return self.bind_shared(only_reads=True)

    def bind(
        self,
        groups: list[dict[str, Any]],
        entries: Entries,
        trains: Callable[[Place], bool],
        only_reads: bool = False,
    ) -> Binding:
        """Brings the engine up to date with the parameters, their groups and their state.

        To read the state it need not follow weights that have moved, as they do when training ends.
        """
        self.refuse_capture("reading or loading the optimizer's state")
        self.wait()
        binding, roster = self.open(), self.roster

        def wanted_beside(bound: Container[int]) -> list[Place]:
            return [
                place
                for key, place in roster.places.items()
                if key not in bound and (trains(place) or entries.get(place.param))
            ]

        with outside_autograd():
            self.int8_copies.write_back()
            roster.refresh(groups)
            new = wanted_beside(binding.slots)
            needs_ranks = not binding.collectives and any(map(self._is_shared, new))
            if needs_ranks or not binding.fits(roster, only_reads and not new):
                new = wanted_beside(())
                binding = self._replace_engine(collectives_for(new, self.process_group))
            binding.engine.set_groups(groups)
            if new or not only_reads:
                binding.follow_moves()
            if new:
                for place in new:
                    realign(place.param)
                self.replicas.before_binding(binding, new, trains == self._trains)
                binding.add(new, roster.count)
                binding.engine.pass_on_warnings()
            binding.state.take_over(entries)
        return binding

    def guard_or_wait(self, slots: list[Slot]) -> None:
        """Makes it safe to hand control back while these slots are being stepped."""
        if self.overlap:
            self.overlap.guard(self.open(), slots)
        else:
            self.wait()

    def wait(self) -> None:
        if self.binding:
            self.binding.settle()
        if self.overlap:
            self.overlap.unguard_all()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        try:
            if self.binding and not (self.binding.engine.inherited or sys.is_finalizing()):
                with contextlib.suppress(RuntimeError):  # a device error has been raised before
                    self.binding.settle()
        finally:
            for part in (self.overlap, self._hooks):
                if part:
                    part.close()
            self.int8_copies.forget()
            self._release_engine()
            self.overlap = self._hooks = self.on_collective = None
            self.roster = Roster()
