"""Machines that lack something: pinned memory, GPU memory, or NumPy."""

import re

import pytest
import torch

from gpus import GPU
from simgpu import control
from support import assert_same_bits, noise, python, snapshot


def trained(**options):
    params = GPU.params(torch.bfloat16, [(12_000_000,), (300,), (12_000_000,)])
    optimizer = GPU.adamw(params, bucket_bytes=1 << 20, **options)
    for step in range(2):
        sum((param[:300] * noise((300,), step).cuda()).sum() for param in params).backward()
        optimizer.step()
        optimizer.zero_grad()
    result = snapshot(optimizer), optimizer.stats()
    optimizer.close()
    return result


@pytest.mark.parametrize("mode", [{}, {"offload_gradients": True}], ids=str)
def test_what_cannot_be_pinned_is_staged_and_the_warning_says_how_much(mode):
    expected, whole = trained(**mode)
    limit = 0.7 * whole["pinned_bytes"]
    with control.settings(pin_limit_gb=limit / 1e9), pytest.warns(RuntimeWarning) as caught:
        found, stats = trained(**mode)
    assert_same_bits(found, expected)
    assert limit / 3 < stats["pinned_bytes"] <= limit
    (warning,) = caught
    lacking, wanted, pinned = map(float, re.findall(r"([\d.]+) MB", str(warning.message)))
    expected = [whole["pinned_bytes"] / 1e6, stats["pinned_bytes"] / 1e6, wanted - pinned]
    assert [wanted, pinned, lacking] == pytest.approx(expected, abs=1)


def test_later_optimizers_and_gpus_train_when_the_first_has_reached_the_cap():
    params = [torch.zeros(6_000_000, device=f"cuda:{i % 2}", requires_grad=True) for i in range(6)]
    optimizers = [GPU.adamw([param], lr=1, bucket_bytes=1 << 20) for param in params]
    with control.settings(pin_limit_gb=0.05, delay_us=0), pytest.warns(RuntimeWarning):
        for param, optimizer in zip(params, optimizers, strict=True):
            param.sum().backward()
            optimizer.step()
            assert param.max().item() == pytest.approx(-1)
    for optimizer in optimizers:
        optimizer.close()


def test_a_model_whose_gradients_do_not_fit_is_warned_of_and_trains_when_they_are_offloaded():
    script = """
        import torch, warnings, offstep
        model = torch.nn.Sequential(*(torch.nn.Linear(500, 500, False) for _ in range(30))).cuda()
        x = torch.ones(500, device="cuda")
        with warnings.catch_warnings(record=True) as caught:
            optimizer = offstep.AdamW(model.parameters())
        print(*(warning.message for warning in caught))
        try:
            model(x).sum().backward()
        except torch.OutOfMemoryError:
            print("out of memory")
        optimizer.zero_grad()
        optimizer = offstep.AdamW(model.parameters(), offload_gradients=True, bucket_bytes=1 << 18)
        model(x).sum().backward()
        optimizer.step()
        print({int(entry["step"]) for entry in optimizer.state.values()})
    """
    warning, failure, steps = python(script, SIMGPU_MEMORY_GB="0.05").splitlines()
    assert "Pass offload_gradients=True" in warning
    assert (failure, steps) == ("out of memory", "{1}")


def test_training_over_nccl_needs_no_numpy(tmp_path):
    script = f"""
        import sys
        sys.modules["numpy"] = None
        import torch, torch.distributed as dist, offstep
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        for offload in (False, True):
            weights = torch.ones(20_000, device="cuda", requires_grad=True)
            optimizer = offstep.AdamW(
                [weights], 0.5, weight_decay=0, max_grad_norm=1e3, offload_gradients=offload,
                process_group=dist.group.WORLD,
            )
            weights.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.save("{tmp_path}/saved")
            optimizer.load("{tmp_path}/saved")
            optimizer.consolidate_state_dict()
            print(round(weights.mean().item(), 3), optimizer.stats()["collectives"] > 0)
        dist.destroy_process_group()
    """
    assert python(script).split() == ["0.5", "True"] * 2
