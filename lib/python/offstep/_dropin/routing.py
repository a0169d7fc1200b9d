"""What the integrations share: putting methods in front of a framework's, and checkpoints."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from offstep._dropin.adopt import is_sharded, unwrapped
from offstep._dropin.settings import Settings
from offstep._optim import checkpoints
from offstep._optim.adamw import AdamW


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    names = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "_parts": (mixin, base),
    }
    # Python lets an object change only to a class whose first base has the old one's layout.
    return type(base.__name__, (type(base.__name__, (base,), {}), mixin, base), names)


def _blank(mixin: type, base: type) -> Any:
    return object.__new__(_mixed(mixin, base))


class Attached:
    """Goes in front of one object's class, so that it serves any subclass of the framework's."""

    _offstep: Settings
    _parts: tuple[type, type]

    @classmethod
    def attach(cls, target: Any, settings: Settings) -> None:
        if not isinstance(target, cls):
            target.__class__ = _mixed(cls, type(target))  # type: ignore[arg-type]
        target._offstep = settings

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (_blank, self._parts, *super().__reduce_ex__(protocol)[2:])  # for spawned ranks


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a module or an instance for a while."""
    own = vars(owner)
    old = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(old)


def ours_among(optimizers: Iterable[Any]) -> dict[int, AdamW]:
    inner = enumerate(map(unwrapped, optimizers))
    return {index: optimizer for index, optimizer in inner if isinstance(optimizer, AdamW)}


def folder_in(checkpoint: str | os.PathLike[str], index: int = 0) -> Path:
    return Path(checkpoint, "optimizer-offstep" + f"-{index}" * bool(index))


def marker(folder_name: str) -> dict[str, Any]:
    """Goes where the state dict would. With no groups, it makes a resume without offstep raise."""
    return {"offstep": folder_name, "state": {}, "param_groups": []}


def save(optimizer: AdamW, folder: Path, is_writer: bool) -> None:
    """Of ranks that all hold the same whole state, one writes it."""
    if is_writer or is_sharded(optimizer):
        # Frameworks also save between micro-batches, and their own checkpoints have no gradients.
        checkpoints.save(optimizer._session, folder, allows_pending_sums=True)


def load(optimizer: AdamW, folder: Path, state_dict: dict[str, Any]) -> None:
    """The marker decides: a later run without offstep would have left the folder behind."""
    if "offstep" in state_dict and folder.exists():
        optimizer.load(folder)
    else:
        AdamW.load_state_dict(optimizer, state_dict)


def remove_all_in(checkpoint: Path) -> None:
    """Removes our optimizers' files, and the folders that this leaves empty."""
    folders = list(checkpoint.glob("optimizer-offstep*"))
    for folder in folders:
        for path in [*folder.glob("manifest.json"), *folder.glob("offstep-*")]:
            path.unlink()
    for folder in [*folders, checkpoint]:
        with contextlib.suppress(OSError):
            folder.rmdir()


def is_ours_under_fsdp(checkpoint: str | os.PathLike[str], index: int) -> bool:
    """There no marker says which of two runs that used one folder came last."""
    ours = folder_in(checkpoint, index)
    for name in (f"optimizer_{index}", "optimizer" + f"_{index}" * bool(index) + ".bin"):
        if ours.exists() and Path(checkpoint, name).exists():
            raise ValueError(
                f"offstep: {checkpoint} has optimizer state from two runs, {name} and {ours.name}. "
                "Remove the one that does not belong to its weights"
            )
    return ours.exists()
