"""The classes of an optimizer's parameter groups, and what has been found out about each."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch

from offstep._classes import trial
from offstep._classes.constructor import Made, construct, device_of
from offstep._classes.nested import are_alike
from offstep._classes.owners import Owners
from offstep._classes.wrapped import (
    Unfit,
    WrappedClass,
    keywords_of,
    require_self_contained,
    settings_of,
)
from offstep._params.bound import BoundParam
from offstep._params.index import CLASS, TORCH_ADAMW, is_external
from offstep._state.hyperparameters import class_name
from offstep._state.state_dict import DECOUPLED
from offstep._torch.autograd import outside_autograd
from offstep._torch.tensors import without_subclass_hooks


def _switch(value: Any) -> tuple[Any, ...]:
    """Stays the same while a scheduler moves a number, but not when an option is switched."""
    is_number = isinstance(value, int | float)
    return bool(value) if is_number else type(value), isinstance(value, str) and value


def _signature(group: dict[str, Any], groups: list[Any]) -> Hashable:
    settings = settings_of(group).items()
    switches = [(key, _switch(x)) for key, x in settings if key not in ("lr", "initial_lr")]
    kind, params = group[CLASS], group["params"]
    is_alone = sum(other.get(CLASS) is kind for other in groups) < 2
    return (kind, *switches, frozenset(x.ndim for x in params), device_of(params).type, is_alone)


def _options_in(settings: dict[str, Any], kind: type) -> dict[str, Any]:
    return {key: settings[key] for key in settings.keys() & keywords_of(kind)}


def require_outside_autograd(group: dict[str, Any]) -> None:
    for name in filter(group.get, ("capturable", "differentiable")):
        raise ValueError(f"offstep: {name} must be False, since the state is on the host")


class Classes:
    """Belongs to one optimizer, and outlives its sessions."""

    def __init__(self) -> None:
        self.wrapped: dict[type, WrappedClass] = {}
        self.outer_options: dict[str, Any] = {}  # of the outer class's constructor, if known
        self.owners = Owners()
        self._traits: dict[Hashable, trial.Traits] = {}
        self._fit_for_shards: set[Hashable] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(Classes()) | {"wrapped": self.wrapped, "outer_options": self.outer_options}

    def construct(
        self, kind: type, params: list[Any], options: dict[str, Any], keys: dict[str, Any]
    ) -> Made:
        """Has the class check its options, and these shapes."""
        keys = {key: value for key, value in keys.items() if key != "seed" or key in options}
        made = construct(kind, params, options, keys)
        marks: dict[str, Any] = {CLASS: kind}
        if is_external(made.settings | marks):
            self._add(WrappedClass(made.instance, options if made.makes_state else None))
        elif kind is not TORCH_ADAMW:
            marks[DECOUPLED] = made.settings.get(DECOUPLED, False)
        return made._replace(defaults=made.defaults | marks, settings=made.settings | marks)

    def adopt(self, instance: Any) -> None:
        """Takes the class of an optimizer that exists, whose constructor's options are unknown."""
        kind, guess = type(instance), Classes()
        options = _options_in(instance.defaults, kind)
        if kind.zero_grad is not torch.optim.Optimizer.zero_grad:
            raise Unfit(kind, "has a zero_grad() of its own")
        require_self_contained(instance)
        for group in instance.param_groups:
            try:
                guess.construct(kind, group["params"], options, settings_of(group))
            except Unfit:
                raise
            except (TypeError, ValueError):
                pass  # it may need options that it does not keep
        makes_state = kind in guess.wrapped and guess.wrapped[kind].options is not None
        self._add(WrappedClass(instance, options if makes_state else None))

    def _add(self, new: WrappedClass) -> None:
        old = self.wrapped.setdefault(new.kind, new)
        for name, value in new.first_attributes.items():
            if not are_alike(old.made_attributes.get(name), value):
                raise Unfit(
                    new.kind,
                    f"keeps {name} for all its groups, but they have been given different values",
                    "Give them the same options, or separate optimizers",
                )

    def add_group(self, optimizer: Any, group: dict[str, Any]) -> None:
        """torch's own method, but a group with a class of its own has that class's defaults."""
        outer, keys = optimizer.defaults, settings_of(group) if isinstance(group, dict) else {}
        own = isinstance(group, dict) and CLASS in group
        if "optimizer_kwargs" in keys:
            raise TypeError(
                "offstep: a group has no optimizer_kwargs. Put the options in the group itself"
            )
        optimizer.defaults = (
            {key: outer[key] for key in ("seed",) if key in outer} if own else outer
        )
        try:
            torch.optim.Optimizer.add_param_group(optimizer, group)
        finally:
            optimizer.defaults = outer
        try:
            kind = group[CLASS] = known_class(group[CLASS])
            is_later = "_session" in vars(optimizer)
            sees_later = kind.add_param_group is not torch.optim.Optimizer.add_param_group
            if own:
                options = _options_in(group, kind)
                keys = keys if keys.keys() - options.keys() - {"seed"} else {}
                group.update(self.construct(kind, group["params"], options, keys).settings)
            elif is_external(group) and (sees_later or not is_later):
                options = self.outer_options or _options_in(outer, kind)
                group.update(self.construct(kind, group["params"], options, keys).settings)
            require_outside_autograd(group)
            if is_later:
                self.refuse_unfit(optimizer.param_groups)
        except BaseException:
            optimizer.param_groups.pop()
            raise

    def holding(self, name: str) -> list[WrappedClass]:
        """Those that have this public attribute."""
        every = () if name.startswith("_") else self.wrapped.values()
        return [wrapped for wrapped in every if name in wrapped.shared.attributes]

    def set_attribute(self, name: str, value: Any) -> None:
        for wrapped in self.holding(name):
            if _switch(wrapped.shared.attributes[name]) != _switch(value):
                self._traits.clear()
                self._fit_for_shards.clear()
            wrapped.set_attribute(name, value)

    def of(self, group: dict[str, Any]) -> WrappedClass:
        if group[CLASS] not in self.wrapped:
            raise ValueError(f"offstep: a group's {CLASS} cannot change. Make a new optimizer")
        return self.wrapped[group[CLASS]]

    def traits(self, group: dict[str, Any], groups: list[Any], arguments: Any) -> trial.Traits:
        """Raises unless the group's class, with the options that it has now, can be used."""
        with without_subclass_hooks(), outside_autograd():
            if (key := _signature(group, groups)) not in self._traits:
                self._try(group, groups, arguments)
            return self._traits[key]

    def _try(self, group: dict[str, Any], groups: list[Any], arguments: Any) -> None:
        alike: dict[Hashable, list[Any]] = {}
        for other in groups:
            if other.get(CLASS) is group[CLASS] and other["params"]:
                require_outside_autograd(other)
                alike.setdefault(_signature(other, groups), []).append(other)
        tried = [(key, x) for key, some in alike.items() for x in some[:2]]
        device = device_of([param for _, x in tried for param in x["params"]])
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
        if not dims or (key := (_signature(alone, []), dims)) in self._fit_for_shards:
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
