"""The classes of an optimizer's parameter groups, and what has been found out about each."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from offstep._classes import trial
from offstep._classes.nested import are_alike
from offstep._classes.owners import Owners
from offstep._classes.wrapped import (
    Unfit,
    WrappedClass,
    keywords_of,
    making_optimizer,
    settings_of,
    stand_in,
)
from offstep._params.bound import BoundParam
from offstep._params.index import CLASS, TORCH_ADAMW, is_external
from offstep._state.hyperparameters import class_name
from offstep._state.state_dict import DECOUPLED
from offstep._torch.autograd import outside_autograd
from offstep._torch.tensors import without_subclass_hooks


def _device_of(params: list[Tensor]) -> torch.device:
    return next((param.device for param in params if param.is_cuda), torch.device("cpu"))


def small_stand_in(param: Tensor) -> Tensor:
    weights = torch.zeros(trial.small_shape(param), dtype=torch.float32, device=_device_of([param]))
    return stand_in(param, weights, None)


def _signature(group: dict[str, Any]) -> Any:
    """Stays the same while a scheduler moves numbers, but not when an option is switched."""
    switches = [
        (
            key,
            bool(value) if isinstance(value, int | float) else type(value),
            isinstance(value, str) and value,
        )
        for key, value in settings_of(group).items()
        if key not in ("lr", "initial_lr")
    ]
    params = group["params"]
    return (group[CLASS], *switches, frozenset(x.ndim for x in params), _device_of(params).type)


def require_outside_autograd(group: dict[str, Any]) -> None:
    for name in filter(group.get, ("capturable", "differentiable")):
        raise ValueError(f"offstep: {name} must be False, since the state is on the host")


class Classes:
    """Belongs to one optimizer, and outlives its sessions."""

    def __init__(self) -> None:
        self.wrapped: dict[type, WrappedClass] = {}
        self.owners = Owners()
        self._traits: dict[Hashable, trial.Traits] = {}
        self._fit_for_shards: set[Hashable] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(Classes()) | {"wrapped": self.wrapped}

    def construct(
        self, kind: type, params: list[Tensor], options: dict[str, Any]
    ) -> dict[str, Any]:
        """Has the class check its options, and these shapes. Returns a group's defaults."""
        by_ndim = {param.ndim: param for param in params if isinstance(param, Tensor)}
        samples = list(map(small_stand_in, by_ndim.values() or [torch.empty(0, 0, device="cpu")]))
        try:
            with making_optimizer():
                instance = kind(samples, **options)
        except (TypeError, ValueError) as error:
            shapes = " and ".join(str(tuple(param.shape)) for param in by_ndim.values())
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"offstep: {class_name(kind)} refuses its options, or parameters with as many "
                f"dimensions as {shapes or '(1, 1)'}: {error}"
            ) from error
        (made, *others) = instance.param_groups
        if others:
            raise Unfit(kind, "regroups the parameters that it is given")
        defaults = {**instance.defaults, **settings_of(made), CLASS: kind}
        if is_external(defaults):
            makes_state = any(instance.state.get(sample) for sample in samples)
            self._add(WrappedClass(instance, options if makes_state else None))
        elif kind is not TORCH_ADAMW:
            defaults.setdefault(DECOUPLED, False)
        return defaults

    def adopt(self, instance: Any) -> None:
        """Takes the class of an optimizer that exists, whose constructor's options are unknown."""
        kind = type(instance)
        options = {
            key: instance.defaults[key] for key in instance.defaults.keys() & keywords_of(kind)
        }
        guess = Classes()
        with contextlib.suppress(
            TypeError, ValueError
        ):  # it may need options that it does not keep
            guess.construct(kind, instance.param_groups[0]["params"], options)
        makes_state = kind in guess.wrapped and guess.wrapped[kind].options is not None
        self._add(WrappedClass(instance, options if makes_state else None))

    def _add(self, new: WrappedClass) -> None:
        old = self.wrapped.setdefault(new.kind, new)
        for name in new.shared.attributes.keys() - old.changed_attributes:
            if not are_alike(old.shared.attributes.get(name), new.shared.attributes[name]):
                raise Unfit(
                    new.kind,
                    f"keeps {name} for all its groups, but they have been given different values",
                    "Give them the same options, or separate optimizers",
                )

    def add_group(self, optimizer: Any, group: dict[str, Any]) -> None:
        """torch's own method, but a group with a class of its own has that class's defaults."""
        outer = optimizer.defaults
        own = isinstance(group, dict) and CLASS in group
        optimizer.defaults = (
            {key: outer[key] for key in ("seed",) if key in outer} if own else outer
        )
        try:
            torch.optim.Optimizer.add_param_group(optimizer, group)
        finally:
            optimizer.defaults = outer
        try:
            if own:
                kind = group[CLASS] = known_class(group[CLASS])
                options = {key: group[key] for key in keywords_of(kind) & group.keys()}
                group.update(self.construct(kind, group["params"], options) | group)
            require_outside_autograd(group)
            if "_session" in vars(optimizer):
                self.refuse_unfit(optimizer.param_groups)
        except BaseException:
            optimizer.param_groups.pop()
            raise

    def of(self, group: dict[str, Any]) -> WrappedClass:
        if group[CLASS] not in self.wrapped:
            raise ValueError(f"offstep: a group's {CLASS} cannot change. Make a new optimizer")
        return self.wrapped[group[CLASS]]

    def traits(self, group: dict[str, Any], groups: list[Any], arguments: Any) -> trial.Traits:
        """Raises unless the group's class, with the options that it has now, can be used."""
        with without_subclass_hooks(), outside_autograd():
            if (key := _signature(group)) not in self._traits:
                self._try(group, groups, arguments)
            return self._traits[key]

    def _try(self, group: dict[str, Any], groups: list[Any], arguments: Any) -> None:
        alike: dict[Hashable, list[Any]] = {}
        for other in groups:
            if other.get(CLASS) is group[CLASS] and other["params"]:
                require_outside_autograd(other)
                alike.setdefault(_signature(other), []).append(other)
        tried = [(key, x) for key, some in alike.items() for x in some[:2]]
        device = _device_of([param for _, x in tried for param in x["params"]])
        wrapped = self.of(group)
        try:
            found = trial.try_in_pieces(wrapped, [x for _, x in tried], device, arguments)
        except (Unfit, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            raise FailedTrial(
                wrapped.kind,
                f"failed when offstep tried it on a few small tensors ({error!r})",
                "Nothing has changed. Correct its options, or use it without offstep",
            ) from error
        self._traits.update(zip((key for key, _ in tried), found, strict=True))

    def traits_so_far(self, group: dict[str, Any], groups: list[Any]) -> trial.Traits:
        """Outside a step, where the class may yet lack its device, or the arguments of step()."""
        with contextlib.suppress(FailedTrial):
            return self.traits(group, groups, {})
        return trial.Traits()

    def refuse_unfit(self, groups: list[dict[str, Any]]) -> None:
        for group in groups:
            if is_external(group) and group["params"]:
                self.traits_so_far(group, groups)

    def require_fit_for_shard(
        self, bound: BoundParam, group: dict[str, Any], arguments: Any
    ) -> None:
        param: Any = bound.param
        cuts = zip(param.placements, param.device_mesh.shape, strict=True)
        dims = frozenset(cut.dim for cut, size in cuts if size > 1 and not cut.is_replicate())
        alone = {**group, "params": [param], "param_names": None}
        if not dims or (key := (_signature(alone), dims)) in self._fit_for_shards:
            return
        if not trial.can_step_shards(self.of(group), alone, dims, bound.form.device, arguments):
            raise Unfit(
                group[CLASS],
                f"needs whole tensors, but {bound.name} is sharded",
                "In place of FSDP2, pass a process_group, which gives each tensor to one rank",
            )
        self._fit_for_shards.add(key)


class FailedTrial(Unfit):
    """The class itself has raised."""


def known_class(kind: Any) -> Any:
    """offstep's own AdamW, and what install() puts in torch.optim, stand for torch's."""
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise TypeError(
            f"offstep: {CLASS} must be a subclass of torch.optim.Optimizer, not {kind!r}. Options "
            "for it go in as keywords"
        )
    is_ours = kind.__module__.startswith("offstep.")
    if is_ours and kind.__name__ == "AdamW":
        return TORCH_ADAMW
    if is_ours or hasattr(kind, "averaged_weights"):
        raise TypeError(f"offstep: {class_name(kind)} offloads its state itself. Use it directly")
    return kind
