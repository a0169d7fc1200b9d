"""Weights of 16 bits are stepped in fp32, so that small updates count."""

import pytest
import torch
from torch import nn

import offstep
from classes import (
    Nested,
    Whitening,
    assert_close,
    copies_of,
    everything_in,
    momentum,
    own_momentum,
    params_on,
    saved_copy,
)
from offstep._classes.precision import noise_on, round_stochastically
from paged import on_each_device
from support import (
    MODES,
    accumulate,
    assert_same_bits,
    backward_with,
    give_gradients,
    noise,
    noise_like,
    run,
)


@pytest.mark.parametrize(
    ("options", "gradient", "expected"),
    [({"lr": 1e-5}, 1, 0.99), ({"lr": 1e-3, "weight_decay": 0.1}, 0, 0.905)],
)
def test_a_thousand_steps_that_rounding_to_nearest_would_lose(options, gradient, expected):
    param = nn.Parameter(torch.ones(70_000, dtype=torch.bfloat16))
    optimizer = offstep.Offloaded([param], torch.optim.SGD, **options)
    param.grad = torch.full_like(param, gradient)
    for _ in range(1000):
        optimizer.step()
    assert param.double().mean().item() == pytest.approx(expected, abs=3e-4)


def test_each_element_by_itself_is_rounded_without_bias():
    """Noise that came back in the same place would leave some elements stuck."""
    param = nn.Parameter(torch.full((50,), 1.9375, dtype=torch.bfloat16))
    optimizer = offstep.Offloaded([param], torch.optim.SGD, lr=2**-11)
    param.grad = torch.ones_like(param)
    for _ in range(1024):
        optimizer.step()
    # 64 of the weight's last place in the mean, with a deviation of 7.7.
    moves = (1.9375 - param.detach().double()) * 128
    assert 30 < moves.min() < moves.max() < 100 and moves.mean().item() == pytest.approx(64, abs=4)


@on_each_device
def test_rounding_goes_to_a_neighbour_and_keeps_special_values(device):
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7F800000, 0, 0x3F800000, 1], dtype=torch.int32)
    values = torch.cat([bits.view(torch.float32), -torch.tensor([torch.inf]), noise((140_000,), 0)])
    rounded = torch.empty(140_007, dtype=torch.bfloat16, device=device)
    parts = list(rounded.split([7, 140_000]))
    round_stochastically(values.to(device, copy=True), parts, [65535, 12], noise_on(device))
    whole = rounded.cpu().float()
    assert whole[:2].isnan().all() and whole[2:5].tolist() == [torch.inf, 0, 1]
    assert whole[6] == -torch.inf
    errors = (whole - values)[7:] / values[7:].abs()
    assert errors.abs().max() < 2**-7 and abs(errors.mean()) < 3e-5


@on_each_device
def test_the_state_of_bf16_weights_is_that_of_fp32_ones(device):
    params = params_on(device, torch.bfloat16)
    optimizer, own = momentum(params), own_momentum(copies := copies_of(params))
    for step in range(3):
        give_gradients(params, step)
        for param, twin in zip(params, copies, strict=True):
            twin.grad = param.grad.float()
        optimizer.step()
        own.step()
    assert_close(everything_in(optimizer)[1], everything_in(own)[1], 0)


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float16, {}), (torch.bfloat16, {"master_weights": True})]
)
def test_master_weights_are_exact_and_follow_an_edit(dtype, options, device):
    params = params_on(device, dtype)
    optimizer, own = momentum(params, **options), own_momentum(copies := copies_of(params))
    for step in range(4):
        give_gradients(params, step)
        for param, twin in zip(params, copies, strict=True):
            twin.grad = param.grad.float()
            if step == 2:
                param.data[0], twin.data[0] = 0.25, 0.25
        optimizer.step()
        own.step()
    masters = [optimizer.state[param]["offstep_master"] for param in params]
    assert_same_bits(masters, [twin.detach().cpu() for twin in copies])
    assert_same_bits([x.detach().cpu() for x in params], [x.to(dtype) for x in masters])


def bits_after(device, stops=None, folder=None, micro_batches=1, **options):
    def make():
        return offstep.Offloaded(params, Nested, **options)

    params = params_on(device, torch.bfloat16)
    optimizer = make()
    for step in range(4):
        if step == 2 and stops == "folder":
            optimizer.save(folder)
            optimizer.close()
            (optimizer := make()).load(folder)
        elif step == 2 and stops:
            saved = saved_copy(optimizer)
            optimizer.close()
            (optimizer := make()).load_state_dict(saved)
        batches = [noise_like(params, 10 * step + at) for at in range(micro_batches)]
        accumulate(optimizer, params, batches)
        optimizer.step()
        optimizer.zero_grad()
    return everything_in(optimizer)


@on_each_device
def test_the_bits_depend_on_the_seed_and_not_on_the_mode_or_the_buckets(device):
    expected = bits_after(device)
    for options in [*MODES.values(), {"bucket_bytes": 1}, {"threads": 1}]:
        assert_same_bits(bits_after(device, **options), expected)
    assert not torch.equal(bits_after(device, seed=1)[0][1], expected[0][1])


@on_each_device
@pytest.mark.parametrize("stops", ["folder", "state_dict"])
@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(mode, stops, device, tmp_path):
    options = {**MODES[mode], "micro_batches": 2, "ema_decay": 0.9}
    assert_same_bits(bits_after(device, stops, tmp_path, **options), bits_after(device, **options))


@on_each_device
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_matches_float64_and_leaves_every_bit(dtype, mode, device):
    params = params_on(device, dtype)
    groups = [{"params": params[:3]}, {"params": params[3:], "optimizer_class": torch.optim.AdamW}]
    optimizer = offstep.Offloaded(groups, Whitening, lr=3.0, ema_decay=0.75, **MODES[mode])
    averages = [param.detach().cpu().double() for param in params]
    for step in range(5):
        gradients = noise_like(params, step)
        gradients[1] = None if step == 2 else gradients[1]
        backward_with(params, gradients)
        optimizer.step()
        optimizer.zero_grad()
        averages = [
            0.75 * a + 0.25 * x.detach().cpu().double()
            for a, x in zip(averages, params, strict=True)
        ]
    found = [
        entry.get("offstep_ema", entry.get("ema")) for entry in map(optimizer.state.get, params)
    ]
    assert_close([x.double() for x in found], averages, 3e-7)
    before = everything_in(optimizer)
    with pytest.raises(RuntimeError, match="inside averaged_weights"), optimizer.averaged_weights():
        assert_same_bits([x.detach().cpu() for x in params], [x.to(dtype) for x in found])
        optimizer.step()
    assert_same_bits(everything_in(optimizer), before)


def test_a_loaded_average_is_dropped_with_a_warning_if_none_is_kept(tmp_path):
    params = params_on("cpu")
    run(averaging := momentum(params, ema_decay=0.9), params, [0])
    averaging.save(tmp_path)
    plain = momentum(params)
    for load in (
        lambda: plain.load(tmp_path),
        lambda: plain.load_state_dict(averaging.state_dict()),
    ):
        with pytest.warns(RuntimeWarning, match="average of the weights is dropped"):
            load()
        assert list(plain.state[params[0]]) == ["momentum_buffer"]
