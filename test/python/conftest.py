import pytest
import torch

from ranks import pytest_pyfunc_call  # noqa: F401
from support import Route

_GPU = pytest.param(
    Route("cuda", "auto"),
    id="cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)
_STREAMED = pytest.param(Route("cpu", "stream"), id="stream")
_IN_PLACE = pytest.param(Route("cpu", "in_place"), id="in_place")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a CUDA GPU")


@pytest.fixture(params=[_IN_PLACE, _STREAMED, _GPU])
def route(request):
    return request.param


@pytest.fixture(params=[_STREAMED, _GPU])
def streamed(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
