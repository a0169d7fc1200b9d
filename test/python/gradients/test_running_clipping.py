"""clipping="running": each tensor is scaled by an estimate of the global norm, as it arrives."""

import copy
import json
import math
import random

import pytest
import torch
from torch import nn

import offstep
from support import (
    IN_PLACE,
    PRECISIONS,
    accumulate,
    assert_same_bits,
    backward_with,
    noise_like,
    snapshot,
)

RUNNING = {"step_in_backward": True, "clipping": "running"}
SHOWS_GRADIENT = {"betas": (0.0, 0.9)}  # exp_avg is then the gradient that was applied
every_size = pytest.mark.parametrize("bucket_bytes", [None, 1], ids=["small", "large"])


class Reference:
    """The documented rule, in float64."""

    def __init__(self, limit, shares=None):
        self.limit, self.shares = limit, shares

    def applied(self, gradients):
        squares = [float(x.double().square().sum()) for x in gradients]
        now = [x / sum(squares) for x in squares]
        if self.shares is None:
            self.shares = now
            return [x * min(1, self.limit / math.sqrt(sum(squares))) for x in gradients]
        scales, room = [], (0.999 * 1.25 * self.limit) ** 2
        for first in reversed(range(len(gradients))):
            estimate = math.sqrt(sum(squares[first:]) / sum(self.shares[first:]))
            scales.append(min(1, self.limit / estimate, math.sqrt(max(0, room) / squares[first])))
            room -= scales[-1] ** 2 * squares[first]
        self.shares = [0.8 * old + 0.2 * new for old, new in zip(self.shares, now, strict=True)]
        return [x * scale for x, scale in zip(gradients, reversed(scales), strict=True)]


def applied(optimizer, params):
    return [optimizer.state[param]["exp_avg"].clone() for param in params]


def norm_of(tensors):
    return math.hypot(*(float(x.double().norm()) for x in tensors))


def uneven(params, seed, spread):
    choose = random.Random(seed)
    return [x * spread ** choose.uniform(-1, 1) for x in noise_like(params, seed)]


def run(optimizer, params, steps, micro_batches=1):
    for step in steps:
        batches = [uneven(params, 10 * step + i, 3) for i in range(micro_batches)]
        accumulate(optimizer, params, batches)
        optimizer.step()
        optimizer.zero_grad()


@every_size
@pytest.mark.parametrize("spread", [1.5, 30])
def test_weights_and_moments_follow_the_rule(route, bucket_bytes, spread):
    params = route.params()
    copies = [nn.Parameter(p.detach().cpu().double()) for p in params]
    optimizer = route.adamw(params, max_grad_norm=200, bucket_bytes=bucket_bytes, **RUNNING)
    theirs, reference = torch.optim.AdamW(copies), Reference(200)
    for step in range(6):
        backward_with(params, gradients := uneven(params, step, spread))
        optimizer.step()
        for twin, gradient in zip(copies, reference.applied(gradients), strict=True):
            twin.grad = gradient.double()
        theirs.step()
        assert optimizer.stats()["grad_norm"] == pytest.approx(norm_of(gradients), rel=1e-5)
    for param, twin in zip(params, copies, strict=True):
        torch.testing.assert_close(param.detach().cpu(), twin.detach().float(), rtol=0, atol=1e-5)
        for key, value in theirs.state[twin].items():
            found = optimizer.state[param][key]
            assert (found - value).abs().max() <= 1e-3 * value.abs().max(), key


@every_size
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_is_applied_stays_within_the_cap(route, bucket_bytes, micro_batches, dtype):
    params = route.params(dtype, [(130, 130)] * 8 + [(7,)])
    options = {"max_grad_norm": 1, "moments": "fp32", "bucket_bytes": bucket_bytes}
    optimizer, norms = route.adamw(params, **options, **SHOWS_GRADIENT, **RUNNING), []
    for step in range(12):
        batches = [uneven(params, 10 * step + i, [2, 1000][step % 2]) for i in range(micro_batches)]
        accumulate(optimizer, params, batches)
        optimizer.step()
        norms.append(norm_of(applied(optimizer, params)))
        true_norm = norm_of(map(sum, zip(*batches, strict=True)))
        assert optimizer.stats()["grad_norm"] == pytest.approx(true_norm, rel=0.01)
    assert norms[0] == pytest.approx(1, rel=1e-4)
    assert 1.2 < max(norms) <= 1.25


@every_size
@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_steps_under_the_limit_have_the_unclipped_bits(
    route, precision, micro_batches, bucket_bytes
):
    (dtype, options), results = PRECISIONS[precision], []
    for mode in (RUNNING | {"max_grad_norm": 1e6}, {"offload_gradients": True}):
        params = route.params(dtype)
        optimizer = route.adamw(params, bucket_bytes=bucket_bytes, **options, **mode)
        run(optimizer, params, range(3), micro_batches)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@every_size
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_first_step_is_clipped_exactly_in_no_more_memory(route, precision, bucket_bytes):
    (dtype, options), results, sizes = PRECISIONS[precision], [], []
    limit = {"max_grad_norm": 0.5}
    for mode in (RUNNING | limit, {"offload_gradients": True} | limit, {"step_in_backward": True}):
        params = route.params(dtype)
        optimizer = route.adamw(params, bucket_bytes=bucket_bytes, **options, **mode)
        run(optimizer, params, [0])
        results.append(snapshot(optimizer))
        sizes.append(optimizer.stats()["host_bytes"])
    assert_same_bits(*results[:2])
    assert sizes[0] == sizes[2]


@every_size
@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_tensor_and_the_later_ones_are_not_stepped(route, bucket_bytes, micro_batches, bad):
    params = route.params()
    named = [(f"tensor{i}", param) for i, param in enumerate(params)]
    optimizer = route.adamw(named, max_grad_norm=1, bucket_bytes=bucket_bytes, **RUNNING)
    run(optimizer, params, range(2))
    (weights, state), history = snapshot(optimizer), optimizer.state_dict()["running_clipping"]
    batches = [noise_like(params, seed) for seed in range(micro_batches)]
    batches[0][1][-1, -1] = bad
    accumulate(optimizer, params, batches)
    with pytest.warns(RuntimeWarning, match="the rest of a step because .*tensor1"):
        optimizer.step()
    new_weights, new_state = snapshot(optimizer)
    assert [entry["step"] for entry in new_state.values()] == [2, 2, 3, 2 + (micro_batches == 1), 3]
    assert_same_bits(
        [new_weights[:2], new_state[0], new_state[1]], [weights[:2], state[0], state[1]]
    )
    assert optimizer.state_dict()["running_clipping"] == history
    assert optimizer.stats()["skipped_steps"] == 1
    run(optimizer, params, [3])
    assert not optimizer.stats()["last_step_skipped"]
    assert all(param.isfinite().all() for param in params)


@every_size
@pytest.mark.parametrize("precision", ["bf16", "bf16-int8"])
def test_a_bad_first_step_leaves_no_trace(route, bucket_bytes, precision):
    (dtype, options), results = PRECISIONS[precision], []
    for is_bad in (True, False):
        params = route.params(dtype)
        optimizer = route.adamw(
            params, max_grad_norm=1, bucket_bytes=bucket_bytes, **options, **RUNNING
        )
        if is_bad:
            backward_with(params, [torch.tensor(math.nan), *noise_like(params, 0)[1:]])
            with pytest.warns(RuntimeWarning, match="skipped a step"):
                optimizer.step()
        run(optimizer, params, range(2))
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize("way", ["folder", "state_dict", "copy"])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_resumed_run_has_the_same_bits(route, way, micro_batches, tmp_path):
    def make(params):
        return route.adamw(params, max_grad_norm=1, bucket_bytes=1, **RUNNING)

    params = route.params(torch.bfloat16)
    run(optimizer := make(params), params, range(3), micro_batches)
    if way == "copy":
        copies, resumed = copy.deepcopy((params, optimizer))
    else:
        resumed = make(copies := copy.deepcopy(params))
    if way == "folder":
        optimizer.save(tmp_path)
        resumed.load(tmp_path)
    if way == "state_dict":
        torch.save(optimizer.state_dict(), tmp_path / "state.pt")
        resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    run(optimizer, params, range(3, 6), micro_batches)
    run(resumed, copies, range(3, 6), micro_batches)
    assert_same_bits(snapshot(resumed), snapshot(optimizer))


def test_only_a_history_needs_the_second_format_and_any_mode_opens_it(tmp_path):
    for mode, version in [({"step_in_backward": True}, 1), (RUNNING | {"max_grad_norm": 1}, 2)]:
        params = IN_PLACE.params()
        run(optimizer := IN_PLACE.adamw(params, **mode), params, range(2))
        optimizer.save(tmp_path)
        assert json.loads((tmp_path / "manifest.json").read_text())["version"] == version
        plain = IN_PLACE.adamw(copy.deepcopy(params))
        plain.load(tmp_path)
        assert_same_bits(snapshot(plain), snapshot(optimizer))
        torch.optim.AdamW(copy.deepcopy(params)).load_state_dict(optimizer.state_dict())


def test_state_with_no_history_starts_from_shares_by_element_count(route):
    params = route.params()
    first = route.adamw(params, **SHOWS_GRADIENT)
    run(first, params, [0])
    optimizer = route.adamw(params, max_grad_norm=1, **RUNNING)
    optimizer.load_state_dict(first.state_dict())
    backward_with(params, gradients := uneven(params, 1, 1.2))
    optimizer.step()
    counts = [param.numel() for param in params]
    reference = Reference(1, [count / sum(counts) for count in counts])
    torch.testing.assert_close(applied(optimizer, params), reference.applied(gradients))


def test_the_history_survives_a_change_of_the_model(route):
    params = route.params()
    optimizer = route.adamw(params[:4], max_grad_norm=1, **SHOWS_GRADIENT, **RUNNING)
    run(optimizer, params[:4], range(2))
    history = optimizer.state_dict()["running_clipping"]
    params[1].data = params[1].data.bfloat16()
    optimizer.add_param_group({"params": params[4:]})
    with optimizer.accumulating():
        backward_with(params, noise_like(params, 0))
    assert optimizer.state_dict()["running_clipping"]["norm_shares"] == [*history["norm_shares"], 0]
    run(optimizer, params, range(2))
    assert norm_of(applied(optimizer, params)) <= 1.25
    assert all(optimizer.state_dict()["running_clipping"]["norm_shares"])


def test_a_loop_that_calls_clip_grad_norm_gives_the_limit(route):
    results = []
    for own in ({}, {"max_grad_norm": 0.5}):
        params = route.params()
        optimizer = route.adamw(params, **own, **RUNNING)
        for step in range(3):
            backward_with(params, gradients := uneven(params, step, 3))
            if not own:
                norm = float(optimizer.clip_grad_norm_(0.5))
                assert norm == pytest.approx(norm_of(gradients), rel=1e-5)
            optimizer.step()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
    backward_with(params, gradients)
    with pytest.raises(RuntimeError, match=r"already stepped.*Pass it as max_grad_norm"):
        optimizer.clip_grad_norm_(0.1)
    optimizer.step()


def test_torchs_clip_is_refused_and_the_message_names_what_works(route):
    params = route.params()
    optimizer = route.adamw(params, **RUNNING)
    backward_with(params, noise_like(params, 0))
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clipping": "fast"}, "exact.*running"),
        ({"clipping": "running"}, "only step_in_backward"),
        ({"step_in_backward": True, "max_grad_norm": 1}, 'clipping="running"'),
        (RUNNING | {"skip_nonfinite": True}, "skip_nonfinite"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        offstep.AdamW(IN_PLACE.params(), **options)


@pytest.mark.parametrize("saved", [3, {"norm_shares": [2]}, {"norm_shares": "ab"}, {"limit": -1}])
def test_a_damaged_history_is_refused_and_changes_nothing(saved):
    params = IN_PLACE.params()
    run(optimizer := IN_PLACE.adamw(params, max_grad_norm=1, **RUNNING), params, range(2))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="running_clipping"):
        optimizer.load_state_dict(before | {"running_clipping": saved})
    assert optimizer.state_dict()["running_clipping"] == before["running_clipping"]


@pytest.mark.parametrize("own", [None, 1000])
def test_a_limit_that_comes_after_a_backward_with_no_history_is_kept_or_refused(route, own):
    params = route.params()
    run(first := route.adamw(params, **SHOWS_GRADIENT), params, [0])
    optimizer = route.adamw(params, max_grad_norm=own, **RUNNING)
    optimizer.load_state_dict(first.state_dict())
    backward_with(params, noise_like(params, 1))
    for limit in (1, 100):
        optimizer.clip_grad_norm_(limit)
    if own:
        with pytest.raises(RuntimeError, match="lower the limit"):
            optimizer.step()
    else:
        optimizer.step()
        assert norm_of(applied(optimizer, params)) == pytest.approx(1, rel=1e-4)
