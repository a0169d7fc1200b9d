"""Runs an optimizer class's own step() on a few tensors at a time."""

import contextlib
import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offstep._classes.nested import are_alike, changes, cloned, tensors_in
from offstep._params.index import CLASS
from offstep._state.hyperparameters import class_name
from offstep._torch.optim import own_attributes, step_without_hooks

ROUNDING_STEP = "rounding_step"  # a group's key, which counts its steps of bf16 weights
_NOT_SETTINGS = ("params", "param_names", CLASS, ROUNDING_STEP)
_making = threading.local()


class Unfit(ValueError):
    """A class that offstep cannot step as it would step itself."""

    def __init__(self, kind: type, cause: str, remedy: str = "Use it without offstep") -> None:
        self.cause = f"{class_name(kind)} {cause}"
        super().__init__(f"offstep: {self.cause}. {remedy}")

    def __reduce__(self) -> Any:
        return ValueError, self.args


def is_making_optimizer() -> bool:
    """Whether this thread is inside another's constructor, or is making one for offstep's use."""
    return getattr(_making, "is_on", False)


@contextlib.contextmanager
def making_optimizer() -> Iterator[None]:
    was_on = is_making_optimizer()
    try:
        _making.is_on = True
        yield
    finally:
        _making.is_on = was_on


@functools.cache
def keywords_of(kind: type) -> frozenset[str]:
    """Those that its constructor names, or passes on to a base's that names them."""
    names: set[str] = set()
    for base in kind.__mro__[: kind.__mro__.index(torch.optim.Optimizer)]:
        if "__init__" in vars(base):
            formal = list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
            names |= {x.name for x in formal if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}
            if all(x.kind is not x.VAR_KEYWORD for x in formal):
                break
    return frozenset(names)


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def stand_in(param: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
    """What the class steps in a parameter's place. It may read marks that the user has put on."""
    made = nn.Parameter(weights)
    vars(made).update((key, x) for key, x in vars(param).items() if not key.startswith("__"))
    made.grad = gradient
    return made


class Shared(NamedTuple):
    """What an instance keeps for no one parameter or group."""

    attributes: dict[str, Any]
    state: dict[Any, Any]

    @classmethod
    def of(cls, instance: Any) -> "Shared":
        state = {key: x for key, x in instance.state.items() if not isinstance(key, Tensor)}
        return cls(own_attributes(instance), state)


class WrappedClass:
    """A class, with what its constructor has made of the user's options."""

    def __init__(self, instance: Any, options: dict[str, Any] | None) -> None:
        """`options` are the constructor's, if that is what gives a parameter its first state."""
        self.kind, self.options = type(instance), options
        self._defaults = dict(instance.defaults)
        self.shared = Shared.of(instance)
        self.first_attributes = self.shared.attributes
        self.changed_attributes: set[str] = set()  # by a step, so that they are saved
        self.made_attributes = self.first_attributes  # without the user's edits
        self.changed_state: set[Any] = set()  # the keys of shared.state that a step has changed
        self.changed_settings: set[str] = set()  # the same, in any group

    def set_attribute(self, name: str, value: Any) -> None:
        self.first_attributes = self.first_attributes | {name: value}
        self.shared = self.shared._replace(attributes=self.shared.attributes | {name: value})

    def first_state(self, param: Tensor, settings: dict[str, Any]) -> dict[str, Any]:
        if self.options is None:
            return {}
        with making_optimizer():
            made = self.kind([{**settings, "params": [param]}], **self.options)
        return dict(made.state.get(param, {}))

    def instance(self, groups: list[Any], states: dict[Tensor, Any], shared: Shared) -> Any:
        made: Any = object.__new__(self.kind)
        state = defaultdict(dict, {**shared.state, **states})
        parts = {"state": state, "param_groups": groups, **shared.attributes}
        torch.optim.Optimizer.__setstate__(made, parts | {"defaults": dict(self._defaults)})
        return made


def require_self_contained(instance: Any) -> None:
    kind = type(instance)
    formal = list(inspect.signature(kind.step).parameters.values())[1:]
    if any(x.name == "closure" and x.default is x.empty for x in formal):
        raise Unfit(kind, "needs all its tensors at once, to evaluate a closure")
    if all(callable(getattr(kind, name, None)) for name in ("train", "eval")):
        raise Unfit(kind, "swaps the weights in train() and eval(), outside its step")
    params = {id(param) for group in instance.param_groups for param in group["params"]}
    for name, value in own_attributes(instance).items():
        if _refers_to(value, params):
            raise Unfit(kind, f"keeps parameters, or another optimizer, in .{name}")


def _refers_to(value: Any, params: set[int]) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return any(_refers_to(item, params) for item in value)
    if isinstance(value, nn.Module):
        return not params.isdisjoint(map(id, value.parameters()))
    return id(value) in params or isinstance(value, torch.optim.Optimizer)


def _wait_for_writes(values: Any) -> None:
    """They will be read on the caller's stream, which need not be this one."""
    for device in {x.device for x in tensors_in(values).values() if x.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


class PiecewiseStep:
    """One step of a class. Every piece starts from the same groups and attributes, and must leave
    them the same, as it does if the class only counts its steps there."""

    def __init__(self, wrapped: WrappedClass, arguments: dict[str, Any]) -> None:
        self.wrapped, self._arguments = wrapped, arguments
        self._before: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # by id(group)
        self._after: dict[int, dict[str, Any]] = {}
        self._shared_before = wrapped.shared
        self._shared: Shared | None = None

    def take(self, group: dict[str, Any]) -> dict[str, Any]:
        """The group's settings, as they were at the first call. A scheduler may edit a tensor."""
        if id(group) not in self._before:
            self._before[id(group)] = group, cloned(settings_of(group))
        return self._before[id(group)][1]

    def has_run(self, group: dict[str, Any]) -> bool:
        return id(group) in self._after

    def run(
        self, group: dict[str, Any], params: list[Tensor], names: list[str], states: list[Any]
    ) -> list[dict[str, Any]]:
        """Steps stand-ins for some of the group's parameters, and returns their new states."""
        settings = self.take(group)
        own = {key: x if key == "lr" else cloned(x) for key, x in settings.items()}
        own |= {"params": params} | ({"param_names": names} if names else {})
        given = zip(params, states, strict=True)
        started = {x: state or self.wrapped.first_state(x, settings) for x, state in given}
        known = {param: state for param, state in started.items() if state}
        instance = self.wrapped.instance([own], known, cloned(self._shared_before))
        step_without_hooks(instance, self._arguments)

        after, shared = settings_of(own), Shared.of(instance)
        if not self.has_run(group):
            _wait_for_writes(
                [shared, [x for key, x in after.items() if x is not settings.get(key)]]
            )
        self._shared = self._shared or shared
        if not are_alike((self._after.setdefault(id(group), after), self._shared), (after, shared)):
            raise Unfit(
                self.wrapped.kind,
                "has begun to keep values that depend on all its tensors, so it cannot be stepped "
                "a few tensors at a time",
                "This step is incomplete. Resume from a checkpoint, without offstep",
            )
        return [dict(instance.state.get(param, {})) for param in params]

    def changed_groups(self) -> list[dict[str, Any]]:
        """Those that the user has edited since they were taken."""
        taken = self._before.values()
        return [group for group, old in taken if not are_alike(settings_of(group), old)]

    def commit(self) -> None:
        wrapped = self.wrapped
        for key, after in self._after.items():
            group, before = self._before[key]
            group.update(changed := changes(before, after))
            wrapped.changed_settings.update(changed)
        if self._shared:
            attributes, state = map(changes, self._shared_before, self._shared)
            wrapped.changed_attributes.update(attributes)
            wrapped.changed_state.update(state)
            wrapped.shared = Shared(wrapped.shared.attributes | attributes, self._shared.state)


def require_streamable(kind: type, state: Any) -> None:
    for path, tensor in tensors_in(state).items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise Unfit(kind, f"keeps a {type(tensor).__name__}, no dense tensor, as {path[0]!r}")
