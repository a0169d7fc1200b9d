"""Runs the engine's collectives on a process group."""

import ctypes
import weakref
from collections.abc import Callable, Generator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from offstep._native import abi
from offstep._params.checks import DTYPES
from offstep._torch import cuda
from offstep._torch.distributed import describe_backend

_TYPES = {code: dtype for dtype, code in DTYPES.items()}
# PyTorch has renamed these.
_ALL_GATHER = ("all_gather_single", "all_gather_into_tensor")
_REDUCE_SCATTER = ("reduce_scatter_single", "reduce_scatter_tensor")

# A collective that is in flight when another fails cannot be stopped.
_never_freed: list[list[Tensor]] = []


def _function(names: tuple[str, ...]) -> Any:
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


def _callback(method: Callable[[Any], None], failures: list[BaseException]) -> Any:
    """ctypes would swallow an exception, and report success. A function can get a Ctrl-C before it
    enters its `try`, but a generator is resumed inside one."""
    reference = weakref.WeakMethod(method)

    def serve() -> Generator[int, Any, None]:
        status = 0
        while True:
            try:
                while True:
                    pointer = yield status
                    reference()(pointer.contents)  # type: ignore[misc]
                    status = 0
            except GeneratorExit:
                raise
            except BaseException as error:
                failures.append(error)
                status = 1

    server = serve()
    next(server)
    return abi.CollectiveCall(server.send)


class Collectives:
    """Serves the engine's requests with a backend's own collectives, such as NCCL's."""

    def __init__(self, group: Any, device: torch.device, timeout_seconds: float) -> None:
        self.group, self.device = group, device
        self.message_device = device  # for send and recv
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._timeout_seconds = timeout_seconds
        self._running: dict[int, list[Callable[[], Any]]] = {}  # what completes each slot
        self.targets: list[Tensor] = []  # whose memory a collective may be writing
        self._failures: list[BaseException] = []
        self._callbacks = [_callback(call, self._failures) for call in (self._start, self._wait)]

    def describe(self, reduce_gradients: bool) -> abi.Ranks:
        return abi.Ranks(
            rank=self.rank,
            world_size=self.size,
            device=abi.HOST if self.device.type == "cpu" else self.device.index,
            reduce_gradients=reduce_gradients,
            timeout_seconds=self._timeout_seconds,
            start=self._callbacks[0],
            wait=self._callbacks[1],
            applies_scale=True,
        )

    def global_rank(self, rank: int) -> int:
        return int(dist.get_global_rank(self.group, rank))

    def raise_failure(self) -> None:
        if not self._failures:
            return
        _never_freed.append(self.targets)
        error = self._failures.pop()
        if not isinstance(error, Exception):
            raise error
        raise RuntimeError(
            f"offstep: a collective failed on rank {self.rank}. Another rank is dead or late, has "
            "not made this call (all must, for step and save), or has run out of batches without "
            f"Join ({error})"
        ) from error

    def _tensor(self, address: int, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if self.device.type == "cuda":
            return cuda.bytes_at(address, size, self.device).view(dtype)
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)

    def _start(self, asked: abi.Collective) -> None:
        count, everyones = asked.count, asked.count * self.size
        # On the engine's stream, so that it follows the copies that fill its input.
        with cuda.on_stream(asked.stream, self.device):
            if asked.kind == abi.REDUCE_SCATTER:
                dtype = _TYPES[asked.dtype]
                rows = self._tensor(asked.input, everyones, dtype)
                own = self._tensor(asked.output, count, dtype)
                ending = self.reduce_scatter(own, rows, asked.scale)
            elif asked.kind == abi.ALL_GATHER:
                rows = self._tensor(asked.output, everyones, torch.uint8)
                ending = self.all_gather(rows, self._tensor(asked.input, count, torch.uint8))
            else:
                ending = [
                    self.broadcast(self._tensor(asked.output, count, torch.uint8), asked.root)
                ]
            self._running[asked.slot] = ending
            if (
                self.device.type == "cuda"
            ):  # this only keeps the stream from reading the result early
                self._wait(asked)

    def _wait(self, asked: abi.Collective) -> None:
        for finish in self._running.pop(asked.slot, ()):
            finish()

    # Each of these starts a collective, and returns what completes it.

    def broadcast(self, tensor: Tensor, rank: int) -> Any:
        work: Any = dist.broadcast(tensor, self.global_rank(rank), self.group, async_op=True)
        return work.wait

    def all_gather(self, rows: Tensor, own: Tensor) -> list[Any]:
        return [_function(_ALL_GATHER)(rows, own, group=self.group, async_op=True).wait]

    def reduce_scatter(self, own: Tensor, rows: Tensor, scale: float) -> list[Any]:
        if scale != 1:
            rows.mul_(scale)  # first, as DDP does, so that the sum cannot overflow
        return [_function(_REDUCE_SCATTER)(own, rows, group=self.group, async_op=True).wait]


class GlooCollectives(Collectives):
    """Serves them on gloo, whose own reduce-scatter and all-gather both make needless copies."""

    _SMALL_BYTES = 1 << 16

    def __init__(self, group: Any, device: torch.device, timeout_seconds: float) -> None:
        super().__init__(group, device, timeout_seconds)
        self.message_device = torch.device("cpu")
        self._spare: list[Tensor] = []

    def all_gather(self, rows: Tensor, own: Tensor) -> list[Any]:
        parts = list(rows.view(self.size, -1))
        if own.nbytes < self._SMALL_BYTES:
            return [dist.all_gather(parts, own, self.group, async_op=True).wait]
        parts[self.rank].copy_(own)
        return [self.broadcast(part, rank) for rank, part in enumerate(parts)]

    def reduce_scatter(self, own: Tensor, rows: Tensor, scale: float) -> list[Any]:
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or buffer.nbytes < rows.nbytes:
            with torch.inference_mode(False):
                buffer = torch.empty(rows.nbytes, dtype=torch.uint8, device=self.device)
        received = buffer[: rows.nbytes].view(rows.dtype)
        work: Any = dist.all_to_all_single(received, rows, group=self.group, async_op=True)

        # In the ranks' order, so that the bits do not depend on how tensors were packed.
        def add_up() -> None:
            first, *others = received.view(self.size, -1)
            if own.dtype == torch.float16:  # rounded once, so that small gradients survive
                total = first.float()
                for part in others:
                    total.add_(part)
                torch.mul(total, scale, out=own)
            else:
                torch.mul(first, scale, out=own)
                for part in others:
                    own.add_(part, alpha=scale)
            self._spare.append(buffer)

        return [work.wait, add_up]


def open_collectives(group: Any, device: torch.device) -> Collectives:
    try:
        is_gloo, timeout_seconds = describe_backend(group, device)
    except RuntimeError:
        raise ValueError(
            f"offstep: the parameters are on the {device.type} device, which the process group's "
            f"backend ({dist.get_backend(group)}) cannot reach. Move the model, or use another"
        ) from None
    # A little early, since NCCL's watchdog ends the process when the group's own time is up.
    return (GlooCollectives if is_gloo else Collectives)(group, device, 0.95 * timeout_seconds)
