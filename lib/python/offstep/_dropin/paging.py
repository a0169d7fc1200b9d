"""For install(page=True): moving a model to a GPU pages it instead."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offstep._dropin.left_alone import Process
from offstep._paging.moving import to_be_paged
from offstep._paging.pager import has_pager, page
from offstep._paging.tensor import paged_weight_of
from offstep._torch.modules import CONVERT

_FEWEST_WEIGHTS = 4  # fewer, such as an adapter's, would all stay on the device anyway
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def _is_worth_paging(module: nn.Module) -> bool:
    weights = to_be_paged(module).values()
    on_cpu = all(weight.is_cpu and not paged_weight_of(weight) for weight in weights)
    return on_cpu and len(weights) >= _FEWEST_WEIGHTS and not has_pager(module)


def page_on_moving(parks: Callable[[], bool], announce: Callable[[nn.Module], None]) -> None:
    original, thread = getattr(nn.Module, CONVERT), threading.local()

    def convert(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if getattr(thread, "is_inside", False):
            return original(module, fn, recurse)
        try:
            thread.is_inside = True
            if recurse and not Process.reason and _is_worth_paging(module):
                target = fn(torch.empty(0, device="cpu")).device
                if target.type == "cuda":
                    page(module, target, activations=parks())
                    announce(module)
            return original(module, fn, recurse)
        finally:
            thread.is_inside = False

    setattr(nn.Module, CONVERT, convert)


def _one_gpu_in(device_map: Any) -> torch.device | None:
    """A map that spreads the model by hand, or names no GPU, is left as it is."""
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(places) != 1 or not torch.cuda.is_available() or places & {None, "disk"}:
        return None
    (place,) = places
    device = torch.device("cuda" if place in _AUTOMATIC_MAPS else place)
    return device if device.type == "cuda" else None


def _is_quantized(kind: Any, name: Any, options: dict[str, Any]) -> bool:
    if any(map(options.get, ("quantization_config", "load_in_4bit", "load_in_8bit"))):
        return True
    if hasattr(config := options.get("config"), "to_dict"):
        return bool(getattr(config, "quantization_config", None))
    where = {key: value for key, value in options.items() if key in _HUB_OPTIONS}
    stored, _ = kind.config_class.get_config_dict(config or name, **where)
    return bool(stored.get("quantization_config"))


def load_on_the_cpu(modeling_utils: Any) -> None:
    """TRL and LLaMA-Factory have Transformers load a model straight onto the GPU, with a
    device_map. Such a model is loaded on the CPU instead, and then moved, which pages it."""
    original = modeling_utils.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(kind: Any, *arguments: Any, **options: Any) -> Any:
        name = arguments[0] if arguments else options.get("pretrained_model_name_or_path")
        device = None if Process.reason or not name else _one_gpu_in(options.get("device_map"))
        if device is None or _is_quantized(kind, name, options):
            return original(kind, *arguments, **options)
        loaded = original(kind, *arguments, **options | {"device_map": None})
        (loaded[0] if isinstance(loaded, tuple) else loaded).to(device)
        return loaded

    modeling_utils.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
