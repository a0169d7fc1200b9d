"""What a process group and a Join know about themselves, but do not publish."""

from typing import Any

import torch
import torch.distributed as dist


def device_types(group: Any) -> set[str]:
    return {device.type for device in group._device_types}


def describe_backend(group: Any, device: torch.device) -> tuple[bool, float]:
    """Whether gloo serves this device, and its timeout in seconds. Raises if nothing serves it."""
    backend = group._get_backend(device)
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    seconds = (timeout or dist.constants.default_pg_timeout).total_seconds()
    return "gloo" in type(backend).__name__.lower(), seconds


def is_first_in_join(joinable: Any) -> bool:
    return bool(joinable._join_config.is_first_joinable)


def finish_collective(boxed_work: Any) -> None:
    """For what a collective's operator returns. On a GPU, only the current stream waits."""
    dist.Work.unbox(boxed_work).wait()
