"""Transformers' Trainer. Its Accelerator adopts the optimizer, and leaves out DDP."""

import contextlib
import math
from pathlib import Path
from typing import Any

import torch

from offstep._dropin import routing
from offstep._dropin.adopt import unwrapped
from offstep._dropin.for_accelerate import Accelerator, saving
from offstep._optim.base import HostOptimizer
from offstep._options import Options
from offstep._paging.tensor import paged_weight_of
from offstep._params.index import TORCH_ADAMW


class Trainer(routing.Attached):
    """Makes a Trainer refuse settings that would train wrongly, and save and resume our state."""

    def _ours(self: Any) -> HostOptimizer | None:
        optimizer = unwrapped(self.optimizer)
        return optimizer if isinstance(optimizer, HostOptimizer) else None

    def create_optimizer(self: Any, *arguments: Any, **options: Any) -> Any:
        Accelerator.attach(self.accelerator, self._offstep)  # it may have been made again
        self.accelerator._leaves_out_ddp()
        optimizer, given = super().create_optimizer(*arguments, **options), self.args  # type: ignore[misc]
        settings, ours = self.accelerator._offstep, self._ours()
        if not (
            settings.takes_all or isinstance(unwrapped(optimizer), TORCH_ADAMW | HostOptimizer)
        ):
            return optimizer
        if given.max_grad_norm:
            wanted = settings.over(ours._options if ours else Options())
            wanted.require_clipping("max_grad_norm in the training arguments")
        if given.n_gpu > 1 and any(map(paged_weight_of, self.model.parameters())):
            raise ValueError(
                "offstep: the Trainer would copy this paged model to every GPU with DataParallel. "
                "Set CUDA_VISIBLE_DEVICES to one GPU"
            )
        if settings.shard and given.n_gpu > 1:
            raise ValueError(
                "offstep: shard=True needs a process for each GPU. Start with torchrun"
            )
        return optimizer

    def training_step(self: Any, *arguments: Any, **options: Any) -> Any:
        for optimizer in routing.with_running_clipping([self.optimizer]):
            optimizer._clip_running_to(self.args.max_grad_norm or math.inf)
        return super().training_step(*arguments, **options)  # type: ignore[misc]

    def log(self: Any, logs: dict[str, float], *arguments: Any, **options: Any) -> Any:
        if "loss" in logs:  # so it is not an evaluation's
            logs.update(routing.figures_for_log([self.optimizer]))
        return super().log(logs, *arguments, **options)  # type: ignore[misc]

    def _defer_fsdp_gradient_reduction(self: Any) -> Any:
        if self._ours():  # FSDP2 would keep whole gradients on the GPU
            return contextlib.nullcontext()
        return super()._defer_fsdp_gradient_reduction()  # type: ignore[misc]

    def _save_checkpoint(self: Any, *arguments: Any, **options: Any) -> Any:
        routing.require_all_ranks([self.optimizer], "_save_checkpoint")
        return super()._save_checkpoint(*arguments, **options)  # type: ignore[misc]

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        with saving([self.optimizer], "transformers.trainer", self.args.should_save) as save:
            save(output_dir)
            super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        optimizer, theirs = self._ours(), super()._load_optimizer_and_scheduler  # type: ignore[misc]
        if checkpoint is None or optimizer is None:
            theirs(checkpoint)
            return
        scheduler, whole = Path(checkpoint, "scheduler.pt"), Path(checkpoint, "optimizer.pt")
        if not (scheduler.is_file() and any(Path(checkpoint).glob("optimizer*"))):
            raise FileNotFoundError(
                f"offstep: {checkpoint} has no optimizer or scheduler state, so the run would go "
                "on with new ones. To start afresh from its weights, load them with from_pretrained"
            )
        if whole.is_file() and not self.is_fsdp_enabled:
            state = torch.load(whole, "cpu", weights_only=True, mmap=True)
            routing.load(optimizer, routing.folder_in(checkpoint), state)
        elif routing.is_ours_under_fsdp(checkpoint, 0):
            routing.load_folder(optimizer, routing.folder_in(checkpoint))
        else:
            theirs(checkpoint)
        self.lr_scheduler.load_state_dict(torch.load(scheduler, "cpu", weights_only=True))
