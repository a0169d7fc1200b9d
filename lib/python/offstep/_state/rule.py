"""The seam for an update rule's hyperparameters and state."""

from collections.abc import Callable, MutableMapping
from typing import Any, Protocol

from torch import Tensor

from offstep._native.engine import Engine
from offstep._params.bound import BoundParam

Entries = MutableMapping[Tensor, Any]  # as in optimizer.state


class RuleState(Protocol):
    """Keeps one update rule's state, and optimizer.state, in agreement. A session knows no more of
    the rule than this. The engine is at rest during every call but set_groups."""

    def __init__(self, engine: Engine, entries: Callable[[], Entries]) -> None: ...

    def set_groups(self, groups: list[dict[str, Any]]) -> None:
        """Checks the hyperparameters, and takes them for the next step."""

    def add(self, params: list[BoundParam], index_count: int, has_peers: bool) -> None:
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

    def show(self, also_unstepped: list[BoundParam] | None = None) -> None:
        """Brings optimizer.state up to date after a step."""

    def show_loaded(self) -> None:
        """Does so after all the state has been replaced."""

    def clear(self) -> None:
        """Is called when the engine has stopped. The entries keep the state for the next one."""
