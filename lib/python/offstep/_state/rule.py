"""The seam for an update rule's hyperparameters and state."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Protocol

from torch import Tensor

from offstep._dist.collectives import Collectives
from offstep._native import abi
from offstep._native.engine import Engine
from offstep._params.bound import BoundParam
from offstep._state.entry import Averages
from offstep._state.notes import SavedNotes
from offstep._weights.device_steps import DeviceSteps

Entries = MutableMapping[Tensor, Any]  # as in optimizer.state


class RuleState(Protocol):
    """Keeps one update rule's state, and optimizer.state, in agreement. A session knows no more of
    the rule than this. The engine is at rest during every call but set_groups."""

    @property
    def device_steps(self) -> DeviceSteps: ...

    def set_groups(self, groups: list[dict[str, Any]]) -> None:
        """Checks the hyperparameters, and takes them for the next step."""

    def add(self, params: list[BoundParam], index_count: int, ranks: Collectives | None) -> None:
        """Starts to keep state for parameters that have just been bound."""

    def collect_edits(self) -> None:
        """Applies to the state any edits of the copies that state dicts hold."""

    def forget_copies(self) -> None:
        """Is called when training goes on. Later edits of those copies do not count."""

    def reattach(self) -> None:
        """Replaces views that torch has moved to shared memory, as it does to send them away."""

    def is_held_elsewhere(self) -> bool:
        """Whether other code could read the state without asking the optimizer for it."""

    def fingerprint(self) -> object:
        """Changes when an entry is replaced, removed or edited, other than through `.data`."""

    def take_over(self, entries: Entries) -> None:
        """Copies in each entry that the user has put there, or reset."""

    def show(self) -> None:
        """Brings optimizer.state up to date after a step."""

    def show_layout(self, params: list[BoundParam]) -> None:
        """Gives these an entry before their first step, for torch.distributed.checkpoint."""

    def show_loaded(self) -> None:
        """Does so after all the state has been replaced."""

    def clear(self) -> None:
        """Is called when the engine has stopped. The entries keep the state for the next one."""

    def averages(self) -> Averages:
        """This rank's part of the average of each bound parameter."""

    # ---- State dicts and checkpoints ----

    def is_divided(self) -> bool:
        """Whether other ranks hold some of the state, in a form that no state dict has."""

    def gather(self, ranks: Collectives, to: int) -> Entries | None:
        """Collective. Returns the whole state on rank `to`."""

    def exported(self, entries: Entries) -> Entries:
        """These as a state dict has them."""

    def unowned_entries(self) -> dict[Any, Any]:
        """What a state dict's "state" has for no parameter."""

    def saved_beside(self) -> dict[str, Any]:
        """Its keys beside "state" and "param_groups"."""

    def prepare_to_take_over(
        self, entries: Entries, loaded: Mapping[str, Any]
    ) -> Callable[[], None]:
        """Does all that can fail in loading a state dict. Returns what take_over() must follow."""

    def arrays_to_save(self, notes: dict[str, Any]) -> list[abi.Array]:
        """Collective. Lists the state that the engine lacks, and describes it in `notes`."""

    def arrays_to_load(self, notes: SavedNotes) -> tuple[list[abi.Array], Callable[[], None]]:
        """Makes room for that state. Also returns what takes it over once it has been read."""


Rule = Callable[[Engine, Callable[[], Entries]], RuleState]
