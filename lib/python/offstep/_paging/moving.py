"""Moves a model's weights into paging, and out of it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from offstep._native import abi
from offstep._paging import host_memory
from offstep._paging.store import (
    SMALL_ELEMENTS,
    PagedWeight,
    WeightStore,
    room_for_bytes,
    too_small,
)
from offstep._paging.tensor import (
    PagedTensor,
    copied_into,
    has_other_views,
    lent_view,
    paged_weight_of,
    start_paging,
    stop_paging,
)
from offstep._torch.holders import is_viewed_elsewhere
from offstep._torch.identity import is_held_by_cpp
from offstep._torch.modules import add_state_dict_hook, convert, own_parameters

_TRIM_BYTES = 16 << 20


def to_be_paged(model: nn.Module) -> dict[str, Tensor]:
    """cuDNN needs all the weights of a recurrent module in one piece of device memory."""
    recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    staying = {id(param) for module in recurrent for param in module.parameters()}
    named = model.named_parameters()
    return {name: x for name, x in named if x.numel() >= SMALL_ELEMENTS and id(x) not in staying}


def require_pageable(model: nn.Module, given_bytes: int | None) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if paged_weight_of(tensor):
            raise ValueError(f"offstep: {name} is paged already. Call close() on its pager first")
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"offstep: {name} has no shape yet. Run the model once before paging")
        if tensor.is_meta:
            raise ValueError(
                f"offstep: {name} is on the meta device, so it has no values to page. Load the "
                "model on the CPU, with no device_map"
            )
    paged = to_be_paged(model)
    for name, param in paged.items():
        param.detach()  # which waits for an overlapped step, and so ends its guard
        if (
            type(param) is not nn.Parameter
            or param.layout is not torch.strided
            or param.is_quantized
        ):
            kind = (
                type(param).__name__ if type(param) is not nn.Parameter else "sparse or quantized"
            )
            raise TypeError(
                f"offstep: {name} cannot be paged, since it is {kind} and not an ordinary "
                "nn.Parameter. Load the model without quantization or sharding"
            )
        if given_bytes is not None and room_for_bytes(param.nbytes) > given_bytes:
            largest = max(paged, key=lambda key: paged[key].nbytes)
            raise too_small(given_bytes, room_for_bytes(paged[largest].nbytes), largest)
    _require_disjoint(paged)


def require_unheld(model: nn.Module) -> None:
    for module in model.modules():  # weight_norm and prune make these anew for each forward
        for key, _ in module.named_parameters(recurse=False):
            made = key.removesuffix("_orig").removesuffix("_v")
            if isinstance(vars(module).get(made), Tensor):
                vars(module)[made] = vars(module)[made].detach()
    for name, param in to_be_paged(model).items():
        if is_held_by_cpp(param):
            raise ValueError(
                f"offstep: {name} cannot be paged while an autograd graph, a view or "
                "DistributedDataParallel holds it. Delete the last loss, and page before wrapping"
            )


def _memory_of(param: Tensor) -> tuple[Any, ...]:
    return (param.get_device(), param.data_ptr(), param.dtype, param.shape, param.stride())


def _require_disjoint(paged: dict[str, Tensor]) -> None:
    dense = [(name, x) for name, x in paged.items() if _is_dense(x)]
    for (first, low), (second, high) in pairwise(sorted(dense, key=lambda x: _memory_of(x[1])[:2])):
        overlaps = low.device == high.device and high.data_ptr() < low.data_ptr() + low.nbytes
        if overlaps and _memory_of(low) != _memory_of(high):
            raise ValueError(
                f"offstep: {first} and {second} overlap in memory, which paging would end. Make "
                "them one parameter, or give each its own memory"
            )


def _is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def _staying_in_files(paged: dict[str, Tensor], files: host_memory.MappedFiles) -> set[str]:
    """Raises if RAM is too short even for the rest. Weights that are in RAM free as much."""
    new = {name: x.nbytes for name, x in paged.items() if not x.is_cpu or x in files}
    free = abi.library.offstep_free_host_bytes()
    if free < 0 or sum(new.values()) <= free * 3 // 4:
        return set()
    frozen = (name for name in new if paged[name].is_cpu and not paged[name].requires_grad)
    staying = {name for name in frozen if _is_dense(paged[name])}
    if (needed := sum(new[name] for name in new.keys() - staying)) > free:
        raise MemoryError(
            f"offstep: paging needs {needed / 1e9:.3g} GB more of host memory, but only "
            f"{free / 1e9:.3g} GB is free. Weights that are frozen before page(), as for LoRA, can "
            "stay in the files that they were loaded from"
        )
    return staying


def page_weights(model: nn.Module, store: WeightStore) -> None:
    """One weight at a time, so that the model is never held twice."""
    paged, files = to_be_paged(model), host_memory.MappedFiles()
    staying = _staying_in_files(paged, files)
    memories = {name: _memory_of(param) for name, param in paged.items()}
    made: dict[Any, Tensor] = {}  # parameters on the same memory go on sharing it
    freed_bytes = 0
    for name, param in paged.items():
        if memories[name] in made:
            start_paging(param, made[memories[name]].data)  # type: ignore[arg-type]
        elif name in staying or _is_on_earlier_weight(param):
            weight = PagedWeight(store, name, host_memory.borrow(param))
            start_paging(param, PagedTensor(weight, param, store.device))
        else:
            copy = copied_into(store, name, param.detach())
            if param in files:
                host_memory.drop_from_ram(param)
            start_paging(param, copy)
            del copy  # which has the old memory now
            if (freed_bytes := freed_bytes + param.nbytes) >= _TRIM_BYTES:
                host_memory.return_freed_memory()
                freed_bytes = 0
        made[memories[name]] = param


def move_the_rest(model: nn.Module, device: torch.device) -> None:
    """Even on the CPU, none stays in a file, since that would keep all of the file mapped."""
    files = host_memory.MappedFiles()
    convert(model, lambda x: x if paged_weight_of(x) else x.to(device, copy=x in files))


def _is_on_earlier_weight(param: Tensor) -> bool:
    """Whether it was paged before, and nothing else views the memory that it was left with."""
    if not (param.is_cpu and host_memory.is_allocated_here(param) and _is_dense(param)):
        return False
    return param.nbytes == param.untyped_storage().nbytes() and not is_viewed_elsewhere(param)


def unpage_weights(model: nn.Module) -> None:
    """Leaves them on the CPU, where they are."""
    for param in model.parameters():
        if not isinstance(param, PagedTensor):
            continue
        if has_other_views(param) or param.backing.is_lent():  # which keep the old memory
            stop_paging(param, param.on_host().clone())
        else:
            param.backing.retire()
            stop_paging(param, param.within(host_memory.borrow(param.backing.host)).detach())


def _show_host_copies(_: nn.Module, entries: dict[str, Any], prefix: str, *__: Any) -> None:
    for key in reversed(entries):
        if not key.startswith(prefix):
            break
        if isinstance(value := entries[key], PagedTensor) and not isinstance(value, nn.Parameter):
            entries[key] = lent_view(value)


def hook_state_dicts(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if module is model or any(map(paged_weight_of, own_parameters(module))):
            yield add_state_dict_hook(module, _show_host_copies)
