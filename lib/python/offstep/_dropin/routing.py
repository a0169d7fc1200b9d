"""What the integrations share: putting methods in front of a framework's, and checkpoints."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from offstep._dist.groups import gather_json
from offstep._dropin import report, roll_call
from offstep._dropin.adopt import group_of, is_sharded, unwrapped
from offstep._dropin.settings import Settings
from offstep._optim import checkpoints
from offstep._optim.base import HostOptimizer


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
        if isinstance(target, cls):
            settings = target._offstep.then(settings)
        else:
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


def ours_among(optimizers: Iterable[Any]) -> dict[int, HostOptimizer]:
    inner = enumerate(map(unwrapped, optimizers))
    return {index: optimizer for index, optimizer in inner if isinstance(optimizer, HostOptimizer)}


@contextlib.contextmanager
def accumulating(optimizers: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in ours_among(optimizers).values():
            stack.enter_context(optimizer.accumulating())
        yield


def with_running_clipping(optimizers: Iterable[Any]) -> list[HostOptimizer]:
    return [x for x in ours_among(optimizers).values() if x._options.clipping == "running"]


def figures_for_log(optimizers: Iterable[Any]) -> dict[str, float]:
    return report.figures_of(list(ours_among(optimizers).values()))


def require_all_ranks(optimizers: Iterable[Any], call: str) -> None:
    sharded = list(filter(is_sharded, ours_among(optimizers).values()))
    for optimizer in sharded:
        optimizer.wait()  # so that this rank has started all the collectives of its last step
    roll_call.attend(map(group_of, sharded), call)


def _is_customized(optimizer: HostOptimizer, method: str) -> bool:
    hooks = [getattr(optimizer, f"_optimizer_{method}_{when}_hooks") for when in ("pre", "post")]
    function = getattr(getattr(optimizer, method), "__func__", None)
    return any(hooks) or function is not getattr(HostOptimizer, method)


def uses_folder(optimizer: Any) -> bool:
    """Hooks and overrides of state_dict() must see the state, so it is then saved as torch's is."""
    return isinstance(optimizer, HostOptimizer) and not _is_customized(optimizer, "state_dict")


def whole_state_dict(optimizer: HostOptimizer, is_wanted: bool) -> dict[str, Any]:
    """Is called on every rank, and gathers the slices to those that want them."""
    if optimizer._session.process_group is None:
        return optimizer.state_dict()
    optimizer._session.bind_shared(only_reads=True)
    if (ranks := optimizer._session.collectives) is None:
        return optimizer.state_dict()
    state_dict: dict[str, Any] = {}
    for rank, wants in enumerate(gather_json(ranks, is_wanted)):
        if wants:
            optimizer.consolidate_state_dict(to=rank)
            state_dict = optimizer.state_dict() if rank == ranks.rank else state_dict
    return state_dict


def folder_in(checkpoint: str | os.PathLike[str], index: int = 0) -> Path:
    return Path(checkpoint, "optimizer-offstep" + f"-{index}" * bool(index))


def marker(folder_name: str) -> dict[str, Any]:
    """Goes where the state dict would. With no groups, it makes a resume without offstep raise."""
    return {"offstep": folder_name, "state": {}, "param_groups": []}


def save(optimizer: HostOptimizer, folder: Path, is_writer: bool) -> None:
    """Of ranks that all hold the same whole state, one writes it."""
    if is_writer or is_sharded(optimizer):
        # Frameworks also save between micro-batches, and their own checkpoints have no gradients.
        checkpoints.save(optimizer._session, folder, allows_pending_sums=True)


def load_folder(optimizer: HostOptimizer, folder: Path) -> None:
    """Hooks and overrides of load_state_dict() get the folder's content as a state dict."""
    if not _is_customized(optimizer, "load_state_dict"):
        return optimizer.load(folder)
    groups = [dict(group) for group in optimizer.param_groups]
    optimizer.load(folder)
    with (
        replaced(optimizer, "_optimizer_state_dict_pre_hooks", {}),
        replaced(optimizer, "_optimizer_state_dict_post_hooks", {}),
        replaced(optimizer, "state_dict", functools.partial(HostOptimizer.state_dict, optimizer)),
    ):
        state_dict = copy.deepcopy(whole_state_dict(optimizer, is_wanted=True))
    for group, before in zip(optimizer.param_groups, groups, strict=True):
        group.update(before)  # a hook may compare the two
    optimizer.load_state_dict(state_dict)


def load(optimizer: HostOptimizer, folder: Path, state_dict: dict[str, Any]) -> None:
    """The marker decides: a later run without offstep would have left the folder behind."""
    if "offstep" in state_dict and folder.exists():
        load_folder(optimizer, folder)
    else:
        optimizer.load_state_dict(state_dict)


@contextlib.contextmanager
def loading_with(
    optimizer: HostOptimizer, load: Callable[[dict[str, Any]], None]
) -> Iterator[None]:
    """Sends a framework's or a wrapper's calls of load_state_dict() to `load`."""
    original = optimizer.load_state_dict

    def stand_in(state_dict: dict[str, Any]) -> None:
        with replaced(optimizer, "load_state_dict", original):
            load(state_dict)

    with replaced(optimizer, "load_state_dict", stand_in):
        yield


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
