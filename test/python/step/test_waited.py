"""waited_seconds and bound in stats(). Each limit leaves room for a very busy machine."""

import json
import time

import pytest
import torch

from gpus import GPU, SIMULATED, needs_gpus, simulating
from support import IN_PLACE, backward_with, give_gradients, noise_like, run

slowed = [*needs_gpus(), pytest.mark.skipif(not SIMULATED, reason="needs a link that is slow")]
MODES = [{}, {"offload_gradients": True}, {"step_in_backward": True}]


def test_on_the_cpu_it_is_how_long_the_caller_waited():
    params = IN_PLACE.params(shapes=[(1 << 22,)])
    optimizer = IN_PLACE.adamw(params)
    assert (optimizer.stats()["waited_seconds"], optimizer.stats()["bound"]) == (0, "none")
    run(optimizer, params, range(2))
    optimizer.step()
    stats = optimizer.stats()
    assert 0 < stats["waited_seconds"] <= stats["step_seconds"]
    assert stats["bound"] in ("cores", "host_memory")


@pytest.mark.parametrize("mode", [pytest.param(x, marks=slowed) for x in MODES], ids=str)
def test_a_slow_link_is_named_and_shows_in_the_trace(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFSTEP_TRACE", str(tmp_path / "trace.json"))
    params = GPU.params(shapes=[(100_000,)])
    optimizer = GPU.adamw(params, **mode)
    for gbps in (1.0, 0.002):  # the copy each way then takes 0.2 s
        with simulating(link_gbps=gbps):
            start = time.monotonic()
            backward_with(params, noise_like(params, 0))
            optimizer.step()
    assert 0.15 < optimizer.stats()["waited_seconds"] < time.monotonic() - start
    assert optimizer.stats()["bound"] == "link"
    events = json.loads((tmp_path / "trace.json").read_text())
    (idle,) = (x["tid"] for x in events if x.get("args", {}).get("name") == "idle")
    assert sum(x["dur"] for x in events if x["ph"] == "X" and x["tid"] == idle) > 0.15e6


@pytest.mark.parametrize("mode", [pytest.param(x, marks=needs_gpus()) for x in MODES], ids=str)
def test_waiting_for_the_users_own_kernels_does_not_count(mode):
    params = GPU.params(shapes=[(100,)])
    run(optimizer := GPU.adamw(params, **mode), params, range(2))
    give_gradients(params, 0)
    torch.cuda._sleep(2_000_000_000)
    optimizer.step()
    assert optimizer.stats()["waited_seconds"] < optimizer.stats()["step_seconds"] / 2
