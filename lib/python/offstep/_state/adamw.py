"""AdamW's hyperparameters, and its state as views of the engine's memory."""

import ctypes
import math
from collections.abc import Callable, Mapping
from itertools import starmap
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._dist.collectives import Collectives
from offstep._native import abi
from offstep._native.engine import Engine, StateLease
from offstep._native.interrupts import uninterrupted
from offstep._params.bound import BoundParam
from offstep._params.index import CLASS, is_external
from offstep._params.shards import from_byte_pairs
from offstep._state.average import warn_of_dropped_average
from offstep._state.consolidate import gather_state
from offstep._state.entry import (
    ARRAYS,
    EMA,
    REMAINDER,
    Averages,
    Part,
    is_held,
    local_address,
    own_part,
    require_loadable,
    view_of,
    wrapped,
)
from offstep._state.hyperparameters import native_group, normalize
from offstep._state.int8 import Int8Copies, Int8Moment, address_of
from offstep._state.notes import SavedNotes
from offstep._state.rule import Entries
from offstep._torch.autograd import edit_count
from offstep._torch.dtensor import local_of
from offstep._torch.holders import are_referenced_elsewhere, is_viewed_elsewhere
from offstep._torch.tensors import without_subclass_hooks
from offstep._weights.device_steps import DeviceSteps


class _Shown(NamedTuple):
    """How to tell that an entry is still the engine's own. Every step asks, for every tensor."""

    values_of: Callable[[Any], tuple[Tensor, ...]]
    address_of: Callable[[Tensor], int]
    addresses: list[int]
    edit_counts: dict[str, int]
    keys: tuple[str, ...] | None  # None if the values are wrappers, with no address of their own


class _AllShown(NamedTuple):
    """The same for all entries, laid out to be compared at once."""

    params: list[Tensor]
    # For each value that is shown: its parameter's index in `params`, its key and its address.
    places: list[int]
    keys: list[str]
    addresses: list[int]

    @classmethod
    def of(cls, shown: dict[BoundParam, _Shown]) -> "_AllShown":
        """Wrappers have addresses here but no keys, and so never match."""
        return cls(
            [x.param for x in shown],
            [at for at, x in enumerate(shown.values()) for _ in x.keys or ()],
            [key for x in shown.values() for key in x.keys or ()],
            [address for x in shown.values() for address in x.addresses],
        )


def _by_id(entries: Entries) -> dict[int, Any]:
    """Hashing a tensor runs Python code, and hashing its id does not."""
    return dict(zip(map(id, entries), entries.values(), strict=True))


def _bytes_of(values: Tensor) -> bytes:
    return ctypes.string_at(values.data_ptr(), values.nbytes)


class AdamWState:
    """Shows the engine's state in optimizer.state, and takes over whatever else is put there.

    So resetting or replacing an entry counts, as it does with torch's optimizers.
    """

    def __init__(
        self,
        engine: Engine,
        entries: Callable[[], Entries],
        device_steps: DeviceSteps | None = None,
    ) -> None:
        self._engine, self.entries = engine, entries
        self.int8_copies, self.device_steps = Int8Copies(), device_steps or DeviceSteps()
        self.clear()

    def set_groups(self, groups: list[dict[str, Any]]) -> None:
        for index, group in enumerate(groups):
            try:
                self._set_group(index, group)
            except KeyError as error:
                raise ValueError(f"offstep: parameter group {index} has no {error}") from None
            except (TypeError, ValueError) as error:
                raise type(error)(f"{error} (in parameter group {index})") from None

    def _set_group(self, index: int, group: dict[str, Any]) -> None:
        if is_external(group):
            raise ValueError(f"offstep: AdamW takes no {CLASS}. Use offstep.Offloaded")
        self._engine.set_group(index, native_group(group))
        normalize(group)

    def collect_edits(self) -> None:
        self.int8_copies.write_back()

    def forget_copies(self) -> None:
        self.int8_copies.forget()

    @torch.inference_mode(False)
    def clear(self) -> None:
        self.int8_copies.forget()
        self.views: dict[BoundParam, dict[str, Tensor]] = {}
        self.parts: dict[BoundParam, Part] = {}
        self._addresses: dict[BoundParam, list[int]] = {}  # of the views, in the engine's memory
        self._shown: dict[BoundParam, _Shown] = {}
        self._all_shown: _AllShown | None = None  # None after any change to _shown
        self._index_count = 0
        self._exact_steps = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._steps = self._exact_steps.float()  # torch's type; entries view its elements
        self._steps_as_read = b""

    def add(self, params: list[BoundParam], index_count: int, ranks: Collectives | None) -> None:
        lease, has_peers = StateLease(self._engine), bool(ranks and ranks.size > 1)
        for bound in params:
            state = self._engine.ask(abi.State, "get_state", bound.index)
            part = Part(state.first_element, state.element_count, bound.sliced and has_peers)
            self.parts[bound] = part
            self.views[bound] = self._new_views(bound, state, lease)
            self._addresses[bound] = [*map(address_of, self.views[bound].values())]
        if index_count > self._index_count:
            # In place, so that the entries' views follow. take_over() notes their new addresses.
            for counters in (self._exact_steps, self._steps):
                counters.resize_(index_count)[self._index_count :] = 0
            self._index_count = index_count

    def _new_views(
        self, bound: BoundParam, state: abi.State, lease: StateLease
    ) -> dict[str, Tensor]:
        keys = [key for key in ARRAYS if getattr(state, key)]
        with without_subclass_hooks():
            return {key: view_of(state, key, bound.local, self.parts[bound], lease) for key in keys}

    @torch.inference_mode(False)
    def reattach(self, params: list[BoundParam] | None = None) -> None:
        for bound in self.views if params is None else params:
            old = self.views[bound]
            if [*map(address_of, old.values())] == self._addresses[bound]:
                continue
            state = self._engine.ask(abi.State, "get_state", bound.index)
            new = self._new_views(bound, state, StateLease(self._engine))
            entry, shown = self.entries().get(bound.param, {}), self._shown.get(bound)
            # A queue's thread may have moved one in mid-step, so only an edited one is believed.
            for key, view in old.items():
                is_moved = key in entry and local_address(entry[key]) == address_of(view)
                if is_moved and shown and edit_count(view) == shown.edit_counts[key]:
                    entry[key] = wrapped(bound, key, new[key])
                    shown.edit_counts[key] = edit_count(new[key])
            self.views[bound] = new

    def is_held_elsewhere(self) -> bool:
        if are_referenced_elsewhere(starmap(self.entries, [()])):
            return True
        entries = self.entries()
        return (
            are_referenced_elsewhere(entries.values())
            or is_viewed_elsewhere(self._steps, known=1 + len(self._shown))
            or any(is_held(entries.get(x.param, {}), self.views[x]) for x in self._shown)
        )

    def fingerprint(self) -> object:
        entries = self.entries()
        values = (entries.get(x.param, {}).get(key) for x in self._shown for key in self.views[x])
        return [(id(x), isinstance(x, Tensor) and edit_count(local_of(x))) for x in values]

    def _read_steps(self) -> None:
        exact = self._exact_steps
        self._engine.call("get_step_counts", exact.data_ptr(), exact.numel())
        self._steps.copy_(exact)
        self._steps_as_read = _bytes_of(self._steps)

    def _recounted(self) -> set[int]:
        """The indices whose step counts were edited. Comparing bytes is faster than operators."""
        if _bytes_of(self._steps) == self._steps_as_read:
            return set()
        return set((self._steps != self._exact_steps.float()).nonzero().flatten().tolist())

    def take_over(self, entries: Entries) -> None:
        recounted = self._recounted()
        if not recounted and self._are_all_own(entries):
            return
        by_id = _by_id(entries)
        foreign = [
            bound
            for bound in self.views
            if not self._is_own(bound, by_id.get(id(bound.param))) or bound.index in recounted
        ]
        if not foreign:
            return
        for bound in foreign:
            require_loadable(entries.get(bound.param, {}), bound, self.parts[bound])
        self.reattach(foreign)
        live = {address for addresses in self._addresses.values() for address in addresses} - {0}
        sources = {x: self._sources(x, entries.get(x.param, {}), live) for x in foreign}

        def copy_in() -> None:
            for bound, entry in sources.items():
                self._load(bound, entry)
            self._read_steps()
            self._show([bound for bound in foreign if sources[bound]], entries)

        uninterrupted(copy_in)

    def _sources(
        self, bound: BoundParam, entry: Mapping[str, Any], live: set[int]
    ) -> dict[str, Any]:
        """What to copy in. A value that is another array of the live state, as when two entries
        are swapped, is cloned, since that array may be overwritten first."""
        sources = {key: entry[key] for key in self.views[bound] if key in entry}
        for key, value in sources.items():
            address = local_address(value) if isinstance(value, Tensor) else 0
            if address in live and address != address_of(self.views[bound][key]):
                sources[key] = value.clone()
        return {**sources, "step": int(entry["step"])} if entry else {}

    def show(self, also_unstepped: list[BoundParam] | None = None) -> None:
        self._read_steps()
        if len(self._shown) < len(self.views):
            steps = self._exact_steps.tolist()
            wanted = {*(x for x in self.views if steps[x.index]), *(also_unstepped or ())}
            new = [x for x in self.views if x in wanted and x not in self._shown]
            with torch.inference_mode(False):
                self._show(new, self.entries())

    def show_layout(self, params: list[BoundParam]) -> None:
        self.show(also_unstepped=params)

    def averages(self) -> Averages:
        self.reattach()
        return {bound: (views[EMA], self.parts[bound]) for bound, views in self.views.items()}

    def is_divided(self) -> bool:
        return any(self.entries().values()) and any(part.is_flat for part in self.parts.values())

    def gather(self, ranks: Collectives, to: int) -> Entries | None:
        return gather_state(self._engine, ranks, self.entries(), self.views, self.parts, to)

    def exported(self, entries: Entries) -> Entries:
        """Another optimizer would step an int8 moment in place, and round it with a bias."""
        values = (value for entry in entries.values() for value in entry.values())
        if not any(isinstance(local_of(value), Int8Moment) for value in values):
            return entries
        return {
            param: {key: self.int8_copies.of(value) for key, value in entry.items()}
            for param, entry in entries.items()
        }

    def unowned_entries(self) -> dict[Any, Any]:
        return {}

    def saved_beside(self) -> dict[str, Any]:
        return {}

    def prepare_to_take_over(
        self, entries: Entries, loaded: Mapping[str, Any]
    ) -> Callable[[], None]:
        if any(EMA in entries.get(x.param, ()) and EMA not in own for x, own in self.views.items()):
            warn_of_dropped_average()
        return lambda: None

    def arrays_to_save(self, notes: dict[str, Any]) -> list[abi.Array]:
        return []

    def arrays_to_load(self, notes: SavedNotes) -> tuple[list[abi.Array], Callable[[], None]]:
        return [], lambda: None

    def show_loaded(self) -> None:
        for bound in self.views:
            self.entries().pop(bound.param, None)
        self._shown, self._all_shown = {}, None
        self.show()

    def _are_all_own(self, entries: Entries) -> bool:
        """_is_own() for every entry, with no Python for any one. It may say no when they are."""
        self._all_shown = every = self._all_shown or _AllShown.of(self._shown)
        is_in_order = len(entries) == len(every.params) and all(map(is_, entries, every.params))
        own: list[Any] = list(
            entries.values() if is_in_order else map(_by_id(entries).get, map(id, every.params))
        )
        try:
            values: list[Any] = list(map(dict.get, map(own.__getitem__, every.places), every.keys))
            found = list(map(Tensor.data_ptr, values))
        except (TypeError, RuntimeError):
            return False
        return len(own) == len(self.views) and found == every.addresses

    def _is_own(self, bound: BoundParam, entry: Any) -> bool:
        shown = self._shown.get(bound)
        if hasattr(entry, "shape"):  # an array, which take_over() refuses by name
            return False
        if shown is None:
            return not entry
        values_of, address, addresses, *_ = shown
        try:
            return [*map(address, values_of(entry))] == addresses
        except (KeyError, TypeError, AttributeError, RuntimeError):
            return False

    def _load(self, bound: BoundParam, entry: Mapping[str, Any]) -> None:
        self._all_shown = None
        self._shown.pop(bound, None)
        for key, view in self.views[bound].items():
            value = from_byte_pairs(entry.get(key), bound.param)
            # torch's own load casts every tensor to the parameter's type, which ruins a master.
            if value is None or (key == REMAINDER and value.dtype != view.dtype):
                view.fill_(math.nan) if key == EMA else view.zero_()
                continue
            value = own_part(value, bound, self.parts[bound])
            if address_of(value) != address_of(view) or value.stride() != view.stride():
                view.copy_(value)
        self._engine.call("set_step_count", bound.index, int(entry.get("step", 0)))

    def _show(self, params: list[BoundParam], entries: Entries) -> None:
        for bound in params:
            views = self.views[bound]
            own = {"step": self._steps[bound.index]}
            own |= {key: wrapped(bound, key, view) for key, view in views.items()}
            entry = entries.setdefault(bound.param, {})
            for key in ("step", *ARRAYS):
                entry.pop(key, None)
            entry.update(own)
            is_usual = all(type(value) is Tensor for value in own.values())
            address = Tensor.data_ptr if is_usual else local_address
            counts = {key: edit_count(view) for key, view in views.items()}
            addresses = [*map(address, own.values())]
            self._all_shown = None
            self._shown[bound] = _Shown(
                itemgetter(*own), address, addresses, counts, tuple(own) if is_usual else None
            )
