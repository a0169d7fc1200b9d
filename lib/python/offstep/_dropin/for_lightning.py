"""Lightning, through its Trainer's strategy."""

import os
import uuid
from pathlib import Path
from typing import Any

from offstep._dropin import routing
from offstep._dropin.adopt import adopt, rank_count, stand_in_for_ddp, unwrapped
from offstep._optim.adamw import AdamW

# A checkpoint names the folder that was saved with it. So its own write commits both, and a save
# that fails leaves the last one whole.
_KEY = "offstep_folder"


def _beside(checkpoint: Any) -> Path:
    return Path(f"{checkpoint}.offstep")


def _saves_beside(checkpoint: Any) -> list[Path]:
    """The oldest first."""
    return sorted(_beside(checkpoint).glob("[0-9a-f]" * 32), key=os.path.getmtime)


def _is_local(path: Any) -> bool:
    return "://" not in str(path)


class Strategy(routing.Attached):
    """Makes a Lightning strategy adopt its optimizers, and save them beside its checkpoints."""

    _left_out_ddp = False

    def _is_a(self, *names: str) -> bool:
        return any(kind.__name__ in names for kind in type(self).__mro__)

    def _ours(self: Any) -> dict[int, AdamW]:
        return routing.ours_among(self.optimizers)

    def setup(self: Any, trainer: Any) -> None:
        if self._is_a("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy"):
            raise ValueError(
                f"offstep: {type(self).__name__} is not supported. Use DDPStrategy, or "
                "ModelParallelStrategy for FSDP2"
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
        looks_ahead = trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1
        if self._ours() and self._offstep.options.step_in_backward and looks_ahead:
            raise ValueError(
                "offstep: step_in_backward allows neither gradient_clip_val nor "
                "accumulate_grad_batches. Use offload_gradients=True"
            )

    def teardown(self: Any) -> None:
        for optimizer in self._ours().values():
            optimizer.wait()  # Lightning moves the weights to the CPU next
            if optimizer._session.gradients.offloads:  # or moving the model would copy them all out
                optimizer.zero_grad()
        super().teardown()  # type: ignore[misc]

    def optimizer_state(self: Any, optimizer: Any) -> Any:
        if isinstance(ours := unwrapped(optimizer), AdamW):
            ours.wait()  # the checkpoint holds views of the weights
            return routing.marker("<the checkpoint's path>.offstep")
        return super().optimizer_state(optimizer)  # type: ignore[misc]

    def save_checkpoint(
        self: Any, checkpoint: Any, filepath: Any, *more: Any, **options: Any
    ) -> None:
        ours = self._ours() if "optimizer_states" in checkpoint else {}
        if ours and _is_local(filepath):
            filepath, checkpoint[_KEY] = self.broadcast((filepath, uuid.uuid4().hex))
        for index, optimizer in ours.items():
            if _KEY in checkpoint:
                folder = routing.folder_in(_beside(filepath) / checkpoint[_KEY], index)
                routing.save(optimizer, folder, self.is_global_zero)
            else:
                checkpoint["optimizer_states"][index] = super().optimizer_state(optimizer)  # type: ignore[misc]
        name = checkpoint.get(_KEY)
        super().save_checkpoint(checkpoint, filepath, *more, **options)  # type: ignore[misc]
        if name and self.is_global_zero:
            replaced = [save for save in _saves_beside(filepath) if save.name != name]
            is_written = "Async" not in type(self.checkpoint_io).__name__
            for save in replaced if is_written else replaced[:-1]:
                routing.remove_all_in(save)

    def remove_checkpoint(self: Any, filepath: Any) -> None:
        super().remove_checkpoint(filepath)  # type: ignore[misc]
        if self.is_global_zero and _is_local(filepath):
            for save in _saves_beside(filepath):
                routing.remove_all_in(save)
            routing.remove_all_in(_beside(filepath))

    def load_checkpoint(self: Any, path: Any, *more: Any, **options: Any) -> Any:
        self._resumed_from = path
        # This strategy loads its optimizers here, and through torch.distributed.checkpoint.
        if self._is_a("ModelParallelStrategy") and self._ours():
            with routing.replaced(self, "_optimizers", []):
                checkpoint = super().load_checkpoint(path, *more, **options)  # type: ignore[misc]
            if _KEY in checkpoint:
                for index, optimizer in enumerate(self.optimizers):
                    self._load_ours(unwrapped(optimizer), index, checkpoint)
                return checkpoint
        return super().load_checkpoint(path, *more, **options)  # type: ignore[misc]

    def _load_ours(self: Any, optimizer: AdamW, index: int, checkpoint: Any) -> None:
        places = (self._resumed_from, os.path.realpath(self._resumed_from))  # it may be a link
        saves = [_beside(place) / Path(checkpoint[_KEY]).name for place in places]
        optimizer.load(routing.folder_in(next(filter(Path.exists, saves), saves[0]), index))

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
