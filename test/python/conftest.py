import pytest
import torch

from gpus import GPU, needs_gpus, no_violations, pytest_configure  # noqa: F401
from ranks import pytest_pyfunc_call  # noqa: F401
from support import Route, late_steps

_GPU = pytest.param(GPU, id="cuda", marks=needs_gpus())
_STREAMED = pytest.param(Route("cpu", "stream"), id="stream")
_IN_PLACE = pytest.param(Route("cpu", "in_place"), id="in_place")


@pytest.fixture(params=[_IN_PLACE, _GPU])
def route(request):
    return request.param


@pytest.fixture(params=[_STREAMED, _GPU])
def streamed(request):
    return request.param


@pytest.fixture
def late():
    with late_steps():
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
