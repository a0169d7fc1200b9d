"""The state is on the GPU only a few tensors at a time, and on the host only once."""

import gc
import threading

import pytest
import torch

from classes import momentum, params_on
from gpus import needs_gpus
from support import MODES, backward_with, give_gradients

pytestmark = needs_gpus()
SHAPE, STATE_BYTES = (512, 512), 4 * 512 * 512


def iterate(optimizer, params):
    backward_with(params, [torch.tensor(1.0)] * len(params))
    optimizer.step()
    optimizer.zero_grad()
    optimizer.wait()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_peak_does_not_grow_with_the_model_and_nothing_stays(dtype, mode):
    peaks = []
    for count in (12, 24):
        params = params_on("cuda", dtype, [SHAPE] * count)
        gc.collect()
        before = torch.cuda.memory_allocated()
        optimizer = momentum(params, bucket_bytes=1 << 18, **MODES[mode])
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            iterate(optimizer, params)
        assert torch.cuda.memory_allocated() == before
        gradients = count * params[0].nbytes * (mode == "default")
        peaks.append(torch.cuda.max_memory_allocated() - before - gradients)
        del optimizer, params
    assert peaks[1] <= peaks[0] + STATE_BYTES and peaks[1] < 12 * STATE_BYTES


@pytest.mark.parametrize(
    ("options", "per_param", "up", "down"),
    [
        ({}, 4, 4, 4),
        ({"max_grad_norm": 1.0}, 4, 4, 4),
        ({"offload_gradients": True}, 6, 6, 6),
        ({"step_in_backward": True}, 4, 4, 4),
        ({"ema_decay": 0.9}, 8, 8, 8),
    ],
    ids=str,
)
def test_host_memory_and_traffic_are_the_state_and_the_modes_gradients(
    options, per_param, up, down
):
    params = params_on("cuda", torch.bfloat16, [SHAPE] * 16)
    optimizer, count = momentum(params, bucket_bytes=1 << 16, **options), 16 * params[0].numel()
    iterate(optimizer, params)
    first = optimizer.stats()
    iterate(optimizer, params)
    stats = optimizer.stats()
    assert per_param * count <= stats["host_bytes"] <= 1.05 * per_param * count
    assert stats["pinned_bytes"] >= per_param * count
    assert stats["bytes_to_device"] - first["bytes_to_device"] == up * count
    assert stats["bytes_to_host"] - first["bytes_to_host"] == down * count


@pytest.mark.parametrize("mode", ["default", "offload_gradients"])
def test_hundreds_of_tiny_tensors_go_up_in_one_copy(mode):
    params = params_on("cuda", torch.bfloat16, [(5,)] * 300)
    optimizer = momentum(params, **MODES[mode])
    iterate(optimizer, params)
    backward_with(params, [torch.tensor(1.0)] * len(params))
    optimizer.clip_grad_norm_(1.0)
    before = optimizer.stats()["copies"]
    optimizer.step()
    assert optimizer.stats()["copies"] - before == 2 + (mode != "default")


def test_optimizers_that_are_dropped_leave_no_memory_or_threads():
    def mapped_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096

    params, found = params_on("cuda", shapes=[(2048, 1024)]), []
    give_gradients(params, 0)
    for _ in range(12):
        momentum(params).step()
        found.append((mapped_bytes(), threading.active_count()))
    assert found[-1][0] - found[3][0] < 3 * params[0].nbytes and found[-1][1] == found[3][1]
