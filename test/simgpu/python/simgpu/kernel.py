"""What the dispatcher calls in place of a CUDA kernel."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from simgpu import native, streams
from simgpu.launch import Arguments, Outcome, allocate_results, resize_arguments
from simgpu.on_cpu import Compute, computation_of, takes_generator
from simgpu.tensors import CPU, alias, leaves_of, scratch_like
from simgpu.traffic import moved_bytes

_C = torch._C
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = ("index", "_index_put_impl_")
# A float argument decides a result's shape only in these.
_SIZED_BY_FLOATS = ("arange", "range", "upsample", "_upsample")


class Kernel:
    """Allocates an operator's results and returns them, and queues the computation.

    The results' layouts come from a rehearsal on zeros, once for each layout of the arguments. So
    an error in the arguments is raised at once, and one in the values later, as on a GPU.
    """

    def __init__(self, op: OpOverload) -> None:
        self._op = op
        self._name = op.name()
        self._family = op.overloadpacket.__name__
        self._outcomes: dict[tuple[Any, ...], Outcome] = {}

    @functools.cached_property
    def _compute(self) -> Compute:
        return computation_of(self._op)

    @functools.cached_property
    def _is_random(self) -> bool:
        return takes_generator(self._op)

    @functools.cached_property
    def _is_data_dependent(self) -> bool:
        return not _DATA_DEPENDENT.isdisjoint(self._op.tags)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        was_stopped = native.stop_clock(True)
        try:
            return self._call(args, kwargs)
        finally:
            native.stop_clock(was_stopped)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
            leaves = leaves_of([args, list(kwargs.values())])
            if self._family.startswith("_foreach_") and not _suits_one_kernel(args):
                return self._op._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
            device = self._device_of(leaves)
            with torch.cuda._DeviceGuard(device.index):
                return self._launch(device, leaves, args, kwargs)

    def _device_of(self, leaves: list[Any]) -> torch.device:
        devices = {x.device for x in leaves if isinstance(x, Tensor) and (x.is_cuda or x.ndim)}
        devices |= {x for x in leaves if isinstance(x, torch.device)}
        if self._family in _INDEXING and leaves[0].is_cuda:
            devices.discard(CPU)
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {found} ({self._name})"
            )
        index = devices.pop().index if devices else None
        return torch.device("cuda", _C._cuda_getDevice() if index is None else index)

    def _launch(
        self, device: torch.device, leaves: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        streams.launched[self._name] += 1
        compute, stream = self._compute, _C._cuda_getCurrentRawStream(device.index)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        seed = None
        if self._is_random:
            seed = _next_seed(device, leaves)
            args = tuple(x for x in args if not isinstance(x, torch.Generator))

        if self._makes_host_wait(tensors):
            native.check(native.synchronize(stream))
            return self._run_now(device, tensors, Arguments(args, kwargs, alias), seed)
        key = (*kwargs, *map(self._signature, leaves))
        if key not in self._outcomes:
            # Zeros may be at fault. If the arguments are, the true values fail too.
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                zeros = Arguments(args, kwargs, scratch_like)
                self._outcomes[key], results = zeros.observe(compute, seed)
                self._outcomes[key].moved_bytes = moved_bytes(self._op, args, kwargs, results)
        if (outcome := self._outcomes.get(key)) is None:
            native.check(native.drain(stream))
            return self._run_now(device, tensors, Arguments(args, kwargs, alias), seed)

        resize_arguments(outcome, tensors)
        arguments = Arguments(args, kwargs, alias)
        results, store = allocate_results(outcome, tensors, device)
        is_capturing = _C._cuda_isCurrentStreamCapturing()
        moved = outcome.moved_bytes
        streams.enqueue(
            stream, lambda: store(arguments.pass_to(compute, seed)), is_capturing, moved
        )
        return results

    def _run_now(
        self, device: torch.device, tensors: list[Tensor], arguments: Arguments, seed: int | None
    ) -> Any:
        outcome, computed = arguments.observe(self._compute, seed)
        resize_arguments(outcome, tensors)
        for place in (layout.argument for layout in outcome.resized):
            assert place is not None
            alias(tensors[place]).copy_(arguments.tensors[place])
        results, store = allocate_results(outcome, tensors, device)
        store(computed)
        return results

    def _makes_host_wait(self, tensors: list[Tensor]) -> bool:
        """Whether the host needs the values, for a result or for its size."""
        if self._family == "index":
            return any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
        return self._is_data_dependent

    def _signature(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.dtype, value.shape, value.stride(), value.is_cuda
        if isinstance(value, torch.Generator):
            return None
        if isinstance(value, float) and not self._family.startswith(_SIZED_BY_FLOATS):
            return float
        return type(value), value


def _suits_one_kernel(args: tuple[Any, ...]) -> bool:
    """Otherwise a GPU's _foreach_ operator takes the tensors one by one."""
    listed = [x for arg in args if isinstance(arg, list) for x in arg if isinstance(x, Tensor)]
    first = args[0] if isinstance(args[0], list) else listed
    return len({x.device for x in listed}) == 1 and len({x.dtype for x in first}) == 1


def _next_seed(device: torch.device, leaves: list[Any]) -> int:
    """The device's generator decides the numbers, so that saving and restoring its state works."""
    given = (x for x in leaves if isinstance(x, torch.Generator))
    generator = next(given, torch.cuda.default_generators[device.index])
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return hash((generator.initial_seed(), offset)) % 2**63
