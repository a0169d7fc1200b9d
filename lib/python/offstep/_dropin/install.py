"""offstep.install: every torch.optim.AdamW that is made from then on is offstep's."""

import abc
import atexit
import dataclasses
import functools
import multiprocessing.spawn
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from _offstep_launch import ledger
from _offstep_launch.imports import when_imported
from offstep._classes.wrapped import making_optimizer
from offstep._dist.groups import find_ddp, is_first_rank, rank_count
from offstep._dropin import left_alone, report
from offstep._dropin.adopt import apply, is_adopted, on_first_forward, params_of, take_over
from offstep._dropin.attach import attach_with, refusal_of
from offstep._dropin.constructors import after_each_constructor, note_other_optimizers
from offstep._dropin.convert import name_of
from offstep._dropin.imports import LIGHTNING
from offstep._dropin.paging import load_on_the_cpu, page_on_moving
from offstep._dropin.settings import Settings, warn_of_changes
from offstep._gradients.hooks import weakly
from offstep._optim import adamw, offloaded
from offstep._optim.base import HostOptimizer
from offstep._options import DROP_IN_OPTIONS, Options
from offstep._params.index import TORCH_ADAMW
from offstep._torch.dtensor import is_dtensor
from offstep._torch.optim import set_unscales_in_step

_OUR_ARGUMENTS = {*DROP_IN_OPTIONS, "process_group", "reduce_gradients"}


class _Installation:
    """What install() has set up in this process."""

    settings: Settings | None = None
    is_child = False  # of a process that will warn if nothing was taken over


def _settings() -> Settings:
    assert _Installation.settings
    return _Installation.settings


def installed_options() -> dict[str, Any]:
    return _Installation.settings.given if _Installation.settings else {}


def _listed(params: Any) -> Any:
    """Lets them be read twice. torch refuses a set and a bare tensor, which therefore stay."""
    if isinstance(params, Iterator):
        params = list(params)
    for group in params if isinstance(params, list | tuple) else ():
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return params


def _tensors_in(params: Any) -> Iterator[Tensor]:
    if isinstance(params, Tensor):
        yield params
    elif isinstance(params, dict):
        yield from _tensors_in(params.get("params"))
    elif isinstance(params, list | tuple):
        for item in params:
            yield from _tensors_in(item)


class _StandsForTorchs(abc.ABCMeta):
    """An optimizer that was left alone is still an instance of torch.optim.AdamW."""

    def __instancecheck__(cls, instance: Any) -> bool:
        is_torchs = cls is AdamW and isinstance(instance, TORCH_ADAMW)
        return is_torchs or super().__instancecheck__(instance)


class _Installed(HostOptimizer):
    """Applies the settings of install() to an optimizer that no framework may ever adopt."""

    def _begin(self, name: str, original: type | None) -> None:
        """`original` is the class that it can go back to, if any."""
        settings = _settings()
        self._apply(self._options, self._session.process_group)
        # The script may yet wrap or shard its model, or a framework take charge. Compiled code runs
        # no forward hook, so the first gradient is watched for as well.
        self._settled = False
        self._hooks = [
            on_first_forward(self, _Installed._before_forward),  # type: ignore[arg-type]
            self.register_step_pre_hook(lambda optimizer, *_: optimizer._settle()),  # type: ignore[attr-defined]
        ]
        trained = [param for param in params_of(self) if param.requires_grad and settings.shard]
        self._watches = [param.register_hook(weakly(self._settle)) for param in trained]
        if original:
            left_alone.Process.returnable[self] = original
        report.start(self, name, settings.given)

    def _stop_watching(self) -> None:
        for hook in (*vars(self).pop("_hooks"), *vars(self).pop("_watches")):
            hook.remove()

    def _apply(self, options: Options, group: Any, zero2: bool = False) -> None:
        apply(self, _settings(), options, group, zero2)

    def _before_forward(self, model: torch.nn.Module) -> None:
        self._settle()
        kinds = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
        report.note_model(model, next(map(torch.get_autocast_dtype, kinds), None))
        if _settings().overlap_forward and not is_adopted(self):
            self.overlap_forward(model)

    def _settle(self, *_: Any) -> None:
        while self._watches:
            self._watches.pop().remove()
        if self._settled or is_adopted(self):
            return
        self._settled = True
        params, options = list(params_of(self)), self._options
        has_stage = self._session.process_group is not None or any(map(is_dtensor, params))
        if has_stage or not _settings().shard or rank_count() == 1:
            return
        self._before_guess = (options, None)
        if (ddp := find_ddp(params)) is None:
            self._apply(options, None, zero2=True)
        elif not self._session.gradients.offloads:  # or the first backward refuses DDP
            self._restart(dataclasses.replace(options, reduce_gradients=False), ddp.process_group)


class AdamW(_Installed, adamw.AdamW, metaclass=_StandsForTorchs):
    """What torch.optim.AdamW is after offstep.install()."""

    def __init__(self, params: Iterable[Any], *arguments: Any, **options: Any) -> None:
        params = _listed(params)
        is_plain = type(self) is AdamW and options.keys().isdisjoint(_OUR_ARGUMENTS)
        reason = left_alone.Process.reason or left_alone.reason_in([options], _tensors_in(params))
        if reason and is_plain:
            left_alone.leave("torch.optim.AdamW", reason, list(_tensors_in(params)))
            self.__class__ = TORCH_ADAMW  # type: ignore[assignment]
            with making_optimizer():
                self.__init__(params, *arguments, **options)  # type: ignore[misc]
            return
        super().__init__(params, *arguments, **options)
        set_unscales_in_step(self, bool(options.get("fused")))  # as torch's has it
        # apply() cannot tell a default that the script has spelled out.
        spelled = {
            k: v for k, v in options.items() if v == getattr(Options, k, 0) and v is not None
        }
        warn_of_changes(spelled, _settings().given)
        self._begin("torch.optim.AdamW", TORCH_ADAMW if is_plain else None)


class Offloaded(_Installed, offloaded.Offloaded):
    """What any other optimizer becomes, with any_optimizer."""


def _attach_in(class_name: str, method: str, after: bool = False) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        kind = getattr(module, class_name)
        original = getattr(kind, method)

        def attach(target: Any) -> None:
            own = getattr(target, "_offstep", None)  # from the script's attach(), which is later
            if not own and (reason := refusal_of(target)):
                left_alone.stand_down(reason)
            else:
                attach_with(target, _settings().then(own) if own else _settings())

        @functools.wraps(original)
        def attaching(self: Any, *arguments: Any, **options: Any) -> Any:
            if not after:
                attach(self)
            result = original(self, *arguments, **options)
            if after:
                attach(self)
            return result

        setattr(kind, method, attaching)

    return patch


def _stand_down_for_deepspeed(deepspeed: Any) -> None:
    if original := getattr(deepspeed, "initialize", None):

        @functools.wraps(original)
        def initialize(*arguments: Any, **options: Any) -> Any:
            left_alone.stand_down("DeepSpeed has an optimizer of its own")
            return original(*arguments, **options)

        deepspeed.initialize = initialize


def _take_over_other(optimizer: Any) -> None:
    kind, name = type(optimizer), name_of(optimizer)
    if not left_alone.Process.reason and take_over(optimizer, _settings(), AdamW, Offloaded):
        optimizer._begin(name, kind)


class _InstallsWhenUnpickled:
    """Travels to a spawned process, and calls install() there."""

    def __reduce__(self) -> Any:
        return install_as_child, (_settings().given, ledger.folders)


def install_as_child(options: dict[str, Any], ledger_folders: list[str]) -> None:
    _Installation.is_child = True
    ledger.folders[:] = ledger_folders
    install(**options)


def _reach_spawned_processes() -> None:
    """They start from a new interpreter, and would train with torch's own optimizer."""
    original = multiprocessing.spawn.get_preparation_data

    def with_offstep(name: str) -> dict[str, Any]:
        if not ledger.folders:
            ledger.begin()
        return {**original(name), "offstep": _InstallsWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = with_offstep


def _at_exit(pid: int) -> None:
    if os.getpid() == pid:
        speaks = is_first_rank() and not _Installation.is_child
        ledger.end(ledger.own_folder, _settings().page, speaks)


def _announce_paging(model: torch.nn.Module) -> None:
    ledger.note(ledger.PAGED)
    count = sum(param.numel() for param in model.parameters())
    if is_first_rank():
        ledger.say(f"paging the weights of {type(model).__name__}, which has {count:,} parameters")


@functools.cache
def _start_paging() -> None:
    page_on_moving(lambda: _settings().page_activations, _announce_paging)
    when_imported("transformers.modeling_utils", load_on_the_cpu)


def install(**options: Any) -> None:
    """Replaces torch.optim.AdamW, and attaches to every Trainer and Accelerator from now on.

    Takes the options of attach(), and `page` and `page_activations`, with which moving a model to a
    GPU pages it. With `any_optimizer`, it takes over optimizers of other classes too. Call it
    before the script imports AdamW by name.
    """
    settings = Settings(options, takes_all=False)
    if settings.page:
        _start_paging()
    if settings.any_optimizer:
        after_each_constructor(_take_over_other)
    earlier = _Installation.settings
    _Installation.settings = earlier.then(settings) if earlier else settings
    left_alone.Process.options = [name for name, value in installed_options().items() if value]
    if earlier:
        return
    for module in (torch.optim, sys.modules["torch.optim.adamw"]):
        module.AdamW = AdamW  # type: ignore[attr-defined]
    when_imported("accelerate.accelerator", _attach_in("Accelerator", "__init__", after=True))
    when_imported("transformers.trainer", _attach_in("Trainer", "train"))
    for package in LIGHTNING:
        when_imported(f"{package}.trainer.trainer", _attach_in("Trainer", "_run"))
    when_imported("deepspeed", _stand_down_for_deepspeed)
    note_other_optimizers()
    _reach_spawned_processes()
    atexit.register(_at_exit, os.getpid())
