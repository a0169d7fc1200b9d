"""Finds out, on small tensors of its own, whether a class can be stepped in pieces.

No class says so. But one that sums over its tensors, or needs whole matrices, gives another result
when it is stepped as offstep would step it.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from offstep._classes.nested import (
    Path,
    are_alike,
    changes,
    cloned,
    map_tensors,
    opened,
    tensors_in,
)
from offstep._classes.wrapped import (
    PiecewiseStep,
    Shared,
    Unfit,
    WrappedClass,
    require_streamable,
    settings_of,
    stand_in,
)
from offstep._torch.optim import step_without_hooks

# Of the gradients in each step, so that a limit on a norm is crossed, whatever it is.
_SCALES = (1.0, 1e3, 1e-3, 1.0)
_MARGIN = 1e-4  # a batched kernel may round otherwise
_LEAST_LR = 1e-2  # a smaller step could be lost in the weight's rounding
_SMALL_SIDE = 5
# Some classes factor only a matrix with sides of 128 or more. Primes show in a tensor's size.
_LARGE_SIDES = (149, 151)


class LeafTraits(NamedTuple):
    dtype: torch.dtype
    is_like_param: bool


@dataclass
class Traits:
    """What a class did with one group's options."""

    leaves: dict[int, dict[Path, LeafTraits]] = field(default_factory=dict)  # by a param's ndim
    host_paths: set[Path] = field(default_factory=set)  # of tensors that it keeps off the device
    counts_steps: bool = False  # in its group or its attributes

    def bytes_per_element(self, ndim: int) -> int:
        leaves = self.leaves.get(ndim, {}).values()
        return sum(leaf.dtype.itemsize for leaf in leaves if leaf.is_like_param)


class _Sample(NamedTuple):
    group: int
    param: Tensor  # the real one that it is modelled on
    name: str | None
    weights: Tensor
    gradients: list[Tensor]


class _Result(NamedTuple):
    changes: list[Tensor]
    states: list[dict[str, Any]]
    settings: list[dict[str, Any]]
    shared: Shared


def small_shape(param: Tensor, extra: int = 0) -> list[int]:
    """No side is 1, and no matrix is square, so that a shape tells what a state is like."""
    return [_SMALL_SIDE + extra - min(dim, 2) for dim in range(param.ndim)]


def _large_shape(param: Tensor, _: int) -> list[int]:
    return [_LARGE_SIDES[dim] if dim < 2 else 2 for dim in range(param.ndim)]


def _samples(
    groups: list[dict[str, Any]],
    device: torch.device,
    shape_of: Callable[[Tensor, int], list[int]],
    copies: int,
) -> list[_Sample]:
    generator, samples = torch.Generator("cpu").manual_seed(0), list[_Sample]()
    for index, group in enumerate(groups):
        names = group.get("param_names") or itertools.repeat(None)
        by_ndim = {x.ndim: (x, name) for x, name in zip(group["params"], names, strict=False)}
        for (param, name), number in itertools.product(by_ndim.values(), range(copies)):
            shape = (1 + len(_SCALES), *shape_of(param, number))
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            values[1:] += values[1].clone()  # so that the steps have a direction in common
            weights, *drawn = values.to(device)
            gradients = [x * scale * 3**number for x, scale in zip(drawn, _SCALES, strict=True)]
            samples.append(_Sample(index, param, name, 0.1 * weights, gradients))
    return samples


def _trial_settings(groups: list[Any]) -> list[dict[str, Any]]:
    """Each has another lr, in case the class reads one group's for another."""
    every: list[dict[str, Any]] = copy.deepcopy(list(map(settings_of, groups)))
    for index, settings in enumerate(every):
        if isinstance(lr := settings.get("lr"), int | float | Tensor):
            settings["lr"] = (lr * 0 + _LEAST_LR if lr < _LEAST_LR else lr) / (1 + index / 8)
    return every


class _Trial:
    """Steps samples with a class, and leaves the class, the groups and the generators alone."""

    def __init__(
        self, wrapped: WrappedClass, groups: list[Any], device: torch.device, arguments: Any
    ) -> None:
        self._wrapped, self._groups, self._arguments = wrapped, groups, arguments
        self._devices = [device] if device.type == "cuda" else []

    def _copies(self) -> tuple[WrappedClass, list[dict[str, Any]], dict[str, Any]]:
        settings = _trial_settings(self._groups)
        return copy.deepcopy(self._wrapped), settings, copy.deepcopy(self._arguments)

    def together(self, samples: list[_Sample]) -> _Result:
        """As the class steps them by itself."""
        wrapped, groups, arguments = self._copies()
        params = [stand_in(x.param, x.weights.clone(), None) for x in samples]
        states = {}
        for sample, param in zip(samples, params, strict=True):
            group = groups[sample.group]
            if state := wrapped.first_state(param, settings_of(group)):
                states[param] = state
            group.setdefault("params", []).append(param)
            if sample.name is not None:
                group.setdefault("param_names", []).append(sample.name)
        instance = wrapped.instance(groups, states, wrapped.shared)
        with torch.random.fork_rng(self._devices):
            for step in range(len(_SCALES)):
                for sample, param in zip(samples, params, strict=True):
                    param.grad = sample.gradients[step].clone()
                step_without_hooks(instance, arguments)
        return _Result(
            [param.detach() - x.weights for x, param in zip(samples, params, strict=True)],
            [dict(instance.state.get(param, {})) for param in params],
            list(map(settings_of, groups)),
            Shared.of(instance),
        )

    def apart(self, samples: list[_Sample]) -> _Result:
        """As offstep does: one by one, and each time in new tensors."""
        wrapped, groups, arguments = self._copies()
        weights = [x.weights for x in samples]
        states: list[dict[str, Any]] = [{} for _ in samples]
        with torch.random.fork_rng(self._devices):
            for step in range(len(_SCALES)):
                pieces = PiecewiseStep(wrapped, arguments)
                for at, x in enumerate(samples):
                    param = stand_in(x.param, weights[at].clone(), x.gradients[step].clone())
                    names = [] if x.name is None else [x.name]
                    (states[at],) = pieces.run(
                        groups[x.group], [param], names, [cloned(states[at])]
                    )
                    weights[at] = param.detach()
                pieces.commit()
        changes = [new - x.weights for x, new in zip(samples, weights, strict=True)]
        return _Result(changes, states, groups, wrapped.shared)


def _is_same_apart(trial: _Trial, samples: list[_Sample], together: _Result) -> bool:
    try:
        apart = trial.apart(samples)
    except Unfit:
        return False
    first, second = (opened([x.settings, x.shared]) for x in (together, apart))
    return are_alike(together, apart, _MARGIN) and are_alike(first, second, _MARGIN)


def try_in_pieces(
    wrapped: WrappedClass, groups: list[dict[str, Any]], device: torch.device, arguments: Any
) -> list[Traits]:
    """Raises Unfit if the result depends on which tensors are stepped together."""
    trial = _Trial(wrapped, groups, device, arguments)
    samples = _samples(groups, device, small_shape, copies=2)
    together = trial.together(samples)
    for state in together.states:
        require_streamable(wrapped.kind, state)
    if not _is_same_apart(trial, samples, together):
        raise Unfit(
            wrapped.kind,
            "needs all its tensors at once: with these options, it gives another result when it "
            "is stepped a few tensors at a time",
            "If it clips by a global norm, turn that off and pass max_grad_norm to offstep. "
            "Otherwise use it without offstep",
        )
    before = (_trial_settings(groups), wrapped.shared)
    counts_steps = not are_alike(before, (together.settings, together.shared))
    wrapped.changed_settings.update(*map(changes, before[0], together.settings))
    found = [Traits(counts_steps=counts_steps) for _ in groups]
    for sample, state in zip(samples, together.states, strict=True):
        traits, tensors = found[sample.group], tensors_in(state)
        traits.host_paths.update(path for path, x in tensors.items() if x.device != device)
        traits.leaves[sample.param.ndim] = {
            path: LeafTraits(x.dtype, x.shape == sample.weights.shape)
            for path, x in tensors.items()
        }
    return found


def _cut(sample: _Sample, dim: int) -> list[_Sample]:
    halves = (
        x.tensor_split([x.shape[dim] // 3 + 1], dim) for x in (sample.weights, *sample.gradients)
    )
    parts = ([x.contiguous() for x in part] for part in zip(*halves, strict=True))
    return [sample._replace(weights=part[0], gradients=part[1:]) for part in parts]


class _Reductions(TorchFunctionMode):
    """Notes each side of a sample that a function has summed over, or indexed. A class may use
    such a sum in a condition that the samples never meet."""

    def __init__(self, sides: Iterable[int]) -> None:
        super().__init__()
        self._sides, self.found = set(sides), set[int]()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        size = next((x.numel() for x in tensors_in(list(args)).values()), 1)
        result = function(*args, **kwargs or {})
        if not getattr(function, "__name__", "").startswith("new_"):
            for x, side in itertools.product(tensors_in(result).values(), self._sides):
                if size and size % side == 0 and x.numel() % side:
                    self.found.add(side)
        return result


def can_step_shards(
    wrapped: WrappedClass,
    group: dict[str, Any],
    dims: Iterable[int],
    device: torch.device,
    arguments: Any,
) -> bool:
    """Whether shards along these dimensions get what the whole would, and state that is sharded
    like them or else the same in all. `group` has only the parameter in question."""
    trial = _Trial(wrapped, [group], device, arguments)
    (sample,) = _samples([group], device, _large_shape, copies=1)
    shape = sample.weights.shape
    with _Reductions(shape[dim] if dim < 2 else math.prod(shape[2:]) for dim in dims) as reductions:
        whole = trial.together([sample])
    if reductions.found:
        return False
    for dim in dims:
        for at, part in enumerate(_cut(sample, dim)):

            def own(_: Path, x: Tensor, at: int = at, dim: int = dim) -> Tensor:
                is_sharded = x.shape == sample.weights.shape
                return _cut(sample._replace(weights=x), dim)[at].weights if is_sharded else x

            if not are_alike(map_tensors(whole, own), trial.together([part]), _MARGIN):
                return False
    return True


def try_state(
    wrapped: WrappedClass, group: dict[str, Any], like: Tensor, state: dict[str, Any], host: Any
) -> None:
    """Lets the class raise if it cannot step a tensor like this from a copy of the state."""
    weights = torch.zeros(like.shape, dtype=torch.float32, device=like.device)
    own = map_tensors(state, lambda at, x: x.to("cpu" if at in host else like.device, copy=True))
    with torch.random.fork_rng([like.device] if like.is_cuda else []):
        pieces = PiecewiseStep(copy.deepcopy(wrapped), {})
        pieces.run(group, [stand_in(like, weights, weights.clone())], [], [own])
