import math
import random
import warnings

import pytest
import torch
from torch import nn

import offstep
from support import (
    IN_PLACE,
    PRECISIONS,
    Twin,
    assert_matches,
    assert_same_bits,
    give_gradients,
    loss_of,
    run,
    snapshot,
)


@pytest.mark.parametrize("precision", ["fp32", "bf16-master-fp32", "fp16"])
@pytest.mark.parametrize("variant", [{}, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.8)}])
def test_a_hundred_steps_match_torch(route, precision, variant):
    dtype, options = PRECISIONS[precision]
    params = route.params(dtype)
    twin = Twin(params, weight_decay=0.1, **variant)
    optimizer = route.adamw(params, weight_decay=0.1, **variant, **options)
    twin.step_beside(optimizer, range(100))
    twin.check(optimizer)


@pytest.mark.parametrize("seed", range(6))
def test_random_groups_and_missing_gradients_match_float64(route, seed):
    rng = random.Random(seed)
    params = route.params(shapes=[(rng.choice([1, 100, 40000]) + i,) for i in range(6)])
    settings = [
        {
            "lr": 10 ** rng.uniform(-4, -1),
            "betas": (rng.choice([0.0, 0.9]), rng.choice([0.0, 0.95, 0.9999])),
            "eps": 10 ** rng.uniform(-8, -2),
            "weight_decay": rng.choice([0.0, 0.3]),
            "amsgrad": rng.random() < 0.5,
            "maximize": rng.random() < 0.5,
        }
        for _ in range(3)
    ]
    for setting in settings:
        if setting["betas"][1] == 0:  # the update is then unbounded, and so is its rounding
            setting["eps"] = 1e-1

    def groups(tensors):
        return [{"params": tensors[i::3], **setting} for i, setting in enumerate(settings)]

    twin = Twin(params, torch.float64, groups)
    optimizer = route.adamw(groups(params), bucket_bytes=rng.choice([1, 100000]), max_grad_norm=150)
    for step in range(12):
        give_gradients(params, step)
        for param in rng.sample(params, 2):
            param.grad = None
        twin.step(max_norm=150)
        optimizer.step()
    twin.check(optimizer)


def test_each_of_many_alike_tensors_gets_its_own_gradient_as_others_come_and_go(route):
    params = route.params(shapes=4 * [(100,)])
    twin, optimizer = Twin(params, torch.float64), route.adamw(params)
    # Each pattern lasts long enough to be remembered.
    patterns = [missing for missing in [(), (0,), (3,), (), (1, 2), ()] for _ in range(3)]
    for step, missing in enumerate(patterns):
        give_gradients(params, step)
        for at in missing:
            params[at].grad = None
        twin.step()
        optimizer.step()
    twin.check(optimizer)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_threads_buckets_and_transfer_do_not_change_the_bits(route, precision):
    dtype, options = PRECISIONS[precision]

    def result(route, **more):
        params = route.params(dtype)
        # On a GPU the norm is torch's, which agrees only to rounding.
        optimizer = route.adamw(params, max_grad_norm=limit, **options, **more)
        run(optimizer, params, range(4))
        return snapshot(optimizer)

    limit = 1.0 if route.device == "cpu" else None
    expected = result(IN_PLACE, threads=1)
    for threads, bucket_bytes in [(2, 1), (3, 50000), (None, None)]:
        assert_same_bits(result(route, threads=threads, bucket_bytes=bucket_bytes), expected)


def test_the_seed_and_the_tensor_change_the_rounding():
    def weights(seed):
        params = [nn.Parameter(torch.ones(1000, dtype=torch.bfloat16)) for _ in range(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        offstep.AdamW(params, lr=2e-3, seed=seed).step()
        return params

    assert_same_bits(weights(1), weights(1))
    assert not torch.equal(weights(1)[0], weights(2)[0])
    assert not torch.equal(*weights(1))


@pytest.mark.parametrize(
    ("gradient", "lr", "decay", "expected"), [(1, 1e-5, 0, 0.99), (0, 1e-3, 0.1, 0.9048)]
)
def test_updates_far_below_one_bf16_unit_add_up(route, gradient, lr, decay, expected):
    param = nn.Parameter(torch.ones(30000, dtype=torch.bfloat16, device=route.device))
    param.grad = torch.full_like(param, gradient)
    optimizer = route.adamw([param], lr=lr, weight_decay=decay)
    for _ in range(1000):
        optimizer.step()
    assert param.double().mean().item() == pytest.approx(expected, abs=4e-4)


def test_one_cycle_schedules_lr_and_betas(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(each, 0.05, total_steps=12)
        for each in (optimizer, twin.optimizer)
    ]
    for step in range(11):
        twin.step_beside(optimizer, [step])
        for scheduler in schedulers:
            scheduler.step()
    twin.check(optimizer)


def test_a_tensor_serves_as_lr(route):
    params, lr = route.params(), torch.tensor(0.25, device=route.device)
    twin, optimizer = Twin(params, lr=0.25), route.adamw(params, lr=lr, foreach=True, fused=True)
    twin.step_beside(optimizer, [0])
    lr.fill_(0.5)
    twin.optimizer.param_groups[0]["lr"] = 0.5
    twin.step_beside(optimizer, [1])
    twin.check(optimizer)


def test_a_closure_runs_with_gradients_on_and_its_loss_is_returned(route):
    model, other = route.model(), route.model()
    optimizer, reference = route.adamw(model.parameters()), torch.optim.AdamW(other.parameters())

    def closure(model):
        loss = loss_of(model, 0)
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(lambda: closure(model)) == reference.step(lambda: closure(other))
    assert_matches(optimizer, model.parameters(), reference, other.parameters())


def test_clip_returns_float64s_norm_and_clips_the_next_step_only(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params, max_grad_norm=1e4)
    for step, limits in enumerate([(3, 1, 2), (), (math.inf,), (1e6,)]):
        give_gradients(params, step)
        exact = math.hypot(*(param.grad.double().norm().item() for param in params))
        for limit in limits:
            assert optimizer.clip_grad_norm_(limit).item() == pytest.approx(exact, rel=1e-6)
        twin.step(max_norm=min((1e4, *limits)))
        optimizer.step()
        assert optimizer.stats()["grad_norm"] == pytest.approx(exact, rel=1e-6)
    twin.check(optimizer)


def test_an_edit_to_grad_after_clipping_counts(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params)
    give_gradients(params, 0)
    optimizer.clip_grad_norm_(1.0)
    params[1].grad.data[5, 5] = 1000
    params[0].grad = None
    twin.step(max_norm=1.0)
    optimizer.step()
    twin.check(optimizer)


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_skipped_step_changes_nothing_and_names_the_tensor(route, options, steps_before):
    params = route.params(torch.bfloat16)
    optimizer = route.adamw(params, **options)
    run(optimizer, params, range(steps_before))
    before = snapshot(optimizer)
    give_gradients(params, 9)
    params[-1].grad[-1] = math.nan
    with pytest.warns(RuntimeWarning, match=r"parameter 4 of group 0 .* is not finite"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    assert optimizer.stats()["skipped_steps"] == 1


def test_fifty_skips_in_a_row_raise():
    params = IN_PLACE.params(shapes=[(3,)])
    optimizer = offstep.AdamW(params, skip_nonfinite=True)
    params[0].grad = torch.full((3,), math.inf)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(49):
            optimizer.step()
    assert len(caught) == 6
    with pytest.raises(RuntimeError, match="50 steps in a row"):
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "skip_nonfinite": False}])
def test_without_skipping_nan_spreads_as_in_torch(route, options):
    params = route.params(torch.bfloat16)
    give_gradients(params, 0)
    params[1].grad[0, 0] = math.nan
    route.adamw(params, **options).step()
    assert params[1][0, 0].isnan()
    assert params[0].isnan().all() == bool(options)


def test_autograd_refuses_a_graph_from_before_the_step(route):
    model = route.model()
    loss = loss_of(model, 0)
    loss.backward(retain_graph=True)
    route.adamw(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_stats_count_memory_and_traffic(route):
    params = route.params(torch.bfloat16, [(1000, 1000)])
    optimizer = route.adamw(params, threads=3)
    assert optimizer.stats()["host_bytes"] == 0
    run(optimizer, params, range(3))
    stats, moved = optimizer.stats(), 2e6 * (route.transfer != "in_place")
    assert stats["backend"] == {"cpu": "host", "cuda": "cuda"}[route.device]
    assert stats["threads"] == 3
    assert stats["grad_norm"] is None
    assert stats["host_bytes"] == pytest.approx(4e6 + 2 * moved, rel=0.01)
    assert stats["pinned_bytes"] == pytest.approx(4e6 * (route.device == "cuda"), rel=0.01)
    assert (stats["bytes_to_host"], stats["bytes_to_device"]) == (4 * moved, 3 * moved)
    assert 0 < stats["update_seconds"] <= stats["engine_seconds"] <= stats["step_seconds"]


def test_zero_grad_drops_a_limit_with_the_gradients_that_it_was_for():
    params = IN_PLACE.params()
    twin, optimizer = Twin(params), offstep.AdamW(params)
    give_gradients(params, 0)
    optimizer.clip_grad_norm_(1e-6)
    optimizer.zero_grad()
    twin.step_beside(optimizer, [1])
    twin.check(optimizer)


def test_dropping_a_forwarding_wrapper_leaves_the_optimizer_open():
    class Wrapper(offstep.AdamW):
        def __init__(self, inner):
            self.__dict__.update(inner.__dict__)

    params = IN_PLACE.params()
    twin, optimizer = Twin(params), offstep.AdamW(params)
    Wrapper(optimizer)
    twin.step_beside(optimizer, [0])
    twin.check(optimizer)
