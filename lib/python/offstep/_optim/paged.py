"""What changes for an optimizer that holds parameters of a paged model."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from offstep._options import Options


def options_for_paging(options: Options, process_group: Any, trains_paged: bool) -> Options:
    """Gradients are offloaded, unless DistributedDataParallel may have to average them first."""
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    reduces = process_group is not None and options.reduce_gradients
    if options.step_in_backward or (has_ranks and not (reduces or trains_paged)):
        return options
    return dataclasses.replace(options, offload_gradients=True)


def refuse_ranks(paged: Iterable[tuple[str, Tensor]], process_group: Any) -> None:
    trained = (name for name, param in paged if param.requires_grad)
    if process_group is not None and (name := next(trained, None)):
        raise ValueError(
            f"offstep: {name} is paged, so an optimizer with a process_group cannot train it. Use "
            "FSDP2 with CPUOffloadPolicy in place of paging or, for LoRA, page the frozen model "
            "before you add the adapters"
        )
