"""Chooses the ranks that an optimizer shares its work with, and starts them from equal weights."""

import gc
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from offstep._dist.collectives import Collectives, open_collectives
from offstep._options import Options
from offstep._params.checks import is_plain, refuse_fsdp1
from offstep._params.index import ParamPosition
from offstep._torch import cuda
from offstep._torch.distributed import device_types
from offstep._torch.dtensor import is_dtensor
from offstep._torch.instances import instances_of, with_subclasses

_BROADCAST_BYTES = 32 << 20


def require_shardable(group: Any, options: Options) -> None:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "offstep: process_group must be a process group that this rank is in, such as "
            f"torch.distributed.group.WORLD, not {group!r}"
        )
    if options.offload_gradients and not options.reduce_gradients:
        raise ValueError(
            "offstep: offload_gradients takes each gradient before anything else can reduce it. "
            "Leave reduce_gradients=True, and leave out DistributedDataParallel"
        )


def _group_of_meshes(sharded: list[ParamPosition], given: Any) -> Any:
    meshes = {position.param.device_mesh: position.name for position in sharded}  # type: ignore[attr-defined]
    mesh = next(iter(meshes))
    group = given or (mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD)
    members = sorted(dist.get_process_group_ranks(group))
    # Others may be on a part of these ranks, and repeated on the rest.
    if not any(sorted(mesh.mesh.flatten().tolist()) == members for mesh in meshes):
        raise ValueError(
            f"offstep: {meshes[mesh]} is sharded over ranks {mesh.mesh.flatten().tolist()}, but "
            f"the norm would be taken over ranks {members}. Pass a process_group of the former"
        )
    return group


def collectives_for(positions: Iterable[ParamPosition], given_group: Any) -> Collectives | None:
    positions = list(positions)
    sharded = [position for position in positions if is_dtensor(position.param)]
    if sharded:
        group = _group_of_meshes(sharded, given_group)
        on_gpu = sharded[0].param.device_mesh.device_type == "cuda"  # type: ignore[attr-defined]
        device = cuda.current_device() if on_gpu else torch.device("cpu")
    elif given_group is not None and positions:
        group, device = given_group, positions[0].param.device
    else:
        return None
    return open_collectives(group, device)


def reachable_device(group: Any, params: Iterable[Tensor]) -> torch.device:
    """For collectives on data that may be anywhere."""
    kinds = device_types(group)
    own = next((param.device for param in params if param.device.type in kinds), None)
    return own or (torch.device("cpu") if "cpu" in kinds else cuda.current_device())


def gather_json(collectives: Collectives, value: Any) -> list[Any]:
    def gather(own: Tensor) -> Tensor:
        rows = torch.empty(collectives.size * own.numel(), dtype=own.dtype, device=own.device)
        for finish in collectives.all_gather(rows, own):
            finish()
        return rows.view(collectives.size, -1).cpu()

    data = json.dumps(value).encode()
    longest = int(gather(torch.tensor([len(data)], device=collectives.device)).max())
    own = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
    return [json.loads(bytes(row.tolist())) for row in gather(own.to(collectives.device))]


def _runs(params: list[Tensor]) -> Iterator[list[Tensor]]:
    run: list[Tensor] = []
    size = 0
    for param in params:
        if run and (size + param.nbytes > _BROADCAST_BYTES or param.dtype != run[0].dtype):
            yield run
            run, size = [], 0
        run.append(param.detach())
        size += param.nbytes
    if run:
        yield run


def start_from_rank_0(named: list[tuple[str, Tensor]], group: Any) -> None:
    """The engine does this too, but only once the first forward has used the weights."""
    for name, tensor in named:
        refuse_fsdp1(tensor, name)
    device = reachable_device(group, (tensor for _, tensor in named))
    collectives = open_collectives(group, device)
    lines = [
        f"{name} ({list(tensor.shape)}, {tensor.dtype}"
        f"{', on the meta device' * tensor.is_meta}{', sharded' * is_dtensor(tensor)})"
        for name, tensor in named
    ]
    first, *others = gather_json(collectives, lines)
    for rank, other in enumerate(others, 1):
        for expected, found in itertools.zip_longest(first, other, fillvalue="no more parameters"):
            if expected != found:
                raise ValueError(
                    f"offstep: the ranks disagree: rank 0 has {expected}, "
                    f"where rank {rank} has {found}"
                )

    whole = [tensor for _, tensor in named if not (tensor.is_meta or is_dtensor(tensor))]
    for run in _runs(sorted(whole, key=lambda param: str(param.dtype))):
        is_direct = is_plain(run[0]) and run[0].is_contiguous() and run[0].device == device
        if len(run) == 1 and is_direct:
            collectives.broadcast(run[0].view(-1).view(torch.uint8), 0)()
            continue
        flat = torch.cat([param.reshape(-1).to(device) for param in run])
        collectives.broadcast(flat.view(torch.uint8), 0)()
        for param, values in zip(run, flat.split([param.numel() for param in run]), strict=True):
            param.copy_(values.view(param.shape))


def rank_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_first_rank() -> bool:
    return (dist.get_rank() if rank_count() > 1 else int(os.environ.get("RANK", 0))) == 0


def find_ddp(params: Iterable[Tensor]) -> DistributedDataParallel | None:
    """DDP leaves no mark on its parameters, so it is sought out."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    ours = set(map(id, params))

    def search() -> DistributedDataParallel | None:
        wrappers = instances_of(with_subclasses(DistributedDataParallel))
        return next((x for x in wrappers if not ours.isdisjoint(map(id, x.parameters()))), None)

    if search() is None:
        return None
    gc.collect()  # it may have been dropped
    return search()
