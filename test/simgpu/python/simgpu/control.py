"""What a test can set on the simulated GPU, and read from it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from simgpu import native, streams


def _set(name: str, value: float) -> None:
    if problem := native.set_setting(name.upper().encode(), repr(value).encode()):
        raise ValueError(problem.decode())


@contextlib.contextmanager
def settings(**values: float) -> Iterator[None]:
    """Takes the SIMGPU_* variables' names, in lower case and without the prefix."""
    with contextlib.ExitStack() as restore:
        for name, value in values.items():
            before = native.get_setting(name.upper().encode())
            _set(name, value)
            restore.callback(_set, name, before)
        yield


def take_violations() -> list[str]:
    """Lets all work finish, and returns the broken rules and failed kernels since the last call."""
    native.drain_all()
    return list(native.take_violations().decode().split("\f")[:-1])


@dataclass
class Cost:
    """What PyTorch asked of the GPUs. offstep's engine goes to the driver, and is not counted."""

    kernels: Counter[str] = field(default_factory=Counter)  # by operator
    copies: int = 0
    host_waits: int = 0

    @property
    def launches(self) -> int:
        return self.kernels.total() + self.copies


@contextlib.contextmanager
def counting() -> Iterator[Cost]:
    """The cost is filled in when the block ends."""
    kernels, copies, host_waits = streams.launched.copy(), native.copies(), native.host_waits()
    cost = Cost()
    yield cost
    cost.kernels = streams.launched - kernels
    cost.copies = native.copies() - copies
    cost.host_waits = native.host_waits() - host_waits


def kernel_seconds() -> float:
    """The time that the bytes of all kernels launched so far take, at SIMGPU_GPU_GBPS."""
    return float(native.kernel_seconds())


def host_bytes() -> int:
    """All that has shared SIMGPU_HOST_GBPS so far, offstep's copies included."""
    return int(native.host_bytes())
