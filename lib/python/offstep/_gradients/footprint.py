"""Warns of a model whose gradients will take more of the GPU than the user expects."""

import gc
import warnings
import weakref
from collections import Counter
from typing import Any

from torch import Tensor, nn

from offstep._native import abi
from offstep._paging.tensor import paged_weight_of
from offstep._params.index import ParamIndex
from offstep._torch import cuda
from offstep._torch.autograd import compiled_node_classes
from offstep._torch.dtensor import local_bytes
from offstep._torch.instances import instances_of, with_subclasses
from offstep._torch.modules import own_parameters

_OFFLOAD = "Pass offload_gradients=True"
_SHARD = "Even with offload_gradients=True it is too small: freeze some tensors, or use FSDP2"
_PAGE = "To keep the weights on the host too, use offstep.page"
_PAGED = "The weights are paged, but a gradient must fit whole: freeze the largest tensors"
_CUDA_GRAPHS = "CUDA graphs keep", "Graph fewer modules, or use the default mode"
_COMPILED_WHOLE = "one compiled graph puts", "Compile each block with block.compile() instead"


def _tied_among(params: list[Tensor]) -> list[Tensor]:
    """An optimizer is not given the model, so the modules are sought out."""
    gc.collect()  # a module that was dropped owns nothing
    modules = instances_of(with_subclasses(nn.Module))
    owners = Counter(id(p) for module in modules for p in own_parameters(module))
    return [param for param in params if owners[id(param)] > 1]


def _gradient_bytes(trained: list[Tensor], tied: list[Tensor], offloads: bool) -> int:
    """Autograd keeps a tied weight's first gradient until it has the second, and sums them in a
    third tensor."""
    sizes, tied_sizes = list(map(local_bytes, trained)), list(map(local_bytes, tied))
    largest_tied = max(tied_sizes, default=0)
    if offloads:
        return sum(tied_sizes) + max([2 * largest_tied, *sizes])
    return sum(sizes) + 2 * largest_tied


def warn_if_gradients_cannot_fit(index: ParamIndex, offloads: bool) -> bool:
    by_device: dict[int, list[Tensor]] = {}
    for param in index.params():
        by_device.setdefault(param.get_device() if param.is_cuda else abi.HOST, []).append(param)
    for device, found in by_device.items():
        if (room := cuda.memory_bytes(device)) is None:
            continue
        weights = sum(local_bytes(param) for param in found if not paged_weight_of(param))
        trained = [param for param in found if param.requires_grad]
        # The search for ties is slow, so it is left out where the worst case fits.
        worst = sorted(trained, key=local_bytes)[-2:]
        if weights + _gradient_bytes(trained, worst, offloads) <= room:
            continue
        tied = _tied_among(trained)
        gradients = _gradient_bytes(trained, tied, offloads)
        if weights + gradients > room:
            ties = ", among which a tied weight's counts three times" * bool(tied)
            advice = _OFFLOAD if weights + _gradient_bytes(trained, tied, True) <= room else _SHARD
            if advice == _SHARD:
                advice = _PAGED if any(map(paged_weight_of, found)) else f"{advice}. {_PAGE}"
            warnings.warn(
                f"offstep: GPU {device} has {room / 1e9:.3g} GB, which cannot hold "
                f"{weights / 1e9:.3g} GB of weights and {gradients / 1e9:.3g} GB of gradients"
                f"{ties}. {advice}",
                RuntimeWarning,
                stacklevel=2,
            )
            return True
    return False


def _gradients_made_by(node: Any, sizes: dict[int, int]) -> list[int]:
    try:
        keys = {id(getattr(later, "variable", None)) for later, _ in node.next_functions}
    except RuntimeError:  # its graph is gone
        return []
    return [sizes[key] for key in keys & sizes.keys()]


class CompileWatch:
    """Warns once if compiled code returns most gradients together, which defeats offloading."""

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._backward = -1
        self._seen: weakref.WeakSet[type] = weakref.WeakSet()
        self._has_warned = False

    def look(self, backward: int, index: ParamIndex) -> None:
        if backward == self._backward or self._has_warned:
            return
        self._backward = backward
        kinds = {k: v for k, v in compiled_node_classes().items() if k not in self._seen}
        if not kinds:
            return
        self._seen.update(kinds)
        sizes = {id(param): local_bytes(param) for param in index.params() if param.requires_grad}
        # A hook is told only of its own node, which has no way back to the one that fed it.
        nodes = instances_of(kinds)
        made = [(kinds[type(node)], _gradients_made_by(node, sizes)) for node in nodes]
        graphed = [size for is_graphed, found in made if is_graphed for size in found]
        burst = max([graphed, *(found for _, found in made)], key=sum)
        # One tensor's gradient comes whole however the model is compiled.
        total, largest = sum(sizes.values()), max(burst, default=0)
        if 2 * (sum(burst) - largest) > total - largest and len(burst) > 2:
            self._has_warned = True
            cause, remedy = _CUDA_GRAPHS if burst is graphed else _COMPILED_WHOLE
            warnings.warn(
                f"offstep: {cause} {min(1, sum(burst) / total):.0%} of the model's gradients on "
                f"the GPU at once, so {self._mode}=True saves little memory. {remedy}",
                RuntimeWarning,
                stacklevel=2,
            )
