import pytest
import torch

from gpus import GPU, needs_gpus, no_violations, pytest_configure  # noqa: F401
from offstep._engine import Engine
from ranks import pytest_pyfunc_call  # noqa: F401
from support import Route

_GPU = pytest.param(GPU, id="cuda", marks=needs_gpus())
_STREAMED = pytest.param(Route("cpu", "stream"), id="stream")
_IN_PLACE = pytest.param(Route("cpu", "in_place"), id="in_place")


@pytest.fixture(params=[_IN_PLACE, _STREAMED, _GPU])
def route(request):
    return request.param


@pytest.fixture(params=[_STREAMED, _GPU])
def streamed(request):
    return request.param


@pytest.fixture
def late(monkeypatch):
    """Lets no update start until something waits for it, so that an unguarded read is stale."""
    call, held = Engine.call, []

    def delayed(engine, name, *arguments):
        if name == "step" and arguments[0].overlap and not arguments[0].gradient_count:
            held.append(arguments[0])
            return
        if held and name != "set_stream":
            call(engine, "step", held.pop())
        call(engine, name, *arguments)

    monkeypatch.setattr(Engine, "call", delayed)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
