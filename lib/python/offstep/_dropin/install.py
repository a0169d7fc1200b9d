"""offstep.install: every torch.optim.AdamW that is made from then on is offstep's."""

import atexit
import dataclasses
import functools
import multiprocessing.spawn
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from offstep._dist.groups import find_ddp
from offstep._dropin.adopt import apply, is_adopted, on_first_forward, params_of, rank_count
from offstep._dropin.attach import attach_with
from offstep._dropin.imports import LIGHTNING, when_imported
from offstep._dropin.paging import page_on_moving
from offstep._dropin.settings import Settings, warn_of_changes
from offstep._gradients.hooks import weakly
from offstep._optim import adamw
from offstep._options import Options
from offstep._torch.dtensor import is_dtensor
from offstep._torch.optim import set_unscales_in_step


class _Installation:
    """What install() has set up in this process."""

    settings: Settings | None = None
    taken = False
    has_paged = False
    # Spawned processes remove this file to say that they have taken an optimizer over.
    receipt: Path | None = None


def _settings() -> Settings:
    assert _Installation.settings
    return _Installation.settings


def _say(message: str) -> None:
    if (dist.get_rank() if rank_count() > 1 else int(os.environ.get("RANK", 0))) == 0:
        print(f"offstep: {message}", file=sys.stderr, flush=True)


class AdamW(adamw.AdamW):
    """What torch.optim.AdamW is after offstep.install()."""

    def __init__(self, params: Iterable[Any], *arguments: Any, **options: Any) -> None:
        settings = _settings()
        super().__init__(params, *arguments, **options)
        set_unscales_in_step(self, bool(options.get("fused")))  # as torch's has it
        # apply() cannot tell a default that the script has spelled out.
        spelled = {
            k: v for k, v in options.items() if v == getattr(Options, k, 0) and v is not None
        }
        warn_of_changes(spelled, settings.given)
        self._apply(self._options, self._session.process_group)
        # The script may yet wrap or shard its model, or a framework take charge. Compiled code runs
        # no forward hook, so the first gradient is watched for as well.
        self._settled = False
        on_first_forward(self, AdamW._before_forward)  # type: ignore[arg-type]
        self.register_step_pre_hook(lambda optimizer, *_: optimizer._settle())  # type: ignore[attr-defined]
        trained = [param for param in params_of(self) if param.requires_grad and settings.shard]
        self._watches = [param.register_hook(weakly(self._settle)) for param in trained]

        _Installation.taken = True
        if _Installation.receipt:
            _Installation.receipt.unlink(missing_ok=True)
        count = sum(param.numel() for param in params_of(self) if param.requires_grad)
        using = f", with {settings}" if settings.given else ""
        _say(f"took over torch.optim.AdamW for {count:,} parameters{using}")

    def _apply(self, options: Options, group: Any, zero2: bool = False) -> None:
        apply(self, _settings(), options, group, zero2)

    def _before_forward(self, model: torch.nn.Module) -> None:
        self._settle()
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


def _attach_in(class_name: str, method: str, after: bool = False) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        kind = getattr(module, class_name)
        original = getattr(kind, method)

        def attach(target: Any) -> None:
            own = getattr(target, "_offstep", None)  # from the script's attach(), which is later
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


class _InstallsWhenUnpickled:
    """Travels to a spawned process, and calls install() there."""

    def __reduce__(self) -> Any:
        return _install_in_child, (_settings().given, _Installation.receipt)


def _install_in_child(options: dict[str, Any], receipt: Path | None) -> None:
    install(**options)
    _Installation.receipt = receipt
    atexit.unregister(_warn_if_unused)
    atexit.unregister(_warn_if_nothing_was_paged)


def _reach_spawned_processes() -> None:
    """They start from a new interpreter, and would train with torch's own optimizer."""
    original = multiprocessing.spawn.get_preparation_data

    def with_offstep(name: str) -> dict[str, Any]:
        if not (_Installation.taken or _Installation.receipt):
            with tempfile.NamedTemporaryFile(prefix="offstep-", delete=False) as file:
                _Installation.receipt = Path(file.name)
        return {**original(name), "offstep": _InstallsWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = with_offstep


def _warn_if_unused() -> None:
    receipt = _Installation.receipt
    if not _Installation.taken and (receipt is None or receipt.exists()):
        _say("warning: took over nothing, because the script made no torch.optim.AdamW")
    if receipt:
        receipt.unlink(missing_ok=True)


def _announce_paging(model: torch.nn.Module) -> None:
    _Installation.has_paged = True
    count = sum(param.numel() for param in model.parameters())
    _say(f"paging the weights of {type(model).__name__}, which has {count:,} parameters")


def _warn_if_nothing_was_paged() -> None:
    if not (_Installation.has_paged or _Installation.receipt):
        _say("warning: paged nothing, because the script moved no model from the CPU to a GPU")


@functools.cache
def _start_paging() -> None:
    page_on_moving(lambda: _settings().page_activations, _announce_paging)
    atexit.register(_warn_if_nothing_was_paged)


def install(**options: Any) -> None:
    """Replaces torch.optim.AdamW, and attaches to every Trainer and Accelerator from now on.

    Takes the options of attach(), and `page` and `page_activations`, with which moving a model to a
    GPU pages it. Call it before the script imports AdamW by name.
    """
    settings = Settings(options, takes_all=False)
    if settings.page:
        _start_paging()
    if _Installation.settings:
        _Installation.settings = _Installation.settings.then(settings)
        return
    _Installation.settings = settings
    for module in (torch.optim, sys.modules["torch.optim.adamw"]):
        module.AdamW = AdamW  # type: ignore[attr-defined]
    when_imported("accelerate.accelerator", _attach_in("Accelerator", "__init__", after=True))
    when_imported("transformers.trainer", _attach_in("Trainer", "train"))
    for package in LIGHTNING:
        when_imported(f"{package}.trainer.trainer", _attach_in("Trainer", "_run"))
    _reach_spawned_processes()
    atexit.register(_warn_if_unused)
