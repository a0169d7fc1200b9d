"""Lightning, through its Trainer's strategy."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from offstep._adamw import AdamW
from offstep._dropin import routing
from offstep._dropin.adopt import adopt, rank_count, stand_in_for_ddp, unwrapped

# Kept in the first group, to tell whether a folder and its checkpoint were saved together.
_STEP = "lightning_global_step"


def _folder_beside(checkpoint: Any, index: int) -> Path:
    return routing.folder_in(f"{os.path.realpath(checkpoint)}.offstep", index)


def _is_local(path: Any) -> bool:
    return "://" not in str(path)


class Strategy(routing.Attached):
    _left_out_ddp = False

    def _is_a(self, *names: str) -> bool:
        return any(kind.__name__ in names for kind in type(self).__mro__)

    def _ours(self: Any) -> dict[int, AdamW]:
        inner = enumerate(map(unwrapped, self.optimizers))
        return {index: optimizer for index, optimizer in inner if isinstance(optimizer, AdamW)}

    def setup(self: Any, trainer: Any) -> None:
        if self._is_a("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy"):
            raise ValueError(
                f"offstep: {type(self).__name__} is not supported. Use DDPStrategy, or "
                "ModelParallelStrategy for FSDP2"
            )
        looks_ahead = trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1
        if self._offstep.options.step_in_backward and looks_ahead:
            raise ValueError(
                "offstep: step_in_backward allows neither gradient_clip_val nor "
                "accumulate_grad_batches. Use offload_gradients=True"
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
        for optimizer in self.optimizers:
            if type(optimizer).__name__ != "_MockOptimizer":
                adopt(optimizer, self._offstep, self._left_out_ddp)

    def teardown(self: Any) -> None:
        for optimizer in self._ours().values():
            optimizer.wait()
            if optimizer._options.offloads:  # or moving the model would copy them all out
                optimizer.zero_grad()
        super().teardown()  # type: ignore[misc]

    def optimizer_state(self: Any, optimizer: Any) -> Any:
        if isinstance(ours := unwrapped(optimizer), AdamW):
            ours.wait()
            return routing.marker("<the checkpoint's path>.offstep")
        return super().optimizer_state(optimizer)  # type: ignore[misc]

    def save_checkpoint(
        self: Any, checkpoint: Any, filepath: Any, *more: Any, **options: Any
    ) -> None:
        for index, optimizer in self._ours().items() if "optimizer_states" in checkpoint else ():
            if not _is_local(filepath):
                checkpoint["optimizer_states"][index] = super().optimizer_state(optimizer)  # type: ignore[misc]
                continue
            optimizer.param_groups[0][_STEP] = checkpoint["global_step"]
            try:
                folder = _folder_beside(self.broadcast(filepath), index)
                routing.save(optimizer, folder, self.is_global_zero)
            finally:
                del optimizer.param_groups[0][_STEP]
        super().save_checkpoint(checkpoint, filepath, *more, **options)  # type: ignore[misc]

    def remove_checkpoint(self: Any, filepath: Any) -> None:
        if self.is_global_zero and _is_local(filepath) and not os.path.islink(filepath):
            for index in self._ours():
                routing.remove(_folder_beside(filepath, index))
            routing.remove(_folder_beside(filepath, 0).parent)
        super().remove_checkpoint(filepath)  # type: ignore[misc]

    def load_checkpoint(self: Any, path: Any, *more: Any, **options: Any) -> Any:
        self._resumed_from = path
        # This strategy loads its optimizers here, and through torch.distributed.checkpoint.
        if not (self._is_a("ModelParallelStrategy") and _folder_beside(path, 0).exists()):
            return super().load_checkpoint(path, *more, **options)  # type: ignore[misc]
        with routing.replaced(self, "_optimizers", []):
            checkpoint = super().load_checkpoint(path, *more, **options)  # type: ignore[misc]
        for index, optimizer in enumerate(self.optimizers):
            self._load_ours(unwrapped(optimizer), index, checkpoint)
        return checkpoint

    def _load_ours(self, optimizer: AdamW, index: int, checkpoint: Any) -> None:
        folder = _folder_beside(self._resumed_from, index)  # type: ignore[attr-defined]
        optimizer.load(folder)
        step = optimizer.param_groups[0].pop(_STEP, None)
        if step != checkpoint["global_step"]:
            raise ValueError(
                f"offstep: {folder} is from step {step}, but its checkpoint is from step "
                f"{checkpoint['global_step']}. A save was cut short; resume from an earlier one"
            )

    def load_optimizer_state_dict(self: Any, checkpoint: Any) -> None:
        ours, states = self._ours(), checkpoint["optimizer_states"]
        if ours and len(states) < len(self.optimizers):
            raise ValueError(f"offstep: {self._resumed_from} has no optimizer state to resume from")
        for index, optimizer in ours.items():
            if "offstep" in states[index]:
                self._load_ours(optimizer, index, checkpoint)
            else:
                optimizer.load_state_dict(states[index])
        # Lightning's own way would move all the state to the GPU.
        others = [index for index in range(len(states)) if index not in ours]
        with routing.replaced(self, "_optimizers", [self.optimizers[index] for index in others]):
            rest = {**checkpoint, "optimizer_states": [states[index] for index in others]}
            super().load_optimizer_state_dict(rest)  # type: ignore[misc]
