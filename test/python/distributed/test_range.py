"""Gradients at both ends of their type's range, reduced over the ranks."""

import ctypes
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join

from offstep._dist.collectives import Collectives
from offstep._native import abi
from ranks import EVERY_GPU, STAGES, THREE, TWO, World, on_ranks, whole_state

FOUR = pytest.param(World("cpu", "in_place", 4), id="4-in_place")
up_to_four = on_ranks(TWO, THREE, FOUR, EVERY_GPU)
both_stages = pytest.mark.parametrize("stage", ["zero1", "zero2"])


def make(world, stage, count, dtype=torch.float16, **options):
    param = nn.Parameter(torch.ones(count, dtype=dtype, device=world.device))
    return param, world.sliced([param], **STAGES[stage], **options)


def give(param, gradient):
    param.backward(torch.as_tensor(gradient).to(param).expand_as(param).contiguous())


def stepped_gradient(optimizer):
    """What the first step used, by its first moment."""
    return 10 * whole_state(optimizer)[1][0]["exp_avg"].double().cpu()


@up_to_four
@both_stages
def test_the_largest_gradients_have_a_finite_mean_and_norm(world, stage):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        largest = torch.finfo(dtype).max
        param, optimizer = make(world, stage, 100, dtype, max_grad_norm=1e4)
        give(param, largest)
        optimizer.step()
        assert optimizer.stats()["grad_norm"] == pytest.approx(10 * largest, rel=0.01)
        assert stepped_gradient(optimizer).tolist() == pytest.approx([1e3] * 100, rel=0.01)


@up_to_four
def test_micro_batches_whose_means_have_a_finite_sum_do_not_overflow(world):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        largest = torch.finfo(dtype).max
        param, optimizer = make(world, "zero2", 100, dtype, max_grad_norm=1e4)
        for _ in range(3):
            give(param, 0.3 * largest)
        optimizer.step()
        assert optimizer.stats()["grad_norm"] == pytest.approx(9 * largest, rel=0.02)


@up_to_four
@both_stages
def test_small_fp16_gradients_are_kept_as_well_as_ddp_keeps_them(world, stage):
    counts = torch.arange(40.0)  # of fp16's smallest step
    cases = [torch.cat([counts, counts * (rank == 0)]) * 2**-24 for rank in range(world.size)]
    param, optimizer = make(world, stage, 80)
    give(param, cases[world.rank])
    optimizer.step()
    mean = sum(cases).double() / world.size
    ddp = sum((case / world.size).half() for case in cases).double()
    assert ((stepped_gradient(optimizer) - mean).abs() <= (ddp - mean).abs() + 2e-3 * mean).all()


@up_to_four
@both_stages
def test_an_infinity_on_one_rank_skips_the_step_on_all(world, stage):
    param, optimizer = make(world, stage, 100, skip_nonfinite=True, lr=0.1)
    give(param, [60000.0] * 99 + [math.inf if world.rank == 0 else 0])
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step()
    assert optimizer.stats()["skipped_steps"] == 1
    assert (param == 1).all()


@on_ranks(THREE, FOUR, EVERY_GPU)
@both_stages
def test_a_rank_that_has_joined_gets_the_same_finite_mean(world, stage):
    for by_all in (True, False):
        param, optimizer = make(world, stage, 100)
        with Join([optimizer], divide_by_initial_world_size=by_all):
            if world.rank > 0:
                give(param, 60000.0)
                optimizer.step()
        mean = 60000 * (1 - by_all / world.size)
        assert stepped_gradient(optimizer).tolist() == pytest.approx([mean] * 100, rel=2e-3)


@on_ranks(THREE, EVERY_GPU)
@both_stages
def test_collectives_that_only_sum_get_their_input_scaled(world, stage):
    describe = Collectives.describe

    def only_sums(*arguments):
        ranks = describe(*arguments)
        ranks.applies_scale = False
        return ranks

    with mock.patch.object(Collectives, "describe", only_sums):
        param, optimizer = make(world, stage, 700_001)
    mean = torch.linspace(-65504, 65504, 700_001).half()
    give(param, mean)
    optimizer.step()
    torch.testing.assert_close(stepped_gradient(optimizer), mean.double(), rtol=2e-3, atol=0)


@on_ranks(EVERY_GPU)
def test_the_engines_own_nccl_communicator_scales_too(world):
    unique = ctypes.create_string_buffer(128)
    if world.rank == 0:
        abi.check(abi.library.offstep_make_nccl_id(unique))
    sent = [unique.raw]
    dist.broadcast_object_list(sent)
    unique.raw = sent[0]
    place = {"rank": world.rank, "world_size": world.size, "device": world.rank}
    ranks = abi.Ranks(**place, nccl_id=ctypes.addressof(unique))
    with mock.patch.object(Collectives, "describe", return_value=ranks):
        param, optimizer = make(world, "zero1", 100)
    give(param, 65504.0)
    optimizer.step()
    assert stepped_gradient(optimizer).tolist() == pytest.approx([65504] * 100, rel=2e-3)
