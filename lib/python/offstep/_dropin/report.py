"""Tells the user what offstep has done for an optimizer that it took over."""

import atexit
import dataclasses
import os
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from _offstep_launch import ledger
from offstep._dist.groups import is_first_rank, rank_count
from offstep._dropin import advice
from offstep._paging.pager import pagers_of
from offstep._paging.tensor import paged_weight_of
from offstep._params.index import is_external, params_in
from offstep._torch.autograd import outside_autograd
from offstep._torch.dtensor import is_dtensor, local_bytes

_WARM_UP_STEPS, _JUDGED_STEPS = 2, 3
_NEGLIGIBLE = 0.02  # of an iteration, as in the engine
_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_TRAINERS = ("llamafactory", "trl")  # the first is built on the second


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _trained(optimizer: Any) -> list[Tensor]:
    return [param for param in params_in(optimizer.param_groups) if param.requires_grad]


def _count(params: Iterable[Tensor]) -> int:
    return sum(param.numel() for param in params)


def _state_bytes(optimizer: Any, group: dict[str, Any], param: Tensor) -> int:
    """As the original class keeps it, which is in the parameter's type."""
    if not is_external(group):
        return int(2 + group["amsgrad"]) * local_bytes(param)
    traits = optimizer._classes.traits_so_far(group, optimizer.param_groups)
    return int(traits.bytes_per_element(param.ndim)) * local_bytes(param) // 4


def _gpu_bytes_saved(optimizer: Any) -> int:
    """Against torch's optimizer: its state, and the gradients and weights that are now gone."""
    on_gpu = [param for param in _trained(optimizer) if param.is_cuda]
    saved = sum(
        _state_bytes(optimizer, group, param)
        for group in optimizer.param_groups
        for param in group["params"]
        if param.is_cuda and param.requires_grad
    )
    if optimizer._session.gradients.offloads:
        kept = optimizer._options.gpu_gradient_bytes or 2 * max(map(local_bytes, on_gpu), default=0)
        saved += max(0, sum(map(local_bytes, on_gpu)) - kept)
    for stats in (pager.stats() for pager in pagers_of(on_gpu)):
        saved += max(0, stats["host_bytes"] - stats["device_bytes"])
    return int(saved)


_autocasts: weakref.WeakKeyDictionary[nn.Module, torch.dtype] = weakref.WeakKeyDictionary()


def note_model(model: nn.Module, autocast: torch.dtype | None) -> None:
    if autocast:
        _autocasts[model] = autocast


def _under_autocast(optimizer: Any, dtype: torch.dtype) -> list[Tensor]:
    """All the parameters of the optimizer's models that run under autocast to this type."""
    ours = set(map(id, params_in(optimizer.param_groups)))
    models = (list(model.parameters()) for model, own in _autocasts.items() if own == dtype)
    return [param for params in models if not ours.isdisjoint(map(id, params)) for param in params]


def _in_fp32(params: Iterable[Tensor]) -> list[Tensor]:
    return [param for param in params if param.dtype == torch.float32]


class Iteration(NamedTuple):
    """From the end of one step to the end of the next."""

    seconds: float
    waited_seconds: float
    bound: str

    @property
    def share(self) -> float:
        return self.waited_seconds / self.seconds


class Report:
    """Says one line after the first step, and a verdict after a few more."""

    def __init__(self, optimizer: Any, name: str, given: dict[str, Any]) -> None:
        self._optimizer, self._name, self.given = weakref.ref(optimizer), name, given
        self._speaks, self._pid = is_first_rank(), os.getpid()
        self._steps, self._step_ended, self._pager_waited = 0, 0.0, 0.0
        self._pagers: list[Any] = []
        self._judged: list[Iteration] = []
        self._unlogged: defaultdict[str, float] = defaultdict(float)
        self._setup, self._subject = advice.Setup(), self._describe(optimizer)
        self.in_framework = self._has_verdict = False
        self._last_step: object = None
        self._step_hook = optimizer.register_step_post_hook(self._after_step)
        self._finalizer = weakref.finalize(optimizer, self.finish)
        atexit.register(self.finish)

    def _say(self, message: str) -> None:
        if self._speaks and os.getpid() == self._pid:
            ledger.say(message)

    def _describe(self, optimizer: Any) -> str:
        counts: Counter[str] = Counter()
        for param in _trained(optimizer):
            counts[_TYPE_NAMES.get(param.dtype, str(param.dtype))] += param.numel()
        types = " and ".join(name for name, _ in counts.most_common())
        options = ", ".join(f"{name}={value}" for name, value in self.given.items())
        subject = f"took over {self._name} for {counts.total():,} parameters"
        return subject + f" in {types}" * bool(types) + f", with {options}" * bool(options)

    def _setup_of(self, optimizer: Any, threads: int) -> advice.Setup:
        session, options, trained = optimizer._session, optimizer._options, _trained(optimizer)
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", rank_count()))
        is_limited = options.threads is not None or "OFFSTEP_THREADS" in os.environ
        in_bf16 = _under_autocast(optimizer, torch.bfloat16)
        has_fp16 = any(param.dtype == torch.float16 for param in trained)
        return advice.Setup(
            in_framework=self.in_framework,
            scales_loss=has_fp16 or bool(_under_autocast(optimizer, torch.float16)),
            has_flags=ledger.OPTIONS_VARIABLE in os.environ,
            on_gpu=any(param.is_cuda for param in trained),
            offloads=session.gradients.offloads,
            overlaps=session.is_paged or bool(session.overlapped_models),
            steps_in_backward=options.step_in_backward,
            ranks=rank_count(),
            slices=session.process_group is not None,
            fsdp=any(map(is_dtensor, trained)),
            wastes_fp32=2 * _count(_in_fp32(in_bf16)) > _count(in_bf16),
            has_int8=options.moments == "int8",
            threads=threads,
            cores=len(os.sched_getaffinity(0)) // local_ranks if is_limited else threads,
        )

    def _announce(self, optimizer: Any, stats: dict[str, Any]) -> None:
        self._speaks = is_first_rank()
        setup = self._setup = self._setup_of(optimizer, stats["threads"])
        session, trained = optimizer._session, _trained(optimizer)
        pagers = pagers_of(trained)
        stage = 3 if setup.fsdp else 1 + setup.offloads if setup.slices else 0
        features = {
            session.gradients.name if setup.offloads else "default": True,
            "overlap_forward": bool(session.overlapped_models),
            "paged": bool(pagers),
            f"ZeRO-{stage}": bool(stage),
        }
        paged = [pager.stats() for pager in pagers]
        host = stats["host_bytes"] + sum(x["host_bytes"] + x["activation_bytes"] for x in paged)
        each = f" on each of {setup.ranks} ranks" * (setup.ranks > 1)
        saved = _size(_gpu_bytes_saved(optimizer)) if setup.on_gpu else "none, as no GPU is used"
        self._say(
            f"{self._describe(optimizer)}. Mode: {', '.join(filter(features.get, features))}. "
            f"Host memory: {_size(host)}{each}. GPU memory saved: {saved}"
        )
        if not any(map(paged_weight_of, trained)):  # or the engine counts their waits itself
            self._pagers = list(map(weakref.ref, pagers))
        if setup.wastes_fp32:
            trainer = next((name for name in _TRAINERS if name in sys.modules), "")
            fp32 = _in_fp32(_under_autocast(optimizer, torch.bfloat16))
            is_trained = 2 * _count(x for x in fp32 if x.requires_grad) > _count(fp32)
            self._say(advice.for_fp32(setup, trainer, is_trained))
            self._setup = dataclasses.replace(setup, wastes_fp32=is_trained)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        # torch runs its hooks around a subclass's step(), and again around the one that it calls.
        step = (id(optimizer._session), optimizer._session.step_count)
        if step == self._last_step or not optimizer._session.step_count:
            return
        stats, self._last_step = optimizer.stats(), step
        self._steps += 1
        if self._steps == 1:
            with outside_autograd():
                self._announce(optimizer, stats)
        now, pagers = time.perf_counter(), filter(None, (pager() for pager in self._pagers))
        total = sum(pager._total_waited_seconds() for pager in pagers)
        seconds, for_weights = now - self._step_ended, total - self._pager_waited
        self._step_ended, self._pager_waited = now, total
        if self._steps == 1:
            return
        waited, bound = stats["waited_seconds"], stats["bound"]
        # A worker may take the caller's core before the caller has begun to wait.
        if not (self._setup.on_gpu or self._setup.overlaps):
            waited = max(waited, stats["engine_seconds"])
            bound = "cores" if bound == "none" and waited > _NEGLIGIBLE * seconds else bound
        if for_weights > max(waited, _NEGLIGIBLE * seconds):
            bound = "link"
        self._note(Iteration(seconds, min(seconds, waited + for_weights), bound))

    def _note(self, iteration: Iteration) -> None:
        self._unlogged["steps"] += 1
        self._unlogged["seconds"] += iteration.seconds
        self._unlogged["waited"] += iteration.waited_seconds
        if iteration.bound != "none":
            self._unlogged[f"on_{iteration.bound}"] += iteration.waited_seconds
        if not self._has_verdict:
            self._judged = [*self._judged, iteration][-_JUDGED_STEPS:]
        if self._steps == _WARM_UP_STEPS + _JUDGED_STEPS:
            self._give_verdict()

    def _take_median(self) -> Iteration:
        """The median, since an iteration may also evaluate, compile or save."""
        judged, self._judged, self._has_verdict = self._judged, [], True
        return sorted(judged, key=lambda iteration: iteration.share)[len(judged) // 2]

    def _give_verdict(self) -> None:
        """It speaks too for the other optimizers that have stepped in the same iterations."""
        if not self._judged:
            return
        began = self._step_ended - sum(iteration.seconds for iteration in self._judged)
        others = [x for x in _reports.values() if x is not self and x._step_ended > began]
        medians = [report._take_median() for report in (self, *others) if report._judged]
        share, seconds = sum(median.share for median in medians), medians[0].seconds
        bound = max(medians, key=lambda median: median.share).bound
        self._say(advice.verdict(self._setup, share * seconds, seconds, bound))

    def take_figures(self) -> dict[str, float]:
        """Of the iterations since the last call."""
        sums, self._unlogged = self._unlogged, defaultdict(float)
        if not sums:
            return {}
        steps, seconds, waited = (sums.pop(key) for key in ("steps", "seconds", "waited"))
        figures = {"seconds": waited / steps, "share": waited / seconds}
        figures |= {key: value / seconds for key, value in sums.items()}
        return {f"offstep/waited_{key}": value for key, value in figures.items()}

    def finish(self) -> None:
        """Says what a short run has left unsaid."""
        if self._steps == 0:
            self._say(f"{self._subject}, which has finished no step")
        if isinstance(getattr(sys, "last_value", None), torch.cuda.OutOfMemoryError):
            is_paged = bool(self.given.get("page") or self.given.get("page_activations"))
            optimizer, flags = self._optimizer(), ledger.OPTIONS_VARIABLE in os.environ
            is_paged |= optimizer is not None and optimizer._session.is_paged
            self._say(advice.after_running_out(advice.Setup(has_flags=flags), is_paged))
        self._give_verdict()
        self.cancel()

    def cancel(self) -> None:
        self._step_hook.remove()
        self._finalizer.detach()
        atexit.unregister(self.finish)


_reports: weakref.WeakKeyDictionary[Any, Report] = weakref.WeakKeyDictionary()


def start(optimizer: Any, name: str, given: dict[str, Any], in_framework: bool = False) -> None:
    """`name` is that of the class that the script asked for, and `given` has the user's options."""
    ledger.note(ledger.TOOK_OVER)
    if optimizer not in _reports:
        _reports[optimizer] = Report(optimizer, name, given)
    _reports[optimizer].given, _reports[optimizer].in_framework = given, in_framework


def cancel(optimizer: Any) -> None:
    if report := _reports.pop(optimizer, None):
        report.cancel()


def figures_of(optimizers: list[Any]) -> dict[str, float]:
    """For a trainer's log. Several optimizers share an iteration, so their waits add up."""
    figures: dict[str, float] = {}
    for report in filter(None, map(_reports.get, optimizers)):
        for key, value in report.take_figures().items():
            figures[key] = figures.get(key, 0) + value
    return figures
