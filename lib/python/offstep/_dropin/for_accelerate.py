"""Hugging Face Accelerate."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from offstep._dist.groups import rank_count
from offstep._dropin import roll_call, routing
from offstep._dropin.adopt import adopt, params_of, stand_in_for_ddp, unwrapped
from offstep._dropin.report import note_model
from offstep._optim.base import HostOptimizer
from offstep._torch.dtensor import is_dtensor


@contextlib.contextmanager
def saving(optimizers: list[Any], caller: str, is_writer: bool) -> Iterator[Callable[[str], None]]:
    """Yields what saves our optimizers in a folder. For each of those, the module `caller` then
    saves a marker, and under FSDP nothing."""
    module, ours = sys.modules[caller], routing.ours_among(optimizers)
    in_folders = {index: x for index, x in ours.items() if routing.uses_folder(x)}

    def unless_ours(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        if unwrapped(arguments[2]) not in in_folders.values():
            original(*arguments, **options)

    def save(folder: str) -> None:
        for index, optimizer in in_folders.items():
            routing.save(optimizer, routing.folder_in(folder, index), is_writer)

    states = {x: routing.marker(routing.folder_in("", i).name) for i, x in in_folders.items()}
    for optimizer in ours.values():
        if optimizer not in states and optimizer._session.process_group is not None:
            states[optimizer] = routing.whole_state_dict(optimizer, is_writer)
    with contextlib.ExitStack() as stack:
        skipping = functools.partial(unless_ours, module.save_fsdp_optimizer)
        stack.enter_context(routing.replaced(module, "save_fsdp_optimizer", skipping))
        for optimizer, state in states.items():
            stack.enter_context(routing.replaced(optimizer, "state_dict", state.copy))
        yield save


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.grad is not None}


def refusal_of(accelerator: Any) -> str | None:
    kind = accelerator.distributed_type.name
    if kind == "FSDP" and getattr(accelerator, "is_fsdp2", False):
        return None
    name = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron", "XLA": "XLA", "FSDP": "FSDP1"}
    return f"{name[kind]} has an optimizer of its own" if kind in name else None


class Accelerator(routing.Attached):
    """Makes an Accelerator adopt the optimizers that it prepares, and save them with save()."""

    _optimizers: list[Any]

    def _leaves_out_ddp(self: Any) -> bool:
        if reason := refusal_of(self):
            raise ValueError(f"offstep: {reason}. Use DDP, or FSDP2")
        return bool(self._offstep.shard and not self.is_fsdp2 and rank_count() > 1)

    def prepare_model(
        self: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        stands_in = self._leaves_out_ddp() and not evaluation_mode
        stands_in = stands_in and not any(map(is_dtensor, model.parameters()))
        model = super().prepare_model(model, device_placement, evaluation_mode or stands_in)  # type: ignore[misc]
        if stands_in:
            stand_in_for_ddp(model)
        note_model(model, {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.mixed_precision))
        return model

    def prepare_optimizer(self: Any, optimizer: Any, device_placement: Any = None) -> Any:
        if ours := adopt(optimizer, self._offstep, self._leaves_out_ddp()):
            device_placement = False  # or its state would pass through the GPU
            if self.is_fsdp2:  # which may shard the parameters only after this
                roll_call.prepare(dist.group.WORLD, params_of(ours))
        return super().prepare_optimizer(optimizer, device_placement)  # type: ignore[misc]

    def _ours(self: Any) -> dict[int, HostOptimizer]:
        return routing.ours_among(self._optimizers)

    @contextlib.contextmanager
    def no_sync(self: Any, model: Any) -> Iterator[None]:
        # Without sync, FSDP2 keeps whole gradients on the GPU.
        syncs = self.is_fsdp2 and self._ours()
        theirs = contextlib.nullcontext() if syncs else super().no_sync(model)  # type: ignore[misc]
        with theirs, routing.accumulating(self._optimizers):
            yield

    def backward(self: Any, *arguments: Any, **options: Any) -> Any:
        with routing.accumulating([] if self.sync_gradients else self._optimizers):
            return super().backward(*arguments, **options)  # type: ignore[misc]

    def clip_grad_norm_(self: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """With running clipping, this gives the limit for the steps that follow."""
        if running := routing.with_running_clipping(self._optimizers):
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            given = _with_gradients(parameters)
            for optimizer in running:
                own = _with_gradients(params_of(optimizer))
                if own == given and norm_type == 2:
                    return optimizer.clip_grad_norm_(max_norm)
                if own & given and max_norm < math.inf:
                    raise ValueError(
                        'offstep: clipping="running" clips the 2-norm of all the parameters of one '
                        "optimizer, and this call asks for another norm, or for other parameters. "
                        "Use offload_gradients=True"
                    )
        return super().clip_grad_norm_(parameters, max_norm, norm_type)  # type: ignore[misc]

    def log(self: Any, values: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        figures = routing.figures_for_log(self._optimizers)
        return super().log({**values, **figures}, *arguments, **options)  # type: ignore[misc]

    def save_state(self: Any, *arguments: Any, **options: Any) -> Any:
        routing.require_all_ranks(self._optimizers, "save_state")
        on_each = self.project_configuration.save_on_each_node
        is_writer = self.is_local_main_process if on_each else self.is_main_process
        for optimizer in self._ours().values():
            optimizer.wait()  # the weights are saved next
        with (
            saving(self._optimizers, "accelerate.accelerator", is_writer) as save,
            self.register_save_state_pre_hook(lambda models, weights, folder: save(folder)),
        ):
            return super().save_state(*arguments, **options)  # type: ignore[misc]

    def load_state(self: Any, *arguments: Any, **options: Any) -> Any:
        routing.require_all_ranks(self._optimizers, "load_state")
        module = sys.modules["accelerate.accelerator"]
        load_fsdp_optimizer = module.load_fsdp_optimizer

        def under_fsdp(*given: Any) -> None:
            folder, index = given[4:6]
            if index in self._ours() and routing.is_ours_under_fsdp(folder, index):
                routing.load_folder(self._ours()[index], routing.folder_in(folder, index))
            else:
                load_fsdp_optimizer(*given)

        def load_ours(models: Any, folder: str) -> None:
            for index, optimizer in self._ours().items():
                load = functools.partial(routing.load, optimizer, routing.folder_in(folder, index))
                stack.enter_context(routing.loading_with(optimizer, load))

        for optimizer in self._ours().values():
            optimizer.wait()  # or a step in flight would overwrite the loaded weights
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.register_load_state_pre_hook(load_ours))  # type: ignore[attr-defined]
            stack.enter_context(routing.replaced(module, "load_fsdp_optimizer", under_fsdp))
            return super().load_state(*arguments, **{"map_location": "cpu", **options})  # type: ignore[misc]
