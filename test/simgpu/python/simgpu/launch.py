"""One call of a kernel: its arguments as the CPU takes them, and its results on the device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from simgpu.on_cpu import Compute
from simgpu.tensors import CPU, alias, leaves_of, map_leaves


@dataclass
class Layout:
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    argument: int | None  # which of the tensors that were passed it is, if it is one


@dataclass
class Outcome:
    """What the host must know of a call before its kernel has run."""

    results: Any  # as the operator returns them, with a Layout for each tensor
    resized: list[Layout]  # those of the arguments whose shape the call changes
    moved_bytes: int = 0  # of the GPU's memory


class Arguments:
    """A call's arguments, with a CPU tensor made by `stand_in` for each device tensor."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], stand_in: Callable[[Tensor], Tensor]
    ) -> None:
        self.tensors: list[Tensor] = []

        def to_cpu(value: Any) -> Any:
            if isinstance(value, Tensor):
                # A kernel takes a CPU tensor's values when it is launched.
                self.tensors.append(stand_in(value) if value.is_cuda else value.clone())
                return self.tensors[-1]
            return CPU if isinstance(value, torch.device) else value

        self._args = map_leaves(to_cpu, args)
        self._kwargs = {name: map_leaves(to_cpu, value) for name, value in kwargs.items()}

    def pass_to(self, compute: Compute, seed: int | None) -> Any:
        kwargs = self._kwargs
        if seed is not None:
            kwargs = kwargs | {"generator": torch.Generator().manual_seed(seed)}
        with torch.inference_mode(), torch._C._DisableAutocast():
            return compute(*self._args, **kwargs)

    def observe(self, compute: Compute, seed: int | None) -> tuple[Outcome, Any]:
        """Computes now. Also returns the results themselves."""
        shapes = [tensor.shape for tensor in self.tensors]
        results = self.pass_to(compute, seed)
        places = {id(tensor): i for i, tensor in enumerate(self.tensors)}

        def layout_of(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if x.layout != torch.strided:
                raise NotImplementedError(f"simgpu: {x.layout} tensors are not simulated")
            return Layout(x.shape, x.stride(), x.dtype, places.get(id(x)))

        pairs = zip(self.tensors, shapes, strict=True)
        resized = [layout_of(tensor) for tensor, shape in pairs if tensor.shape != shape]
        return Outcome(map_leaves(layout_of, results), resized), results


def resize_arguments(outcome: Outcome, tensors: list[Tensor]) -> None:
    for layout in outcome.resized:
        assert layout.argument is not None
        tensors[layout.argument].resize_(layout.shape).as_strided_(layout.shape, layout.strides)


def allocate_results(
    outcome: Outcome, tensors: list[Tensor], device: torch.device
) -> tuple[Any, Callable[[Any], None]]:
    """Returns what the operator returns, and a function that stores the CPU's results in that."""
    targets: list[Tensor | None] = []

    def allocate(layout: Any) -> Any:
        if not isinstance(layout, Layout) or layout.argument is not None:
            targets.append(None)
            return tensors[layout.argument] if isinstance(layout, Layout) else layout
        made = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
        targets.append(alias(made))
        return made

    def store(results: Any) -> None:
        for target, result in zip(targets, leaves_of(results), strict=True):
            if target is None:
                continue
            if target.shape != result.shape:
                raise RuntimeError("simgpu: a result's shape depends on values, unannounced")
            with torch.inference_mode():
                target.copy_(result)

    return map_leaves(allocate, outcome.results), store
