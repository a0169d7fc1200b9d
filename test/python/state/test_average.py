"""ema_decay and averaged_weights(), against an average that is kept in float64."""

import contextlib
import copy
import json
import math
import pickle
from pathlib import Path

import pytest
import torch

import offstep
from averages import Float64Average
from paged import on_cpu, on_each_device, stack, stack_loss
from support import (
    IN_PLACE,
    MODES,
    PRECISIONS,
    assert_same_bits,
    backward_with,
    interrupted,
    loss_of,
    noise_like,
    python,
    run,
    snapshot,
    train,
)

FIXTURE = Path(__file__).parents[1] / "checkpoint-v2-ema"


def averages_in(optimizer, params):
    return [optimizer.state[param]["ema"].clone() for param in params]


def step(optimizer, params, seed, left_out=(), scale=1.0):
    gradients = noise_like(params, seed, scale)
    backward_with(params, [None if i in left_out else x for i, x in enumerate(gradients)])
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("mode", MODES)
def test_it_matches_float64_and_changes_no_other_bit(route, mode, precision):
    dtype, options = PRECISIONS[precision]
    options = {"lr": 0.1, "bucket_bytes": 1, **options, **MODES[mode]}
    params, others = route.params(dtype), route.params(dtype)
    optimizer = route.adamw(params, ema_decay=0.8, **options)
    plain, expected = route.adamw(others, **options), Float64Average(params, 0.8)
    for seed, left_out in enumerate([[4], [], [0, 1], [1], []]):
        step(optimizer, params, seed, left_out)
        step(plain, others, seed, left_out)
        expected.update()
        with optimizer.averaged_weights():
            expected.check_weights()
    expected.check(averages_in(optimizer, params))
    weights, state = snapshot(optimizer)
    assert all(entry.pop("ema").dtype == torch.float32 for entry in state.values())
    assert_same_bits((weights, state), snapshot(plain))


@pytest.mark.parametrize("decay", [0, 0.9999])
def test_it_holds_at_both_ends_of_the_range(decay):
    params = IN_PLACE.params(shapes=[(300,)])
    optimizer, expected = offstep.AdamW(params, 0.1, ema_decay=decay), Float64Average(params, decay)
    for _ in range(20):
        run(optimizer, params, [0])
        expected.update()
    expected.check(averages_in(optimizer, params))


def test_it_sees_edits_and_leaves_out_a_skipped_step(route):
    params = route.params()
    optimizer = route.adamw(params, lr=0.1, ema_decay=0.5, max_grad_norm=1)
    params[1].data.add_(3)  # after the optimizer was made
    expected = Float64Average(params, 0.5)
    for seed in range(3):
        step(optimizer, params, seed, left_out=[0, 4] * seed)
        expected.update()
        for param in params:
            param.data.mul_(2)
    with pytest.warns(RuntimeWarning, match="skipped"):
        step(optimizer, params, 3, left_out=[4], scale=math.nan)
    expected.check(averages_in(optimizer, params))


def test_it_costs_four_bytes_a_parameter(route):
    def host_bytes(**options):
        params = route.params(torch.bfloat16, [(4_000_000,)])
        run(optimizer := route.adamw(params, **options), params, [0])
        return optimizer.stats()["host_bytes"]

    assert host_bytes(ema_decay=0.9) - host_bytes() == pytest.approx(16e6, rel=0.01)


def test_every_instruction_set_gives_the_same_bits():
    script = """
        import os, torch, offstep
        found = set()
        for simd in ["", "baseline"]:
            os.environ["OFFSTEP_SIMD"] = simd
            types = torch.bfloat16, torch.float16, torch.float32
            params = [torch.linspace(-2, 3, 999).to(x).requires_grad_() for x in types]
            for param in params:
                param.grad = param.detach().flip(0)
            optimizer = offstep.AdamW(params, 0.1, ema_decay=0.7)
            optimizer.step(), optimizer.step()
            found.add(str([optimizer.state[x]["ema"].tolist() for x in params]))
        assert len(found) == 1
    """
    python(script)


def test_forward_sees_the_average_during_an_overlapped_step(route, late):
    model = route.model()
    optimizer = route.adamw(model.parameters(), lr=0.1, ema_decay=0.5, offload_gradients=True)
    optimizer.overlap_forward(model)
    twin, expected = copy.deepcopy(model), Float64Average(model.parameters(), 0.5)
    with torch.no_grad(), torch.autocast(route.device, torch.bfloat16):
        with torch.enable_grad(), torch.autocast(route.device, enabled=False):
            train(model, optimizer, 1)
        loss_of(model, 0)  # so that autocast keeps casts of the trained weights
        with optimizer.averaged_weights():
            inside = loss_of(model, 0)
            twin.load_state_dict(model.state_dict())
        assert inside == loss_of(twin, 0) != loss_of(model, 0)
    expected.update()
    expected.check(on_cpu(twin.parameters()))


@on_each_device
@pytest.mark.parametrize("mode", ["offload_gradients", "running"])
def test_it_works_with_paging(device, mode):
    model, resident = stack(dtype=torch.bfloat16), stack(dtype=torch.bfloat16).to(device)
    offstep.page(model, device)
    results = []
    for one in (model, resident):
        optimizer = offstep.AdamW(one.parameters(), 0.1, ema_decay=0.5, **MODES[mode])
        for seed, depth in enumerate([6, 3, 6]):
            stack_loss(one[:depth], seed).backward()
            optimizer.step()
            optimizer.zero_grad()
            with optimizer.averaged_weights():
                results.append((stack_loss(one).item(), on_cpu(one.state_dict().values())))
        results.append(snapshot(optimizer))
    assert_same_bits(results[:4], results[4:])
    assert not torch.equal(results[2][1][0], results[3][0][0])


def test_leaving_restores_every_bit_after_an_exception_an_edit_or_an_interrupt(route):
    params = route.params(torch.bfloat16, [(3,), (20000,)])
    optimizer = route.adamw(params, lr=0.1, ema_decay=0.9, master_weights=True)
    run(optimizer, params, [0, 1])
    before = snapshot(optimizer)
    with pytest.raises(KeyError), optimizer.averaged_weights(), optimizer.averaged_weights():
        params[1].data.zero_()
        params[0].data = params[0].data.half()
        raise KeyError
    assert_same_bits(snapshot(optimizer), before)

    def visit():
        with optimizer.averaged_weights():
            pass

    count = 0
    while interrupted(count, visit):
        assert_same_bits(snapshot(optimizer), before)
        count += 7
    assert count > 100


@pytest.mark.parametrize("mode", ["default", "step_in_backward"])
def test_stepping_saving_and_loading_inside_are_refused(route, mode, tmp_path):
    params = route.params()
    optimizer = route.adamw(params, lr=0.1, ema_decay=0.9, **MODES[mode])
    step(optimizer, params, 0)
    optimizer.save(tmp_path)
    before, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    with optimizer.averaged_weights():
        for call in (
            lambda: step(optimizer, params, 1),
            lambda: optimizer.save(tmp_path / "other"),
            lambda: optimizer.load(tmp_path),
            lambda: optimizer.load_state_dict(saved),
            lambda: pickle.dumps(optimizer),
            optimizer.state_dict,
        ):
            with pytest.raises(RuntimeError, match=r"inside averaged_weights\(\)"):
                call()
    assert_same_bits(snapshot(optimizer), before)
    assert not (tmp_path / "other").exists()


def test_bad_uses_are_named():
    params = IN_PLACE.params()
    for decay in (1, -0.1, math.nan, "0.9"):
        with pytest.raises((ValueError, TypeError), match="ema_decay must be"):
            offstep.AdamW(params, ema_decay=decay)
    with pytest.raises(ValueError, match=r"needs .* ema_decay"):
        offstep.AdamW(params).averaged_weights().__enter__()
    optimizer = offstep.AdamW(params, ema_decay=0.9, step_in_backward=True)
    for context in (optimizer.accumulating(), contextlib.nullcontext()):
        with context:
            backward_with(params, noise_like(params, 0))
        with pytest.raises(RuntimeError, match=r"Call step\(\) before"):
            optimizer.averaged_weights().__enter__()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_weight_that_is_infinite_as_a_mask_stays_so(route, dtype):
    params = route.params(dtype, [(300,), (3,)])
    params[0].data[[0, 7]] = -math.inf
    optimizer, expected = route.adamw(params, lr=0.1, ema_decay=0.5), Float64Average(params, 0.5)
    for seed, left_out in enumerate([[], [], [0], []]):
        step(optimizer, params, seed, left_out)
        expected.update()
    expected.check(averages_in(optimizer, params))


def carry(source, target, way, folder):
    if way == "folder":
        source.save(folder)
        target.load(folder)
    else:
        target.load_state_dict(copy.deepcopy(source.state_dict()))


@pytest.mark.parametrize("way", ["folder", "state_dict"])
def test_a_resumed_run_has_the_same_bits(route, way, tmp_path):
    params, options = route.params(torch.bfloat16), {"ema_decay": 0.9, "moments": "int8"}
    optimizer = route.adamw(params, lr=0.1, **options)
    run(optimizer, params, [0, 1])
    optimizer.zero_grad()
    copies = copy.deepcopy(params)
    carry(optimizer, resumed := route.adamw(copies, **options), way, tmp_path)
    for one, own in ((optimizer, params), (resumed, copies)):
        step(one, own, 2, left_out=[1])
    assert_same_bits(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("way", ["folder", "state_dict"])
def test_state_with_no_average_starts_one_and_dropping_one_warns(route, way, tmp_path):
    params = route.params()
    plain, averaging = route.adamw(params, lr=0.1), route.adamw(params, ema_decay=0.5)
    run(averaging, params, [0])
    run(plain, params, [1])
    carry(plain, averaging, way, tmp_path)
    assert all(json.loads(x.read_text())["version"] == 1 for x in tmp_path.glob("*.json"))
    params[1].data.add_(1)  # as when the model is loaded after the optimizer
    expected = Float64Average(params, 0.5)
    with averaging.averaged_weights():
        expected.check_weights()
    run(averaging, params, [2])
    expected.update()
    expected.check(averages_in(averaging, params))
    with pytest.warns(RuntimeWarning, match="average of the weights is dropped"):
        carry(averaging, plain, way, tmp_path)
    assert all(json.loads(x.read_text())["version"] == 2 for x in tmp_path.glob("*.json"))
    assert "ema" not in plain.state[params[0]]


def test_it_outlasts_a_cast_of_the_model(route):
    model = route.model()
    optimizer = route.adamw(model.parameters(), lr=0.1, ema_decay=0.5)
    expected = Float64Average(model.parameters(), 0.5)
    for _ in range(2):
        train(model, optimizer, 1)
        expected.update()
        model.bfloat16()
    expected.check(averages_in(optimizer, model.parameters()))


def test_version_2_opens_with_its_average():
    """Weights of 0 to 8 took one step of -1, with a decay of 0.75."""
    params = IN_PLACE.params(torch.bfloat16, [(9,)])
    optimizer = offstep.AdamW(params, ema_decay=0.75)
    optimizer.load(FIXTURE)
    with optimizer.averaged_weights():
        assert params[0].tolist() == [x - 0.25 for x in range(9)]
