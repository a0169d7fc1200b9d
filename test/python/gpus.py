"""Marks for tests on CUDA tensors, which run on real GPUs and on simulated ones alike."""

import contextlib
import sys

import pytest
import torch
import torch.distributed as dist

from offstep._torch import cuda
from support import Route

GPU = Route("cuda", "auto")
SIMULATED = "simgpu.install" in sys.modules


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a CUDA GPU")


def stall():
    """Holds up the current stream for about a tenth of a second."""
    torch.cuda._sleep(150_000_000)


def collective_in_flight():
    """On a stream and a group of its own, so that nothing else waits for it."""
    group = dist.new_group()
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            stall()
        dist.all_reduce(torch.ones(1, device="cuda"), group=group, async_op=True)


def by_address(tensor):
    """A view that PyTorch does not know of, and that offstep therefore cannot guard."""
    return cuda.bytes_at(tensor.data_ptr(), tensor.nbytes, tensor.device).view(tensor.dtype)


def simulating(**settings):
    """A real GPU keeps its own pace."""
    if not SIMULATED:
        return contextlib.nullcontext()
    from simgpu import control

    return control.settings(**settings)


def needs_gpus(count=1):
    enough = torch.cuda.device_count() >= count
    reason = f"needs {count} GPU{'s' * (count > 1)}; tools/dev sim --gpus {count} simulates that"
    return [pytest.mark.gpu, pytest.mark.skipif(not enough, reason=reason)]


def require_no_violations():
    """The simulator knows of broken driver rules and failed kernels that nobody was told of."""
    if SIMULATED:
        from simgpu import control

        violations = control.take_violations()
        assert not violations, "\n".join(violations)


@pytest.fixture(autouse=True)
def no_violations():
    yield
    require_no_violations()
