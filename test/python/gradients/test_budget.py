"""gpu_gradient_bytes: gradients on their way to the host, and sums that stay on the GPU."""

import pytest
import torch
from torch import nn

from gpus import GPU, needs_gpus, stall
from offstep._native.engine import Engine
from support import (
    OverwritesItsGradient,
    Twin,
    accumulate,
    assert_same_bits,
    backward_with,
    noise_like,
    snapshot,
)

pytestmark = needs_gpus()
AMPLE = 1 << 40
every_mode = pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])


@every_mode
def test_backward_does_not_wait_for_the_gradient_that_it_has_just_made(mode, monkeypatch):
    params, calls, call = GPU.params(shapes=[(100_000,)] * 5), [], Engine.call
    optimizer = GPU.adamw(params, bucket_bytes=1, **{mode: True})
    monkeypatch.setattr(Engine, "call", lambda *args: (calls.append(args[1:3]), call(*args))[1])
    backward_with(params, noise_like(params, 0))
    for index in range(1, 5):
        assert calls.index(("gradient_ready", index - 1)) < calls.index(
            ("before_gradient_write", index)
        )
    optimizer.step()


@every_mode
def test_a_budget_below_one_gradient_holds_one_at_a_time_and_changes_no_bit(mode):
    results, peaks = [], []
    for budget in (1, None):
        params = GPU.params(torch.bfloat16, [(1 << 18,)] * 6)
        optimizer = GPU.adamw(
            params, gpu_gradient_bytes=budget, bucket_bytes=1 << 18, **{mode: True}
        )
        for step in range(2):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with optimizer.accumulating():
                sum(param.sum() * step for param in params).backward()
            sum(param.sum() for param in params).backward()
            peaks.append((torch.cuda.max_memory_allocated() - before) / params[0].nbytes)
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
    assert peaks[1] < 1.2 < 3 < peaks[3]


@every_mode
@pytest.mark.parametrize("kept", [0, 3, 6])
def test_a_sum_that_stays_crosses_the_link_once_within_the_budget(mode, kept):
    params, size = GPU.params(torch.bfloat16, [(1 << 18,)] * 6), 1 << 19
    budget = (2 + 8 + 2 * kept) * size
    optimizer = GPU.adamw(params, gpu_gradient_bytes=budget, bucket_bytes=size, **{mode: True})
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        memory, sent = torch.cuda.memory_allocated(), optimizer.stats()["bytes_to_host"]
        accumulate(optimizer, params, [[torch.ones(())] * 6] * 4)
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.stats()["bytes_to_host"] - sent == (kept + 4 * (6 - kept)) * size
    assert torch.cuda.max_memory_allocated() - memory <= budget + size // 8
    assert torch.cuda.memory_allocated() == memory


@every_mode
@pytest.mark.parametrize("budget", [AMPLE, 500_000])
def test_sums_on_the_gpu_match_torch_however_many_micro_batches_come(mode, budget):
    params = GPU.params()
    twin = Twin(params)
    optimizer = GPU.adamw(params, gpu_gradient_bytes=budget, bucket_bytes=1, **{mode: True})
    for step, count in enumerate([2, 2, 3, 1, 1, 2]):
        batches = [noise_like(params, 10 * step + i) for i in range(count)]
        batches[-1][step % len(params)] = None
        accumulate(optimizer, params, batches)
        optimizer.step()
        optimizer.zero_grad()
        for gradients in batches:
            backward_with(twin.copies, gradients)
        twin.optimizer.step()
        twin.optimizer.zero_grad()
    twin.check(optimizer)


@every_mode
@pytest.mark.parametrize("master_weights", [False, True])
def test_512_gradients_of_one_sum_to_512(mode, master_weights):
    params = GPU.params(torch.bfloat16, [(20_000,)])
    options = {"master_weights": master_weights, "moments": "fp32", "betas": (0.0, 0.9)}
    optimizer = GPU.adamw(params, gpu_gradient_bytes=AMPLE, **options, **{mode: True})
    count = 512 + master_weights  # which bf16 cannot hold
    accumulate(optimizer, params, [[torch.ones(())]] * count)
    optimizer.step()
    assert optimizer.state[params[0]]["exp_avg"].unique().tolist() == [count]


@every_mode
def test_a_sum_on_the_gpu_can_be_read_edited_and_added_to(mode):
    params = GPU.params()
    twin, optimizer = Twin(params), GPU.adamw(params, gpu_gradient_bytes=AMPLE, **{mode: True})
    norms = []
    for side, stepper in [(params, optimizer), (twin.copies, twin.optimizer)]:
        with optimizer.accumulating():
            for seed in range(2):
                backward_with(side, noise_like(params, seed))
                norms.append(float(nn.utils.get_total_norm([param.grad for param in side])))
            side[0].grad.zero_()
            side[1].grad.mul_(0.5)
            side[4].grad.clamp_(-1, 1)
        backward_with(side, noise_like(params, 2))
        stepper.step()
    assert norms[:2] == pytest.approx(norms[2:], rel=1e-5)
    twin.check(optimizer)


def test_a_budget_that_can_have_no_effect_is_warned_of_and_a_bad_one_is_refused():
    with pytest.warns(UserWarning, match="gpu_gradient_bytes has no effect"):
        GPU.adamw(GPU.params(), gpu_gradient_bytes=AMPLE)
    for budget, error in [(-1, ValueError), ("2GB", TypeError)]:
        with pytest.raises(error, match="gpu_gradient_bytes"):
            GPU.adamw(GPU.params(), offload_gradients=True, gpu_gradient_bytes=budget)


@every_mode
def test_a_sum_is_not_freed_under_another_stream(mode):
    (param,) = GPU.params(torch.bfloat16, [(1 << 18,)])
    optimizer = GPU.adamw([param], gpu_gradient_bytes=AMPLE, **{mode: True})
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with optimizer.accumulating():
        with torch.cuda.stream(first):
            param.sum().backward()
        torch.cuda.synchronize()
        with torch.cuda.stream(second):
            stall()
            (2 * param).sum().backward()
        with torch.cuda.stream(first):
            others = [torch.full_like(param, 1000) for _ in range(4)]
    torch.cuda.synchronize()
    assert param.grad.cpu().unique().tolist() == [3], len(others)


def test_a_last_gradient_that_waits_is_safe_from_another_branch():
    x, bias = GPU.params(shapes=[(100,)] * 2)
    optimizer = GPU.adamw([bias], betas=(0.0, 0.9), step_in_backward=True, gpu_gradient_bytes=1)
    with optimizer.accumulating():
        bias.sum().backward()
    ((OverwritesItsGradient.apply(x) + bias) * torch.ones_like(x)).sum().backward()
    optimizer.step()
    assert optimizer.state[bias]["exp_avg"].unique().tolist() == [2]


def test_gradients_that_wait_for_a_view_count_against_the_budget():
    params, size = GPU.params(shapes=[(512, 512)] * 30), 1 << 20
    optimizer = GPU.adamw(params, bucket_bytes=size, step_in_backward=True)
    views = [param.detach() for param in params[:15]]
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        sum(param.sum() for param in params).backward()
        peak = torch.cuda.max_memory_allocated() - before
        optimizer.step()
    assert peak < (2 + 8 + 2) * size < len(views) * size


@every_mode
def test_sums_on_the_gpu_keep_save_from_losing_them_and_go_with_zero_grad(mode, tmp_path):
    params = GPU.params(shapes=[(1 << 18,)] * 2)
    optimizer = GPU.adamw(params, gpu_gradient_bytes=AMPLE, **{mode: True})
    before = torch.cuda.memory_allocated()
    with optimizer.accumulating():
        backward_with(params, noise_like(params, 0))
    with pytest.raises(RuntimeError, match="has not been stepped"):
        optimizer.save(tmp_path)
    optimizer.zero_grad()
    assert torch.cuda.memory_allocated() == before
