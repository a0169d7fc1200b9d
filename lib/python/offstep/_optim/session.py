"""Ties an optimizer's parameters to an engine, and runs its steps."""

import contextlib
import ctypes
import math
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Container
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from offstep._dist.collectives import Collectives
from offstep._dist.groups import collectives_for
from offstep._dist.replicas import ReplicaChecks
from offstep._gradients.at_step import AtStep
from offstep._gradients.clip import PendingClip
from offstep._gradients.footprint import warn_if_gradients_cannot_fit
from offstep._gradients.hooks import weakly
from offstep._gradients.in_backward import InBackward
from offstep._gradients.mode import GradientMode, SessionCalls
from offstep._gradients.offloaded import Offloaded
from offstep._gradients.reduced import Reduced
from offstep._native import abi
from offstep._native.engine import Engine
from offstep._native.interrupts import uninterrupted
from offstep._optim.state_access import StateAccess
from offstep._options import Options
from offstep._params.bound import BoundParam, packs_first, require_disjoint
from offstep._params.checks import memory_order, realign, require_real_device, require_steppable
from offstep._params.index import ParamIndex, ParamPosition, params_in
from offstep._params.unchanged import UnchangedParams
from offstep._state.average import Average
from offstep._state.rule import Entries, Rule
from offstep._torch import cuda
from offstep._torch.autograd import outside_autograd
from offstep._torch.dtensor import is_dtensor, local_of
from offstep._torch.tensors import without_subclass_hooks
from offstep._weights.delivery import WaitOnFailure, WeightDelivery
from offstep._weights.edits import make_detectors
from offstep._weights.overlap import Overlapped
from offstep._weights.paged import ThroughPager
from offstep._weights.updates import Updates


def _gradient_mode(options: Options, slices: bool) -> type[GradientMode]:
    if options.step_in_backward:
        return InBackward
    if options.offload_gradients:
        return Reduced if slices else Offloaded
    return AtStep


class Session:
    """Owns an optimizer's engine, and the parameters that are bound to it.

    It binds as late as it can, since trainers move, cast, shard and swap parameters after making
    the optimizer. If a bound parameter changes so, it restarts the engine, which takes the state
    back from optimizer.state.
    """

    def __init__(
        self,
        optimizer: Any,
        options: Options,
        process_group: Any,
        rule: Rule,
        is_paged: bool = False,
    ) -> None:
        self.options, self.process_group = options, process_group
        self._slices = process_group is not None
        self.optimizer = weakref.proxy(optimizer)
        reference = weakref.ref(optimizer)
        self.engine = Engine(options.native_config())
        self.collectives: Collectives | None = None
        self.bound: dict[int, BoundParam] = {}  # by id(param)
        self._index = ParamIndex()
        self._unchanged = UnchangedParams()
        self._devices: set[int] = set()

        # Not through optimizer.state, which waits for the step.
        self.entries: Callable[[], Entries] = lambda: getattr(reference(), "__dict__", {}).get(
            "state", {}
        )
        self.state = rule(self.engine, self.entries)
        self.average = Average(self.engine, options.ema_decay, self.state.averages)
        self._updates = Updates(self.engine, self.state.device_steps, weakly(self._show_state))
        self._delivery = WeightDelivery(self._updates)
        self.is_paged = is_paged
        calls = SessionCalls(
            look_at_parameters=weakly(self.look_at_parameters),
            bind_for_gradient=weakly(self._bind_for_gradient),
            follow_moves=weakly(self._follow_moves),
            hand_over_weights=weakly(self._hand_over),
            before_collective=weakly(self._before_collective),
            bind_again=weakly(self._bind_again),
        )
        parts = (options, self.engine, self._index, self.bound, self._updates, calls)
        self.gradients = _gradient_mode(options, self._slices)(*parts)
        self.access = StateAccess(self.state, self.gradients, self._updates, weakly(self.wait))
        if is_paged and not self._slices:
            self._delivery = ThroughPager(self._updates, self.bound, self.access.is_held)
        self.replicas = ReplicaChecks(self.engine, self._slices, options.reduce_gradients)

        self.on_collective: Callable[[], None] | None = None  # set inside a Join
        self.consolidated: Entries | None = None  # every rank's state, until it next changes
        self.averaged_depth = 0  # of averaged_weights()
        self.clip = PendingClip()
        self.step_seconds, self.step_count = 0.0, 0
        self._is_bound_for_backward = False  # since the last step
        self._may_warn_of_memory = True

    # ---- Binding ----

    def look_at_parameters(self) -> None:
        """Shows the gradient mode whatever is in param_groups now. Takes no memory."""
        offloads = self.gradients.offloads
        if self.engine.closed or not (offloads or self._may_warn_of_memory):
            return
        with without_subclass_hooks():  # no value is read, so nothing need wait
            self._index.refresh(self.optimizer.param_groups)
            self.gradients.watch_parameters()
            if self._may_warn_of_memory and warn_if_gradients_cannot_fit(self._index, offloads):
                self._may_warn_of_memory = False

    def _is_shared(self, position: ParamPosition) -> bool:
        return self._slices or is_dtensor(position.param)

    def _trains(self, position: ParamPosition) -> bool:
        param = position.param
        if param.requires_grad:
            require_real_device(param, position.name)
        # Ranks must bind the same tensors, whichever each has used.
        is_eager = self.gradients.offloads or self._is_shared(position)
        return param.grad is not None or (is_eager and param.requires_grad)

    def _bind_for_gradient(self, param: Tensor) -> None:
        if self.options.step_in_backward and self.averaged_depth:
            param.grad = None  # or a later step would take it for the trained weights'
            self.refuse_in_average("a backward that steps")
        bound = self.bound.get(id(param)) if self._is_bound_for_backward else None
        position = self._index.positions.get(id(param))
        if not bound or bound.has_moved() or not bound.still_fits(position):
            self.bind_for_training()
            self._is_bound_for_backward = True

    def _bind_again(self) -> None:
        self._is_bound_for_backward = False

    def bind_for_training(self) -> None:
        self._may_warn_of_memory = False
        self.gradients.training_started()
        self.look_at_parameters()
        self.bind(self._trains)
        self.state.forget_copies()
        with outside_autograd():
            self.replicas.before_training(self.collectives, self.bound.values())

    def bind_shared(self, only_reads: bool = False) -> None:
        """Binds what the ranks share, so that the engine has its ranks before a collective call."""
        self.bind(lambda x: x.param.requires_grad and self._is_shared(x), only_reads)

    def bind(
        self,
        wants: Callable[[ParamPosition], bool] = lambda _: False,
        only_reads: bool = False,
        loaded: tuple[list[dict[str, Any]], Entries] | None = None,
    ) -> None:
        """Binds the parameters that are wanted or have state, and gives the engine the optimizer's
        groups and state. With `loaded`, it only makes room for those, and no state changes.

        To read the state it need not follow weights that have moved, as they do when training ends.
        """
        groups, entries = loaded or (self.optimizer.param_groups, self.entries())
        cuda.refuse_capture("reading or loading the optimizer's state", params_in(groups))
        self._delivery.wait()  # all that follows may touch weights or state that a step is writing
        self.engine.require_open()

        def wanted_beside(bound: Container[int]) -> list[ParamPosition]:
            every = self._index.positions
            unbound = map(every.__getitem__, filterfalse(bound.__contains__, every))
            return [x for x in unbound if wants(x) or entries.get(x.param)]

        with outside_autograd():
            self.state.collect_edits()
            self._index.refresh(groups)
            positions = self._index.positions
            is_unchanged = self._unchanged.hold(self.bound.values(), self._index)
            has_all = is_unchanged and len(self.bound) == len(positions)
            new = [] if has_all else wanted_beside(self.bound)
            anywhere = only_reads and not new
            needs_ranks = not self.collectives and any(map(self._is_shared, new))
            fit = (x.still_fits(positions.get(key), anywhere) for key, x in self.bound.items())
            if needs_ranks or not (is_unchanged or all(fit)):
                new = wanted_beside(())
                self._restart_engine(collectives_for(new, self.process_group))
            if not self.engine.is_running:
                self.engine.start()
            self.state.set_groups(groups)
            if not is_unchanged and (new or not only_reads):
                self._follow_moves()
                self._unchanged.remember(self.bound.values(), self._index)
            if new:
                self._add(new, wants == self._trains)
            if not loaded:
                self.state.take_over(entries)

    def _add(self, positions: list[ParamPosition], is_training: bool) -> None:
        for position in positions:
            realign(position.param)
            require_steppable(local_of(position.param), position.name)
        collectives = self.collectives
        self.replicas.before_binding(collectives, positions, is_training)
        params = [BoundParam(position, self._slices) for position in positions]
        require_disjoint([*self.bound.values(), *params])
        streamed = (x for x in params if x.device != abi.HOST or self.options.transfer == "stream")
        detectors = make_detectors(
            [x for x in streamed if not (x.paged or x.is_external)],
            # FSDP reads weights on streams of its own, and collectives pack slices themselves.
            packs_weights=self.gradients.packs_weights and not collectives,
            packs_gradients=not self.gradients.offloads,
        )
        described = (abi.Tensor * len(params))(*(x.describe() for x in packs_first(params)))
        devices = self._devices | {bound.device for bound in params}
        cuda.before_pinning(devices)

        def note() -> None:
            self.state.add(params, self._index.count, collectives)
            self.bound.update((id(bound.param), bound) for bound in params)
            self._updates.detectors.update(detectors)
            self._devices = devices
            self.gradients.running.write_to_engine()
            if collectives and collectives.device.type == "cpu":
                collectives.targets += [bound.param for bound in params if bound.sliced]

        self.gradients.running.read_from_engine()
        self.engine.call_then(note, "add_tensors", described, len(described))
        self.engine.pass_on_warnings()

    def _follow_moves(self) -> None:
        moved = [x for x in self.bound.values() if x.has_moved()]
        if moved:
            self._unchanged.forget()
        try:
            for bound in moved:
                require_steppable(bound.local, bound.name)
                realign(bound.param)
                bound.note_address()
                self.engine.call("set_weights", bound.index, bound.weights_address)
            require_disjoint(self.bound.values() if moved else ())
        except BaseException:
            for bound in moved:
                bound.address = -1  # so that the next call looks again
            raise

    def _restart_engine(self, collectives: Collectives | None) -> None:
        entries = self.entries()
        for bound in self.gradients.with_visible_sums():
            if id(bound.param) in self._index.positions:  # zero_grad() reaches no other
                raise RuntimeError(
                    f"offstep: a parameter's type, device, layout or group changed while "
                    f"{self.gradients.name}=True held gradients, such as that of {bound.name}. "
                    "Call zero_grad() first"
                )
        has_peers = self.collectives is not None and self.collectives.size > 1
        for bound in self.bound.values():
            is_cut = (
                has_peers and bound.sliced and not bound.is_external and entries.get(bound.param)
            )
            if is_cut and memory_order(bound.param) != bound.order:
                raise RuntimeError(
                    f"offstep: the memory format of {bound.name} changed, but the ranks have "
                    "sliced its state in the old one. Change it before training starts"
                )
        self.engine.keep_totals()
        self.gradients.running.read_from_engine()
        uninterrupted(self._stop_engine)
        for param, entry in entries.items():
            if id(param) not in self._index.positions:  # its views would keep all the old state
                entry.update({k: v.clone() for k, v in entry.items() if isinstance(v, Tensor)})
        if collectives:
            ranks = collectives.describe(self.options.reduce_gradients)
            cuda.before_pinning([ranks.device])
            self.engine.start(ranks, collectives.raise_failure)
            self.collectives, self._devices = collectives, {ranks.device}

    def _stop_engine(self) -> None:
        self.engine.stop()
        for part in (self.gradients, self._updates, self.state, self.bound, self._devices):
            part.clear()
        self.collectives, self._unchanged = None, UnchangedParams()

    # ---- Stepping ----

    def step(self, gradient_scale: float, found_inf: bool) -> None:
        start, self.consolidated = time.perf_counter(), None
        device_steps = self.state.device_steps
        limit, late_limit = self.clip.limit(), self.gradients.running.late_limit
        request = abi.StepOptions(
            gradient_scale=gradient_scale,
            max_grad_norm=min(self.options.norm_limit, limit or math.inf, late_limit),
            measure_norm=limit is not None or self.options.max_grad_norm is not None,
            keep_gradients=True,  # as in torch, until zero_grad()
            # The workers may go on while other classes step their tensors.
            overlap=self._delivery.overlaps or (device_steps.is_used and not self._slices),
        )
        if self.options.skip_nonfinite is not None:
            request.skip_nonfinite = self.options.skip_nonfinite
        if found_inf:
            request.skip_nonfinite, request.grad_norm = True, math.inf
        with self._updates.turn, outside_autograd(), WaitOnFailure(self._delivery):
            self._bind_for_step()
            try:
                params = self.gradients.collect(request)
                self._check_gradients(params)
                self.access.require_unedited_in_open_step()
                # Another rank may have a gradient where this one has none.
                params = list(self.bound.values()) if self._slices else params
                device_steps.prepare(params, can_agree=not self.on_collective)
            except Exception:  # after a Ctrl-C, the next step() goes on from here
                self._end_open_step(request)
                raise
            self._before_collective()
            self._update(request, params)
            device_steps.require_same_groups()
        self.step_seconds, self.step_count = time.perf_counter() - start, self.step_count + 1
        self.engine.pass_on_warnings()

    def _bind_for_step(self) -> None:
        if self._is_bound_for_backward and self.gradients.is_stepping() and self._binds_all():
            self.state.set_groups(self.optimizer.param_groups)  # bind() would wait for the step
        else:
            self.bind_for_training()

    def _binds_all(self) -> bool:
        positions = self._index.positions.items()
        return all(key in self.bound or x.param.grad is None for key, x in positions)

    def _check_gradients(self, params: list[BoundParam]) -> None:
        if not params and not self.entries():
            warnings.warn(
                "offstep: none of the optimizer's parameters has a gradient. If the model's have "
                "been replaced, as fully_shard does, make the optimizer after that",
                RuntimeWarning,
                stacklevel=2,
            )
        if not self.on_collective:
            self.replicas.before_step(self.collectives, self.bound.values())

    def _update(self, request: abi.StepOptions, params: list[BoundParam]) -> None:
        if self._updates.in_backward:  # which raised, so the weights have been open to edits since
            self._delivery.wait()
        params = self.gradients.begin_update(params)
        self._delivery.before_step()
        self._announce_streams()
        counts = self.average.step_counts() if self._slices else None
        try:
            stepped_on_device = self._run_step(request, params)
            self.gradients.step_started(params)
            self._hand_over(params)
            if counts:
                self.average.follow_unstepped_since(counts, stepped_on_device)
            else:
                self.average.follow_all_but(params)
        finally:
            self._is_bound_for_backward = False
            self.access.step_ended()
            self.clip.drop()
            self.gradients.step_ended()

    def _run_step(self, request: abi.StepOptions, params: list[BoundParam]) -> list[BoundParam]:
        """Returns those that other classes have stepped. They follow whatever the engine did."""
        device_steps = self.state.device_steps
        try:
            self.gradients.run_step(request)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                device_steps.finish(params, overlaps=False)
            raise
        if self.on_collective:
            device_steps.follow_leader(has_joined=False)
        return device_steps.finish(params, overlaps=bool(self._delivery.models))

    def _show_state(self) -> None:
        self.access.show()

    def _hand_over(self, params: list[BoundParam]) -> None:
        self._delivery.hand_over(params)

    def _end_open_step(self, request: abi.StepOptions) -> None:
        """Whatever backward has stepped stays stepped, so such a step is ended and not undone."""
        if self.gradients.has_open_step():
            self._update(request, [])

    def _announce_streams(self) -> None:
        """The engine reads gradients, and overwrites weights, only after the work on these."""
        for device in self._devices:
            self.engine.call("set_stream", device, cuda.current_stream(device))

    def norm(self) -> float:
        request = abi.StepOptions(measure_norm=True)
        self.clip.limit()  # which ends a clip that a backward has begun to apply
        with self._updates.turn, outside_autograd():
            self._bind_for_step()
            of_the_rest = self.gradients.collect_for_norm(request)
        if request.grad_norm >= 0:
            return float(request.grad_norm)
        self._announce_streams()
        self._before_collective()
        gradients = (request.gradients, request.gradient_count)
        return math.hypot(
            self.engine.ask(ctypes.c_double, "gradient_norm", *gradients), of_the_rest
        )

    def clip_running_to(self, limit: float) -> None:
        """Sets the limit of running clipping. Raises if that comes too late for the open step."""
        running = self.gradients.running
        is_late = self.gradients.is_stepping() and limit < running.limit
        running.give_limit(limit)
        if is_late:
            raise RuntimeError(
                f'offstep: with clipping="running", backward has already stepped, with a higher '
                f"limit than {limit}. Later steps take the new one. Pass it as max_grad_norm, and "
                "call step() to end this step"
            )
        if self.gradients.has_open_step():  # which the engine clips to it, or else refuses
            running.late_limit = min(running.late_limit, limit)

    def follow(self, divide_by_active_ranks: bool) -> int:
        """For a rank in a Join: takes part in the others' next call, and returns which that was."""
        self.consolidated = None
        self.clip.drop()
        self.bind_for_training()
        with self._updates.turn, outside_autograd(), WaitOnFailure(self._delivery):
            params, device_steps = list(self.bound.values()), self.state.device_steps
            self.gradients.begin_update(params)
            self._announce_streams()
            counts = self.average.step_counts()
            followed: int = self.engine.ask(ctypes.c_int32, "join", divide_by_active_ranks)
            stepped_on_device = []
            if followed == abi.FOLLOWED_STEP:
                device_steps.follow_leader(has_joined=True)
                device_steps.prepare(params)
                stepped_on_device = device_steps.finish(params, overlaps=False)
            self._delivery.wait()  # the caller may use the weights as soon as Join returns
            if followed == abi.FOLLOWED_STEP:
                self.average.follow_unstepped_since(counts, stepped_on_device)
        self.engine.pass_on_warnings()
        return followed

    def _before_collective(self) -> None:
        if self.on_collective:
            self.on_collective()

    def refuse_in_average(self, call: str) -> None:
        if self.averaged_depth:
            raise RuntimeError(
                f"offstep: {call} cannot run inside averaged_weights(), where the model does not "
                "have the weights that the optimizer's state belongs to. Leave that block first"
            )

    def refuse_in_join(self, call: str) -> None:
        if self.on_collective:
            raise RuntimeError(
                f"offstep: {call}() needs every rank, but inside a Join some may have left the "
                "loop. Call it after the Join"
            )

    # ---- Between steps ----

    def overlap_forward(self, model: torch.nn.Module) -> None:
        self.engine.require_open()
        if not isinstance(self._delivery, Overlapped):
            self._delivery = Overlapped(self._updates, self.bound, self.access.is_held)
        self._delivery.watch(model)

    @property
    def overlapped_models(self) -> list[torch.nn.Module]:
        return list(self._delivery.models)

    def wait(self) -> None:
        """Afterwards the user may read or edit any weight or state, on any stream."""
        self._delivery.wait()
        self._updates.wait_for_checksums()

    def before_load(self) -> None:
        self.refuse_in_join("load")
        self.refuse_in_average("loading")
        self.consolidated = None
        with self._updates.turn:
            if self.gradients.has_open_step():
                self.gradients.forget_unstepped()
                # The engine refuses to skip, but ends the step, and drops what it has held back.
                with contextlib.suppress(RuntimeError), WaitOnFailure(self._delivery):
                    self._update(abi.StepOptions(skip_nonfinite=True), [])

    def close(self) -> None:
        if sys.is_finalizing():  # modules are being emptied, so only the threads can be stopped
            return self.engine.close()
        try:
            if not self.engine.is_inherited:
                with contextlib.suppress(RuntimeError):  # a device error has been raised before
                    self._updates.wait_for_all()  # so that packs are unpacked, and steps counted
        finally:
            self._updates.unlock_all()
            self._delivery.close()
            self.clip.close()
            self.gradients.close()
            self.engine.close()
            self._stop_engine()
            self._index.refresh([])
            self.on_collective = self.consolidated = None
