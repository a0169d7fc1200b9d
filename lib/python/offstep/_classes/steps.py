"""Steps the tensors of other classes, once the engine has said by how much to scale each."""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offstep._classes import exchange, precision
from offstep._classes.chunks import Chunk, Due, HostGradient, chunks_of, size_of, smallest_first
from offstep._classes.constructor import small_stand_in
from offstep._classes.holdings import Holdings
from offstep._classes.nested import are_alike, tensors_in
from offstep._classes.pinned import Region, require_host_room
from offstep._classes.transfer import Fetched, Streamed, Transfer
from offstep._classes.trial import Traits
from offstep._classes.wrapped import ROUNDING_STEP, PiecewiseStep, require_streamable, stand_in
from offstep._dist.groups import gather_json
from offstep._native import abi
from offstep._native.interrupts import before_any_handler
from offstep._params.bound import BoundParam
from offstep._params.checks import DTYPES, as_flat
from offstep._params.index import CLASS
from offstep._state.notes import decoded, encoded_settings
from offstep._torch import cuda
from offstep._torch.autograd import outside_autograd
from offstep._torch.dtensor import local_of
from offstep._torch.tensors import without_subclass_hooks
from offstep._weights.device_steps import DeviceSteps

_TYPES = {code: dtype for dtype, code in DTYPES.items()}
_NEGLIGIBLE = 0.02  # of an iteration, as in the engine
_Arrival = tuple[BoundParam, Tensor | None, Any]  # with its gradient, and the stream that made it


def _sharable(group: dict[str, Any]) -> dict[str, Any]:
    """The settings that can be compared with another rank's, and sent there."""
    found: dict[str, Any] = {}
    for key, value in group.items():
        with contextlib.suppress(TypeError):
            found |= encoded_settings({key: value}, 0)
    return found


class ClassSteps(DeviceSteps):
    """A step is open from prepare to finish. Each chunk is fetched, and is stepped once the
    next has been fetched too."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings, self._engine = holdings, holdings.engine
        self._arguments: dict[str, Any] = {}
        self._noise_on = functools.cache(precision.noise_on)  # for one run of chunks
        self._earlier_counts: Counter[str] = Counter()
        self._transfers: dict[torch.device, Transfer] = {}
        self._finished_at = self._iteration_seconds = self._waited_seconds = 0.0
        self.clear()

    def forget_memory(self) -> None:
        """Lets go of the pinned memory of entries that are all being replaced."""
        self._earlier_counts = sum(
            (x.counts for x in self._transfers.values()), self._earlier_counts
        )
        self._transfers = {}

    def clear(self) -> None:
        self.forget_memory()
        self._counts: dict[BoundParam, list[int]] = {}  # of the elements in each rank's slice
        self._arrivals: list[_Arrival] = []
        self._fetched: tuple[Transfer, Fetched, exchange.Round] | None = None
        self._running: dict[Transfer, None] = {}
        self._is_in_run = False  # in which the class, or a signal's handler, may call wait()
        self._ended_steps: list[PiecewiseStep] = []  # whose tensors a kernel may still be reading
        self._outdated: list[dict[str, Any]] = []
        self._overlaps = False
        self._close_step()

    def _close_step(self) -> None:
        self._steps: dict[type, PiecewiseStep] = {}
        self._traits: dict[int, Traits] = {}  # by group
        self._names: dict[int, str] = {}  # by id(param)
        self._stepped: dict[BoundParam, None] = {}
        self._began_in_backward = False
        self._failure: Exception | None = None  # of the class, on this rank's own tensors

    @property
    def is_used(self) -> bool:  # type: ignore[override]
        return bool(self._holdings.params)

    @functools.cached_property
    def _chunk_bytes(self) -> int:
        return int(self._engine.stats()["bucket_bytes"])

    # ---- Before anything changes ----

    def take_arguments(self, arguments: dict[str, Any]) -> None:
        if not self._holdings.classes.wrapped:
            super().take_arguments(arguments)
        if arguments and self._holdings.options.step_in_backward:
            raise TypeError(
                f"offstep: with step_in_backward=True, backward has stepped before step() is given "
                f"{' and '.join(arguments)}. Use offload_gradients=True"
            )
        self._arguments = arguments

    def prepare(self, params: list[BoundParam], can_agree: bool = False) -> None:
        external = [bound for bound in params if bound.is_external]
        if (external or can_agree) and not self._began_in_backward:
            self._close_step()
        agrees = can_agree and self._holdings.ranks is not None and self.is_used
        try:
            with outside_autograd(), without_subclass_hooks():
                self._require_fit(external)
        except Exception as error:
            if agrees:  # so that the other ranks fail too, and say why
                with contextlib.suppress(ValueError):
                    self._engine.call("agree", str(error).encode(errors="replace"))
            raise
        if agrees:
            lines = (
                f"{key}={json.dumps(value)} in group {index}"
                for index, group in self._holdings.external_groups().items()
                for key, value in sorted(_sharable(group).items())
            )
            self._engine.call("agree", "\n".join(lines).encode(errors="replace"))

    def _require_fit(self, params: list[BoundParam]) -> None:
        holdings, needed = self._holdings, 0
        for bound in params:
            traits = self._traits_of(bound.group)
            if bound.shard:
                group = holdings.groups[bound.group]
                holdings.classes.require_fit_for_shard(bound, group, self._arguments)
            if holdings.holds(bound) and not holdings.entry_of(bound):
                own = 4 * len(precision.own_keys(bound.form.dtype, holdings.options))
                width = own + traits.bytes_per_element(len(bound.form.shape))
                needed += width * bound.form.shape.numel()
        # Only before any rank has taken its share of what is free.
        is_first = holdings.ranks is not None and not holdings.has_state
        sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_first else 1
        require_host_room(needed, "the optimizer's state", sharing)

    def _traits_of(self, index: int) -> Traits:
        """Its first call in a step takes the group's settings for that step."""
        if index not in self._traits:
            classes, groups = self._holdings.classes, self._holdings.groups
            group = groups[index]
            self._traits[index] = classes.traits(group, groups, self._arguments)
            step = PiecewiseStep(classes.of(group), self._arguments)
            self._steps.setdefault(group[CLASS], step).take(group)
            names = zip(map(id, group["params"]), group.get("param_names", ()), strict=False)
            self._names.update(names)
        return self._traits[index]

    def follow_leader(self, has_joined: bool) -> None:
        if not ((ranks := self._holdings.ranks) and self.is_used):
            return
        groups = list(self._holdings.external_groups().values())
        told = gather_json(ranks, None if has_joined else list(map(_sharable, groups)))
        for group, settings in zip(groups, next(filter(None, told)), strict=True):
            for key in settings.keys() - {CLASS} if has_joined else ():
                if not are_alike(group.get(key), value := decoded(settings[key])):
                    group[key] = value

    # ---- In backward ----

    def arrived(self, bound: BoundParam, gradient: Tensor, may_wait: bool) -> None:
        self._began_in_backward = True
        # The latest is left, since the GPU would run out of work while the host waited for it.
        if size_of(x for x, _, _ in self._arrivals) >= self._chunk_bytes:
            self._guarded(self._start_arrivals, is_last=False)
        self._arrivals.append((bound, gradient, cuda.stream_of(bound.device)))
        if not may_wait:
            self.flush()

    def _start_arrivals(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        for chunk in chunks_of(
            filter(None, itertools.starmap(self._due, arrivals)), self._chunk_bytes
        ):
            self._push(chunk, [])

    def flush(self) -> None:
        if self._arrivals or self._fetched:
            self._guarded(self._start_arrivals)
            self._wait_for_paged()

    def _wait_for_paged(self) -> None:
        """The pager knows nothing of these writes, so they cannot overlap the next forward."""
        if any(bound.paged for bound in self._stepped):
            self.wait()

    # ---- In step() ----

    def finish(self, params: list[BoundParam], overlaps: bool) -> list[BoundParam]:
        if not self.is_used:
            return []

        def step_all() -> None:
            self._start_arrivals()
            arrivals = ((x, None, cuda.stream_of(x.device)) for x in params if x.is_external)
            self._start(list(filter(None, itertools.starmap(self._due, arrivals))), overlaps)
            if not self._engine.stats()["last_step_skipped"] or self._stepped:
                self._commit()

        now, self._iteration_seconds = time.perf_counter(), time.perf_counter() - self._finished_at
        self._finished_at = now
        try:
            self._guarded(step_all)
            self._wait_for_paged()
            return list(self._stepped)
        finally:
            self._ended_steps += self._steps.values()
            self._close_step()
            self._take_waits()

    def step_on_zeros(self, params: list[BoundParam]) -> None:
        self.prepare(params)
        dues = [Due(x, 1, None, None, cuda.stream_of(x.device)) for x in params if x.is_external]
        try:
            self._guarded(lambda: self._start(dues, overlaps=False))
        finally:
            self.wait()
            self._close_step()

    def require_same_groups(self) -> None:
        outdated, self._outdated = self._outdated, []
        for index, group in self._holdings.external_groups().items() if outdated else ():
            if any(group is x for x in outdated):
                raise RuntimeError(
                    f"offstep: the hyperparameters of group {index} changed between backward and "
                    "step(), but step_in_backward had already used the old ones. Set them before "
                    "backward"
                )

    def _due(self, bound: BoundParam, gradient: Tensor | None, stream: Any) -> Due | None:
        update = self._engine.ask(abi.Update, "private_take_update", bound.index)
        if not update.is_due:
            return None
        self._traits_of(bound.group)
        self._stepped[bound] = None
        if not update.sum_dtype:
            gradient = bound.readable_grad() if gradient is None else gradient
            return Due(bound, update.scale, gradient, None, stream)
        if not update.sum:
            return Due(bound, 1, None, None, stream)
        dtype, ranks = _TYPES[update.sum_dtype], self._holdings.ranks
        count = (
            self._slice_counts(bound)[ranks.rank]
            if ranks and bound.sliced
            else bound.form.shape.numel()
        )
        run_at = functools.partial(
            self._engine.ask, ctypes.c_int64, "private_pinned_run", bound.index
        )
        region = Region(update.sum, count * dtype.itemsize, self._engine, run_at)
        return Due(bound, update.scale, None, HostGradient(region, dtype), stream)

    def _slice_counts(self, bound: BoundParam) -> list[int]:
        if bound not in self._counts and (ranks := self._holdings.ranks):
            sliced = [x for x in self._holdings.params.values() if x.sliced]
            own = [self._engine.ask(abi.State, "get_state", x.index).element_count for x in sliced]
            told = zip(*gather_json(ranks, own), strict=True)
            self._counts = dict(zip(sliced, map(list, told), strict=True))
        return self._counts[bound]

    def _start(self, dues: list[Due], overlaps: bool) -> None:
        # A gradient that is read where it is may be zeroed as soon as step() returns.
        self._overlaps = overlaps and all(due.gradient is None for due in dues)
        by_owner: dict[int | None, list[Due]] = {}
        for due in dues:
            by_owner.setdefault(self._holdings.owner_of(due.bound), []).append(due)
        chunks = chunks_of(by_owner.get(None, ()), self._chunk_bytes)
        for chunk in chunks if self._overlaps else smallest_first(chunks):
            self._push(chunk, [])
        if ranks := self._holdings.ranks:
            owned = (chunks_of(by_owner.get(x, ()), self._chunk_bytes) for x in range(ranks.size))
            for each in itertools.zip_longest(*map(smallest_first, owned), fillvalue=[]):
                self._push([] if self._failure else each[ranks.rank], list(each))
        self._step_fetched()
        if ranks and by_owner.keys() - {None}:
            exchange.share_failure(ranks, self._failure)
        if overlaps and not self._overlaps:
            self._end_transfers()
            self.wait()

    def _commit(self) -> None:
        holdings = self._holdings
        for index, group in holdings.external_groups().items():
            counts_steps = group["params"] and self._traits_of(index).counts_steps
            if counts_steps and not self._steps[group[CLASS]].has_run(group):
                self._steps[group[CLASS]].run(group, [small_stand_in(group["params"][0])], [], [{}])
        for step in self._steps.values():
            self._outdated += step.changed_groups() if self._began_in_backward else []
            step.commit()
        for index in {x.group for x in self._stepped if x.form.dtype == torch.bfloat16}:
            holdings.groups[index][ROUNDING_STEP] = holdings.groups[index].get(ROUNDING_STEP, 0) + 1

    # ---- The pipeline ----

    def _guarded(self, action: Callable[[], None], is_last: bool = True) -> None:
        """Whatever happens, no buffer is freed while a copy may be using it."""

        def run() -> None:
            ends = self._is_in_run = True
            try:
                with outside_autograd(), without_subclass_hooks():
                    action()
                    if is_last:
                        self._step_fetched()
                    ends = is_last
            finally:
                self._is_in_run = False
                if ends:
                    self._end_transfers()

        before_any_handler(run)

    def _end_transfers(self) -> None:
        self._fetched, self._overlaps = None, False
        self._noise_on.cache_clear()
        for transfer in list(self._running):
            transfer.end()
            del self._running[transfer]  # only now, so that wait() ends it if that has raised

    def _push(self, chunk: Chunk, others: exchange.Round) -> None:
        """`others` is the round that the chunk is part of, if its tensors have owners."""
        dues = [due for some in others for due in some] or chunk
        device, entries = dues[0].bound.form.device, self._holdings.entries
        if device not in self._transfers:
            is_gpu = device.type == "cuda"
            self._transfers[device] = Streamed(entries, device) if is_gpu else Transfer(entries)
        transfer = self._transfers[device]
        with transfer.computing(self._overlaps):
            self._running[transfer] = None
            fetched = transfer.fetch(chunk, dues, self._host_paths(chunk))
        self._step_fetched()
        self._fetched = transfer, fetched, others

    def _host_paths(self, chunk: Chunk) -> set[Any]:
        return self._traits_of(chunk[0].bound.group).host_paths if chunk else set()

    def _step_fetched(self) -> None:
        if self._fetched is None:
            return
        (transfer, fetched, others), self._fetched = self._fetched, None
        ranks = self._holdings.ranks if others else None
        with transfer.computing(self._overlaps):
            transfer.receive(fetched, [due for some in others for due in some] or fetched.chunk)
            if ranks:
                fetched.sums = exchange.gather_gradients(
                    ranks, others, fetched.sums, self._slice_counts
                )
            try:
                if fetched.chunk:
                    self._step_chunk(fetched)
            except Exception as error:
                if not ranks:
                    raise
                self._failure = self._failure or error  # the others wait for this rank's rounds
            else:
                transfer.put_back(fetched, self._host_paths(fetched.chunk))
            if ranks:
                exchange.share_weights(ranks, others)
        self._holdings.has_state = True

    def _step_chunk(self, fetched: Fetched) -> None:
        params = [due.bound for due in fetched.chunk]
        group = self._holdings.groups[params[0].group]
        given = map(_flat_gradient, fetched.chunk, fetched.weights, itertools.repeat(fetched.sums))
        gradients = precision.scaled_gradients(list(given), [due.scale for due in fetched.chunk])
        weights = precision.WorkingWeights(
            params, fetched.weights, fetched.states, self._holdings.options
        )
        stand_ins = [
            stand_in(bound.param, values, precision.shaped(gradient, bound))
            for bound, values, gradient in zip(params, weights.values, gradients, strict=True)
        ]
        names = [self._names[id(x.param)] for x in params if id(x.param) in self._names]
        fetched.states = self._steps[group[CLASS]].run(group, stand_ins, names, fetched.states)
        require_streamable(group[CLASS], fetched.states)
        key = group.get("seed", 0), group.get(ROUNDING_STEP, 0)
        phases = [
            precision.digest(2, *key, x.index) + (x.shard.first if x.shard else 0) for x in params
        ]
        weights.put_back(
            stand_ins, fetched.states, phases, lambda: self._noise_on(params[0].form.device)
        )

    # ---- Between steps ----

    def wait_for(self, bound: BoundParam) -> None:
        waiting = [x for x, _, _ in self._arrivals]
        if bound in waiting or (bound in self._stepped and self._running):
            self.flush()
        if bound.is_external and (transfer := self._transfers.get(bound.form.device)):
            transfer.wait_for(bound)

    def wait(self) -> None:
        if self._arrivals or self._fetched or (self._running and not self._is_in_run):
            self._guarded(self._start_arrivals)
        for transfer in self._transfers.values():
            transfer.wait()
        self._ended_steps.clear()

    def _take_waits(self) -> None:
        self._waited_seconds = sum(x.waited_seconds for x in self._transfers.values())
        for transfer in self._transfers.values():
            transfer.waited_seconds = 0

    def added_to(self, stats: dict[str, Any]) -> dict[str, Any]:
        added = sum((x.counts for x in self._transfers.values()), self._earlier_counts)
        entries = list(map(self._holdings.entry_of, self._holdings.params.values()))
        added += Counter(
            host_bytes=sum(local_of(x).nbytes for x in tensors_in(entries).values()),
            pinned_bytes=sum(x.pinned_bytes() for x in self._transfers.values()),
        )
        waited = self._waited_seconds
        if waited > max(stats["waited_seconds"], _NEGLIGIBLE * self._iteration_seconds):
            stats["bound"] = b"link"
        stats["waited_seconds"] += waited
        return stats | {key: stats[key] + count for key, count in added.items()}


def _flat_gradient(due: Due, weights: Tensor, sums: dict[BoundParam, Tensor]) -> Tensor:
    if due.gradient is not None:
        return as_flat(due.gradient)
    return sums[due.bound] if due.bound in sums else torch.zeros_like(weights)
