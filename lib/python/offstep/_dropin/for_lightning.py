"""Lightning, through its Trainer's strategy."""

import copy
import functools
import multiprocessing
import os
import sys
import threading
from typing import Any

import torch
from torch import Tensor

from offstep._dist.groups import rank_count
from offstep._dropin import routing
from offstep._dropin.adopt import adopt, is_sharded, stand_in_for_ddp, unwrapped
from offstep._dropin.imports import is_lightnings
from offstep._dropin.lightning_folders import KEY, beside, find, folders, new_name
from offstep._dropin.report import note_model
from offstep._optim.base import HostOptimizer

_UNSUPPORTED = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy")
_PLUGINS = ("lightning.fabric.plugins", "lightning_fabric.plugins")
_MARKER = routing.marker("<the checkpoint's path>.offstep")


def _is_local(path: Any) -> bool:
    return "://" not in str(path)


def _writes_at_once(plugin: Any) -> bool:
    """Whether it saves with Lightning's plain method. Any other may write later."""
    function = getattr(plugin.save_checkpoint, "__func__", None)
    plain = [getattr(sys.modules.get(name), "TorchCheckpointIO", None) for name in _PLUGINS]
    return any(kind and function is kind.save_checkpoint for kind in plain)


def _snapshot(state_dict: dict[str, Any]) -> dict[str, Any]:
    """A copy in host memory, in which tied weights stay tied."""
    snapshot, copies = copy.copy(state_dict), dict[Any, Tensor]()
    for name, value in state_dict.items():
        if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
            key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
            if key not in copies:
                copies[key] = value.detach().to("cpu", copy=True)
            snapshot[name] = copies[key]
    return snapshot


def refusal_of(strategy: Any) -> str | None:
    if any(is_lightnings(strategy, "strategies", name) for name in _UNSUPPORTED):
        return f"{type(strategy).__name__} is not supported"
    return None


class Trainer(routing.Attached):
    """Makes a Trainer see that all ranks are saving, before the save's first collective."""

    def save_checkpoint(self: Any, *arguments: Any, **options: Any) -> None:
        routing.require_all_ranks(self.optimizers, "save_checkpoint")
        super().save_checkpoint(*arguments, **options)  # type: ignore[misc]


class LoggerConnector(routing.Attached):
    """Adds offstep's figures to what a Trainer gives its loggers in training."""

    def log_metrics(self: Any, metrics: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if self.trainer.training:
            metrics = {**metrics, **routing.figures_for_log(self.trainer.optimizers)}
        super().log_metrics(metrics, *arguments, **options)  # type: ignore[misc]


class Precision(routing.Attached):
    """Makes a precision plugin give its limit to running clipping, in place of clipping."""

    def clip_grad_by_norm(self: Any, optimizer: Any, clip_val: float) -> None:
        if running := routing.with_running_clipping([optimizer]):
            running[0]._clip_running_to(clip_val)
        else:
            super().clip_grad_by_norm(optimizer, clip_val)  # type: ignore[misc]


class Strategy(routing.Attached):
    """Makes a Lightning strategy adopt its optimizers, and save them beside its checkpoints."""

    _left_out_ddp = False

    def _ours(self: Any) -> dict[int, HostOptimizer]:
        return routing.ours_among(self.optimizers)

    def setup(self: Any, trainer: Any) -> None:
        if reason := refusal_of(self):
            raise ValueError(
                f"offstep: {reason}. Use DDPStrategy, or ModelParallelStrategy for FSDP2"
            )
        super().setup(trainer)  # type: ignore[misc]

    def configure_ddp(self: Any) -> None:
        self._left_out_ddp = self._offstep.shard and rank_count() > 1
        if self._left_out_ddp:
            stand_in_for_ddp(self.model)
        else:
            super().configure_ddp()  # type: ignore[misc]

    def setup_optimizers(self: Any, trainer: Any) -> None:
        super().setup_optimizers(trainer)  # type: ignore[misc]
        mixed = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
        note_model(self.lightning_module, mixed.get(trainer.precision))
        for optimizer in self.optimizers:
            if not is_lightnings(optimizer, "core.optimizer", "_MockOptimizer"):
                adopt(optimizer, self._offstep, self._left_out_ddp)
        if routing.with_running_clipping(self.optimizers):
            Precision.attach(self.precision_plugin, self._offstep)
        self._take_limit(trainer)

    def _take_limit(self: Any, trainer: Any) -> None:
        for optimizer in self._ours().values() if trainer.gradient_clip_val else ():
            optimizer._options.require_clipping("gradient_clip_val")
            if optimizer._options.clipping != "running":
                continue
            if trainer.gradient_clip_algorithm == "value":
                optimizer._options.require_all_gradients('gradient_clip_algorithm="value"')
            # A module's own method may leave steps unclipped. Precision hears what it asks for.
            method = type(self.lightning_module).configure_gradient_clipping
            if method.__qualname__.startswith("LightningModule."):
                optimizer._clip_running_to(trainer.gradient_clip_val)

    def backward(self: Any, *arguments: Any, **options: Any) -> Any:
        trainer = self.lightning_module.trainer
        self._take_limit(trainer)  # a callback may have changed it
        is_automatic = self.lightning_module.automatic_optimization
        accumulates = is_automatic and trainer.fit_loop._should_accumulate()
        with routing.accumulating(self.optimizers if accumulates else []):
            return super().backward(*arguments, **options)  # type: ignore[misc]

    def teardown(self: Any) -> None:
        for optimizer in self._ours().values():
            optimizer.wait()  # Lightning moves the weights to the CPU next
            if optimizer._session.gradients.offloads:  # or moving the model would copy them all out
                optimizer.zero_grad()
        plugin, has_reported = self.checkpoint_io, False
        teardown = plugin.teardown

        def noting_failure() -> None:
            nonlocal has_reported
            try:
                teardown()
            except Exception:
                has_reported = True  # a writer reports its failures once it has stopped
                raise

        try:
            with routing.replaced(plugin, "teardown", noting_failure):
                super().teardown()  # type: ignore[misc]
        finally:
            # A wrapper need not pass teardown() on, so its writer may still be at work.
            is_alone = threading.active_count() == 1 and not multiprocessing.active_children()
            self._watch_links()
            folders.finish(plugin, is_idle=has_reported or is_alone)

    def _watch_links(self: Any) -> None:
        """ModelCheckpoint puts its link in the place of an earlier run's file, and tells nobody."""
        trainer = getattr(self.lightning_module, "_trainer", None)
        for callback in trainer.checkpoint_callbacks if trainer and self.is_global_zero else ():
            if os.path.islink(path := getattr(callback, "last_model_path", "")):
                folders.watch(path, self.checkpoint_io, has_folder=False)

    def optimizer_state(self: Any, optimizer: Any) -> Any:
        if isinstance(ours := unwrapped(optimizer), HostOptimizer):
            ours.wait()  # the checkpoint holds views of the weights
        if not routing.uses_folder(ours):
            return super().optimizer_state(optimizer)  # type: ignore[misc]
        with routing.replaced(ours, "state_dict", _MARKER.copy):
            return optimizer.state_dict()  # a wrapper may add state of its own

    def _save_folders(self: Any, ours: dict[int, HostOptimizer], filepath: Any) -> tuple[Any, str]:
        name = new_name()
        if any(map(is_sharded, ours.values())):
            filepath, name = self.broadcast((filepath, name))
        for index, optimizer in ours.items():
            folder = routing.folder_in(beside(filepath) / name, index)
            routing.save(optimizer, folder, self.is_global_zero)
        return filepath, name

    def save_checkpoint(
        self: Any, checkpoint: Any, filepath: Any, *more: Any, **options: Any
    ) -> None:
        ours = self._ours() if "optimizer_states" in checkpoint else {}
        ours = {index: x for index, x in ours.items() if routing.uses_folder(x)}
        if not _is_local(filepath):
            for index in ours:
                state = super().optimizer_state(self.optimizers[index])  # type: ignore[misc]
                checkpoint["optimizer_states"][index] = state
            return super().save_checkpoint(checkpoint, filepath, *more, **options)  # type: ignore[misc, no-any-return]
        plugin, write = self.checkpoint_io, None
        try:
            if ours:
                filepath, checkpoint[KEY] = self._save_folders(ours, filepath)
            if ours and self.is_global_zero:
                write = folders.expect(filepath, checkpoint[KEY])
                if "state_dict" in checkpoint and not _writes_at_once(plugin):
                    # The weights must stay those of the step whose state is in the folder.
                    checkpoint["state_dict"] = _snapshot(checkpoint["state_dict"])
            super().save_checkpoint(checkpoint, filepath, *more, **options)  # type: ignore[misc]
        except BaseException:
            if write:
                write.is_obsolete = True
            raise
        finally:
            if self.is_global_zero:
                folders.watch(filepath, plugin, has_folder=bool(ours))
                folders.sweep()

    def remove_checkpoint(self: Any, filepath: Any) -> None:
        super().remove_checkpoint(filepath)  # type: ignore[misc]
        if self.is_global_zero and _is_local(filepath):
            folders.cancel(filepath, self.checkpoint_io)
            folders.sweep()

    def load_checkpoint(self: Any, path: Any, *more: Any, **options: Any) -> Any:
        self._resumed_from = path
        # This strategy loads its optimizers here, and through torch.distributed.checkpoint.
        if is_lightnings(self, "strategies", "ModelParallelStrategy") and self._ours():
            with routing.replaced(self, "_optimizers", []):
                checkpoint = super().load_checkpoint(path, *more, **options)  # type: ignore[misc]
            if KEY in checkpoint:
                for index, optimizer in enumerate(self.optimizers):
                    self._load_ours(unwrapped(optimizer), index, checkpoint, _MARKER)
                return checkpoint
        return super().load_checkpoint(path, *more, **options)  # type: ignore[misc]

    def _load_ours(
        self: Any, optimizer: HostOptimizer, index: int, checkpoint: Any, state: Any
    ) -> None:
        if "offstep" in state and KEY in checkpoint:
            folder = routing.folder_in(find(self._resumed_from, checkpoint[KEY]), index)
            routing.load_folder(optimizer, folder)
        else:
            optimizer.load_state_dict(state)

    def load_optimizer_state_dict(self: Any, checkpoint: Any) -> None:
        ours, states = self._ours(), checkpoint["optimizer_states"]
        if ours and len(states) < len(self.optimizers):
            raise ValueError(f"offstep: {self._resumed_from} has no optimizer state to resume from")
        for index, optimizer in ours.items():
            load = functools.partial(self._load_ours, optimizer, index, checkpoint)
            is_bare = states[index].keys() == _MARKER.keys()  # with nothing of a wrapper's
            with routing.loading_with(optimizer, load):
                (optimizer if is_bare else self.optimizers[index]).load_state_dict(states[index])
        # Lightning's own way would move all the state to the GPU.
        others = [index for index in range(len(states)) if index not in ours]
        with routing.replaced(self, "_optimizers", [self.optimizers[index] for index in others]):
            rest = {**checkpoint, "optimizer_states": [states[index] for index in others]}
            super().load_optimizer_state_dict(rest)  # type: ignore[misc]
