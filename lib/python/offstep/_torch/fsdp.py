"""Makes FSDP2 wait for the shards that it is about to gather.

A module's own hook would be too late for whatever FSDP prefetches, so this goes in front of the
one method through which every all-gather passes. That method is private to FSDP. Where it is not
found, FSDP's views of the shards count as anyone else's, so step() waits for those shards itself.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from offstep._torch.dtensor import local_of
from offstep._torch.holders import tensors_behind


def is_fsdp_module(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _groups_of(module: nn.Module) -> Iterator[Any]:
    if is_fsdp_module(module):
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            if hasattr(group, "unshard") and hasattr(group, "fsdp_params"):
                yield group


def reshard_owners_of(params: Iterable[Tensor]) -> None:
    """After a forward with no backward, FSDP keeps the root's gathered weights for the next."""
    from torch.distributed._composable_state import _module_state_mapping

    ids = set(map(id, params))
    groups = {id(x): x for module in list(_module_state_mapping) for x in _groups_of(module)}
    for group in groups.values():
        if any(id(member.sharded_param) in ids for member in group.fsdp_params):
            group.reshard()


def is_fsdp1(tensor: Tensor) -> bool:
    """FullyShardedDataParallel's shards look like whole tensors, but for these marks."""
    return getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False)


class UnshardGuards:
    """Wraps each of a model's FSDP groups, so that it awaits its shards before gathering them."""

    def __init__(self, await_param: Callable[[Tensor], None]) -> None:
        self._await_param = await_param
        self._groups: dict[int, Any] = {}
        self._members: dict[int, Any] = {}

    def watch(self, model: nn.Module) -> None:
        for group in (x for module in model.modules() for x in _groups_of(module)):
            if id(group) in self._groups:
                continue
            self._groups[id(group)] = group
            # One guard serves every optimizer.
            group.offstep_watchers = getattr(group, "offstep_watchers", 0) + 1
            if group.offstep_watchers == 1:
                group.unshard = self._guarded(group, group.unshard)
        self.refresh()

    def _guarded(self, group: Any, unshard: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any, **options: Any) -> Any:
            for member in group.fsdp_params:
                self._await_param(member.sharded_param)
            return unshard(*arguments, **options)

        return guarded

    def refresh(self) -> None:
        """Loading or materializing the model can replace its sharded parameters."""
        members = (member for group in self._groups.values() for member in group.fsdp_params)
        self._members = {id(member.sharded_param): member for member in members}

    def tensors_on(self, param: Tensor) -> int:
        """How many tensors share the parameter's memory, if only FSDP has views of it."""
        if (member := self._members.get(id(param))) is None:
            return 1
        return tensors_behind(local_of(param), member._sharded_param_data)

    def close(self) -> None:
        for group in self._groups.values():
            group.offstep_watchers -= 1
            if group.offstep_watchers == 0:
                del group.unshard
        self._groups.clear()
        self._members.clear()
