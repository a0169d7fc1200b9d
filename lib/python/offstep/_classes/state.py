"""The state of an optimizer whose groups may have any class."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from offstep._classes import loaded as loading
from offstep._classes import saved
from offstep._classes.groups import Classes
from offstep._classes.holdings import Holdings
from offstep._classes.nested import changes, cloned, map_tensors
from offstep._classes.precision import AVERAGE, digest
from offstep._classes.steps import ClassSteps
from offstep._classes.wrapped import ROUNDING_STEP, Shared, WrappedClass, keywords_of
from offstep._dist.collectives import Collectives
from offstep._native import abi
from offstep._native.engine import Engine
from offstep._options import Options
from offstep._params.bound import BoundParam
from offstep._params.checks import as_flat
from offstep._params.index import CLASS, is_external
from offstep._state.adamw import AdamWState
from offstep._state.average import warn_of_dropped_average
from offstep._state.entry import Averages, Part
from offstep._state.hyperparameters import class_name
from offstep._state.notes import SavedNotes, decoded, encoded
from offstep._state.rule import Entries
from offstep._torch.autograd import edit_count
from offstep._torch.dtensor import sharded_like
from offstep._torch.holders import are_referenced_elsewhere, is_view, is_viewed_elsewhere

_ATTRIBUTES = "class_attributes"  # a state dict's key, for those that a class's step has changed
_STATE = "state"  # among those, for any in which it differs from another class under the same key
_NOTES = "classes"  # in a checkpoint's notes


def _is_held(value: Any) -> bool:
    """Whether anyone else has a part of this container, at any depth."""
    if isinstance(value, Tensor):
        return is_viewed_elsewhere(value, 1 + is_view(value))
    if not isinstance(value, dict | list | tuple):
        return False
    keys = value.keys() if isinstance(value, dict) else range(len(value))
    parts = [key for key in keys if isinstance(value[key], Tensor | dict | list | tuple)]
    return are_referenced_elsewhere(map(value.__getitem__, parts)) or any(
        _is_held(value[key]) for key in parts
    )


def _own_state(wrapped: WrappedClass) -> dict[Any, Any]:
    """A load gives every class all the state that has no parameter. It uses this part."""
    return {key: x for key, x in wrapped.shared.state.items() if key in wrapped.changed_state}


def _cycle_beta1(group: dict[str, Any]) -> None:
    """OneCycleLR and CyclicLR set "momentum" in every group, if the outer class has it."""
    is_cycled = {"max_momentum", "momentum", "betas"} <= group.keys()
    if is_cycled and "momentum" not in keywords_of(group[CLASS]):
        group["betas"] = (group["momentum"], *group["betas"][1:])


class MixedState(AdamWState):
    """AdamW's groups are the engine's. Any other's entries are its class's own, on the host."""

    device_steps: ClassSteps

    def __init__(
        self, engine: Engine, entries: Callable[[], Entries], classes: Classes, options: Options
    ) -> None:
        self._holdings = Holdings(engine, entries, classes, options)
        super().__init__(engine, entries, ClassSteps(self._holdings))

    def clear(self) -> None:
        super().clear()
        self.device_steps.clear()
        self._holdings.params, self._holdings.groups, self._holdings.ranks = {}, [], None

    def set_groups(self, groups: list[dict[str, Any]]) -> None:
        self._holdings.groups = groups
        for group in groups:
            _cycle_beta1(group)
        super().set_groups(groups)

    def _set_group(self, index: int, group: dict[str, Any]) -> None:
        self._engine.call("private_set_external", index, is_external(group))
        if not is_external(group):
            return super()._set_group(index, group)
        self._holdings.classes.of(group)
        # The engine rounds its sums, and does not count this group's steps.
        seed = digest(8, group.get("seed", 0), group.get(ROUNDING_STEP, 0))
        self._engine.set_group(index, abi.Group(seed=seed))

    def add(self, params: list[BoundParam], index_count: int, ranks: Collectives | None) -> None:
        super().add([bound for bound in params if not bound.is_external], index_count, ranks)
        self._holdings.add([bound for bound in params if bound.is_external], ranks)

    def _external_entries(self) -> list[dict[str, Any]]:
        return list(map(self._holdings.entry_of, self._holdings.params.values()))

    def is_held_elsewhere(self) -> bool:
        return super().is_held_elsewhere() or any(map(_is_held, self._external_entries()))

    def fingerprint(self) -> object:
        def note(_: Any, tensor: Tensor) -> object:
            return id(tensor), edit_count(tensor)

        return super().fingerprint(), map_tensors(self._external_entries(), note)

    def show_layout(self, params: list[BoundParam]) -> None:
        self.device_steps.step_on_zeros(params)
        super().show_layout([bound for bound in params if not bound.is_external])

    def averages(self) -> Averages:
        found, nothing = super().averages(), torch.empty(0, dtype=torch.float32, device="cpu")
        for bound in self._holdings.params.values():
            view = self._holdings.entry_of(bound).get(AVERAGE, nothing)
            is_flat = self._holdings.owner_of(bound) is not None
            first = bound.shard.first if bound.shard else 0
            found[bound] = as_flat(view) if is_flat else view, Part(first, view.numel(), is_flat)
        return found

    # ---- State dicts ----

    def is_divided(self) -> bool:
        holdings = self._holdings
        has_owners = any(holdings.owner_of(x) is not None for x in holdings.params.values())
        return super().is_divided() or (has_owners and holdings.has_state)

    def gather(self, ranks: Collectives, to: int) -> Entries | None:
        whole, others = super().gather(ranks, to), saved.gather(self._holdings, ranks, to)
        return None if whole is None else {**whole, **others}

    def exported(self, entries: Entries) -> Entries:
        def sharded(bound: BoundParam) -> Any:
            def wrap(_: Any, x: Tensor) -> Tensor:
                return sharded_like(bound.param, x.detach()) if x.shape == bound.form.shape else x

            return map_tensors(entries[bound.param], wrap)

        shards = (x for x in self._holdings.params.values() if x.shard and x.param in entries)
        return {**super().exported(entries), **{x.param: sharded(x) for x in shards}}

    def unowned_entries(self) -> dict[Any, Any]:
        wrapped = self._holdings.classes.wrapped.values()
        loaded = {key: value for x in wrapped for key, value in x.shared.state.items()}
        return loaded | {key: value for x in wrapped for key, value in _own_state(x).items()}

    def saved_beside(self) -> dict[str, Any]:
        attributes, unowned = {}, self.unowned_entries()
        for kind, x in self._holdings.classes.wrapped.items():
            own = {key: x.shared.attributes[key] for key in sorted(x.changed_attributes)}
            if differing := changes(unowned, _own_state(x)):
                own[_STATE] = differing
            if own:
                attributes[class_name(kind)] = own
        return {_ATTRIBUTES: attributes} if attributes else {}

    def _taking_shared(
        self, state: Mapping[Any, Any], attributes: Mapping[str, Any]
    ) -> Callable[[], None]:
        every = self._holdings.classes.wrapped
        own = {kind: dict(attributes.get(class_name(kind), {})) for kind in every}

        contested = {key for some in own.values() for key in some.get(_STATE, ())}

        def take() -> None:
            for kind, wrapped in every.items():
                differing = own[kind].pop(_STATE, {})
                wrapped.changed_attributes = set(own[kind])
                wrapped.changed_state = set(contested)
                attributes = wrapped.first_attributes | own[kind]
                wrapped.shared = cloned(Shared(attributes, {**state, **differing}))

        return take

    def _forget_counts(self, group: dict[str, Any], saved: Mapping[str, Any]) -> None:
        """A state from before the first step has none of what steps put in a group."""
        for key in {ROUNDING_STEP, *self._holdings.classes.of(group).changed_settings} - {*saved}:
            group.pop(key, None)

    def prepare_to_take_over(
        self, entries: Entries, loaded: Mapping[str, Any]
    ) -> Callable[[], None]:
        super().prepare_to_take_over(entries, loaded)
        has_state = any(entries.get(x.param) for x in self._holdings.params.values())
        for index, group in self._holdings.external_groups().items():
            self._forget_counts(group, loaded["param_groups"][index])
        loading.copy_in(self._holdings, entries, loaded["param_groups"])
        numbers = {key for group in loaded["param_groups"] for key in group["params"]}
        unowned = {key: x for key, x in loaded["state"].items() if key not in numbers}
        take_shared = self._taking_shared(unowned, loaded.get(_ATTRIBUTES, {}))

        def take() -> None:
            take_shared()
            self._holdings.has_state = has_state
            self.device_steps.forget_memory()

        return take

    # ---- Checkpoints ----

    def arrays_to_save(self, notes: dict[str, Any]) -> list[abi.Array]:
        if not self._holdings.classes.wrapped:
            return []
        outlines, arrays = saved.arrays_to_save(self._holdings)
        shared = self.unowned_entries(), self.saved_beside().get(_ATTRIBUTES, {})
        notes[_NOTES] = {"state": outlines, "shared": encoded(shared, "the optimizer itself")}
        return arrays

    def arrays_to_load(self, notes: SavedNotes) -> tuple[list[abi.Array], Callable[[], None]]:
        holdings = self._holdings
        try:
            own = notes.all.get(_NOTES, {"state": {}, "shared": {"tuple": [{"dict": []}] * 2}})
            entries, arrays = saved.arrays_to_load(holdings, own["state"])
            take_shared = self._taking_shared(*decoded(own["shared"]))
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ValueError(
                f"{notes.cannot}: its notes do not fit this optimizer ({error!r})"
            ) from None
        dropped = [loading.drop_unused(holdings, bound, entry) for bound, entry in entries.items()]
        if any(dropped):
            warn_of_dropped_average()

        def take() -> None:
            take_shared()
            for group in holdings.external_groups().values():
                self._forget_counts(group, {})
                for param in group["params"]:
                    self.entries().pop(param, None)
            self.entries().update((bound.param, entry) for bound, entry in entries.items())
            holdings.has_state = bool(own["state"])
            self.device_steps.forget_memory()

        return arrays, take
