"""Other classes' state in a checkpoint's folder, and on the way to one rank.

An entry's *outline* is its JSON, in which each tensor with dimensions is only described.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._classes.holdings import Holdings
from offstep._classes.pinned import require_host_room
from offstep._dist.collectives import Collectives
from offstep._dist.groups import gather_json
from offstep._native import abi
from offstep._params.bound import BoundParam
from offstep._params.checks import memory_order
from offstep._state.consolidate import receive, require_gatherable, send
from offstep._state.notes import decoded, encoded, type_name, type_named
from offstep._torch.dtensor import local_of

_SAFETENSORS_TYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip


class Described(NamedTuple):
    """A whole tensor of the state. Its elements are saved in the order that they have in memory."""

    dtype: str
    shape: list[int]
    order: list[int]

    def part(self, bound: BoundParam, holds: bool) -> tuple[int, list[int]]:
        """The first element and the shape of what a rank has of it."""
        if bound.shard and self.shape == list(bound.param.shape):
            return bound.shard.first, list(bound.form.shape)
        return 0, self.shape if holds else [0] * len(self.shape)

    def empty(self, shape: list[int]) -> Tensor:
        made = torch.empty(
            [shape[x] for x in self.order], dtype=type_named(self.dtype), device="cpu"
        )
        return made.permute([self.order.index(dim) for dim in range(len(shape))]).detach()

    def flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().permute(self.order).contiguous().view(-1).cpu()


def _outline(bound: BoundParam, entry: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    flats = []

    def describe(tensor: Tensor) -> Described:
        tensor = local_of(tensor)
        is_shard = bound.shard and tensor.shape == bound.form.shape
        shape, order = (
            (bound.param.shape, bound.order) if is_shard else (tensor.shape, memory_order(tensor))
        )
        if type_name(tensor.dtype) not in _SAFETENSORS_TYPES:
            raise TypeError(
                f"offstep: a checkpoint cannot hold the {tensor.dtype} state of {bound.name}"
            )
        described = Described(type_name(tensor.dtype), list(shape), order)
        flats.append(described.flat(tensor))
        return described

    return encoded(entry, f"the state of {bound.name}", describe), flats


def _described_in(outline: Any) -> list[Described]:
    found: list[Described] = []
    decoded(outline, lambda items: found.append(Described(*items)))
    return found


def outlines(
    holdings: Holdings, call: str
) -> tuple[dict[str, Any], dict[BoundParam, list[Tensor]]]:
    """Collective. Those of every rank's entries, by index; and this rank's tensors for them."""
    own: dict[str, Any] = {}
    flats, failure = {}, None
    try:
        for bound in filter(holdings.entry_of, holdings.params.values()):
            own[str(bound.index)], flats[bound] = _outline(bound, holdings.entry_of(bound))
    except TypeError as error:
        failure = str(error)
    told = [(failure, own)]
    if holdings.ranks:
        holdings.engine.call("agree", call.encode())
        told = gather_json(holdings.ranks, told[0])
    for failure, _ in told:
        if failure:
            raise TypeError(failure)
    merged = {key: outline for _, some in told for key, outline in some.items()}
    return dict(sorted(merged.items(), key=lambda item: int(item[0]))), flats


def _listed(bound: BoundParam, described: Described, flat: Tensor | None) -> abi.Array:
    array = abi.Array(
        name=f"the state of tensor {bound.index}".encode(),
        type=_SAFETENSORS_TYPES[described.dtype].encode(),
        total=torch.Size(described.shape).numel(),
    )
    if flat is not None and flat.numel():
        array.values, array.count = flat.data_ptr(), flat.numel()
        array.first, array.held = described.part(bound, True)[0], flat
    return array


def arrays_to_save(holdings: Holdings) -> tuple[dict[str, Any], list[abi.Array]]:
    every, flats = outlines(holdings, "save()")
    arrays = []
    for key, outline in every.items():
        bound = holdings.params[int(key)]
        for at, described in enumerate(_described_in(outline)):
            arrays.append(_listed(bound, described, flats[bound][at] if bound in flats else None))
    return every, arrays


def arrays_to_load(
    holdings: Holdings, every: dict[str, Any]
) -> tuple[dict[BoundParam, Any], list[abi.Array]]:
    """New entries for this rank, whose tensors the engine is to fill."""
    params = [holdings.params[int(key)] for key in every]
    sizes = (
        torch.Size(x.part(bound, holdings.holds(bound))[1]).numel() * type_named(x.dtype).itemsize
        for bound, outline in zip(params, every.values(), strict=True)
        for x in _described_in(outline)
    )
    require_host_room(sum(sizes), "the loaded state, beside any that it replaces,")
    entries, arrays = {}, list[abi.Array]()

    def make_for(bound: BoundParam) -> Callable[[Any], Tensor]:
        def make(items: Any) -> Tensor:
            described = Described(*items)
            tensor = described.empty(described.part(bound, holdings.holds(bound))[1])
            arrays.append(_listed(bound, described, described.flat(tensor)))
            return tensor

        return make

    for bound, outline in zip(params, every.values(), strict=True):
        entry = decoded(outline, make_for(bound))
        if holdings.holds(bound):
            entries[bound] = entry
    return entries, arrays


def gather(holdings: Holdings, ranks: Collectives, to: int) -> dict[Tensor, Any]:
    """Collective. Returns the whole entries on rank `to`, and none on the others."""
    every, flats = outlines(holdings, f"consolidate_state_dict(to={to})")
    params = [holdings.params[int(key)] for key in every]
    require_gatherable(params)
    described = dict(zip(params, map(_described_in, every.values()), strict=True))
    own = [
        (bound.index, at, described[bound][at].part(bound, True)[0], flat.numel())
        for bound, some in flats.items()
        for at, flat in enumerate(some)
    ]
    told = gather_json(ranks, own)
    sources = [flat for some in flats.values() for flat in some]
    if ranks.rank != to:
        send(sources, to, ranks)
        return {}
    whole = {bound.index: [x.empty(x.shape) for x in described[bound]] for bound in params}
    for rank, parts in enumerate(told):
        targets = [
            described[holdings.params[index]][at].flat(whole[index][at]).narrow(0, first, count)
            for index, at, first, count in parts
        ]
        if rank != to:
            receive(targets, rank, ranks)
        for target, source in zip(targets, sources, strict=True) if rank == to else ():
            target.copy_(source)
    return {
        bound.param: decoded(outline, lambda _, left=whole[bound.index]: left.pop(0))
        for bound, outline in zip(params, every.values(), strict=True)
    }
