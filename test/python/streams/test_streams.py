"""What only a GPU has: other streams, and other GPUs."""

import functools

import pytest
import torch
from torch import nn

import offstep
from gpus import GPU, by_address, needs_gpus, simulating, stall
from support import assert_same_bits, loss_of, noise, snapshot, train

pytestmark = needs_gpus()
MODES = {
    "plain": {},
    "offload": {"offload_gradients": True},
    "in_backward": {"step_in_backward": True},
}
every_mode = pytest.mark.parametrize("mode", MODES)


def run_beside_a_reader(mode, overlap, reader=None):
    """As when an average of the weights, or a copy for a checkpoint, is made beside training.

    The reader orders its stream just as it must with torch.optim, and reads before forward does.
    """
    model, main = GPU.model(torch.bfloat16), torch.cuda.current_stream()
    optimizer = GPU.adamw(model.parameters(), lr=0.01, bucket_bytes=20_000, **MODES[mode])
    if overlap:
        optimizer.overlap_forward(model)
    losses, copies = [], []
    for step in range(4):
        losses.append(loss_of(model, step))
        main.wait_stream(reader or main)  # the last read ends before the next write
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        (reader or main).wait_stream(main)
        with torch.cuda.stream(reader), torch.no_grad():
            if reader:
                stall()
            copies.append([param.clone() for param in model.parameters()])
    torch.cuda.synchronize()
    return [loss.item() for loss in losses], copies, snapshot(optimizer)


@functools.cache
def plain_run():
    return run_beside_a_reader("plain", overlap=False)


@every_mode
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_every_mode_gives_the_plain_steps_bits_beside_a_reader_on_a_side_stream(
    mode, overlap, seed
):
    with simulating(seed=seed, delay_us=1000):
        found = run_beside_a_reader(mode, overlap, torch.cuda.Stream())
    assert_same_bits(found, plain_run())


@every_mode
def test_training_on_a_slow_side_stream_gives_the_same_bits(mode):
    results = []
    for stream in (None, torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            model = GPU.model()
            model[2].weight.register_hook(lambda gradient: (stall(), gradient * 2)[1])
            optimizer = GPU.adamw(model.parameters(), **MODES[mode])
            optimizer.overlap_forward(model)
            train(model, optimizer, 3)
            results.append(snapshot(optimizer))
    assert_same_bits(*results)


def test_the_hosts_norm_waits_for_gradients_on_a_side_stream():
    """A tensor on the CPU makes the host take the norm."""
    params = [nn.Parameter(torch.zeros(20_000, device=device)) for device in ("cuda", "cpu")]
    optimizer = offstep.AdamW(params)
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        params[0].grad.fill_(2)
        assert optimizer.clip_grad_norm_(1).item() == pytest.approx(2 * 20_000**0.5)


@pytest.mark.parametrize("late", ["reader", "step"])
def test_an_edit_counts_whichever_stream_first_used_the_weights(late):
    """The weights' checksum must come before the edit, or the next step would undo it."""
    results = []
    for overlap in (False, True):
        model, main, side = GPU.model(), torch.cuda.current_stream(), torch.cuda.Stream()
        optimizer = GPU.adamw(model.parameters(), offload_gradients=True)
        if overlap:
            optimizer.overlap_forward(model)
        weights = by_address(model[2].weight)
        train(model, optimizer, 2)
        side.wait_stream(main)
        with torch.cuda.stream(side if late == "reader" else main):
            stall()
        with torch.cuda.stream(side):
            model[2].weight.clone()
        with torch.cuda.stream(main if late == "reader" else side):
            weights.mul_(0.5)
        main.wait_stream(side)
        train(model, optimizer, 1)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@pytest.fixture(params=[pytest.param(["cuda:0", "cuda:1", "cpu"], marks=needs_gpus(2))], ids=["2"])
def devices(request):
    return request.param


@pytest.mark.parametrize(
    ("mode", "clipping"), [*((mode, None) for mode in MODES), ("plain", 0.05), ("offload", 0.05)]
)
def test_one_optimizer_holds_two_gpus_and_the_cpu(mode, clipping, devices):
    def run(places, make):
        layers = nn.ModuleList(x.to(d) for x, d in zip(GPU.model()[::2], places, strict=True))
        optimizer = make(layers)
        for step in range(3):
            x = noise((8, 16), step)
            for layer, device in zip(layers, places, strict=True):
                x = layer(x.to(device)).tanh()
            x.square().mean().backward()
            if clipping and type(optimizer) is torch.optim.AdamW:
                assert nn.utils.clip_grad_norm_(layers.parameters(), clipping) > clipping
            optimizer.step()
            optimizer.zero_grad()
        return [p.detach().cpu() for p in layers.parameters()], optimizer.state_dict()["state"]

    def overlapped(layers):
        optimizer = offstep.AdamW(
            layers.parameters(), eps=1e-5, max_grad_norm=clipping, **MODES[mode]
        )
        optimizer.overlap_forward(layers)
        return optimizer

    expected = run(["cpu"] * 3, lambda x: torch.optim.AdamW(x.parameters(), eps=1e-5))
    torch.testing.assert_close(run(devices, overlapped), expected, rtol=1e-4, atol=1e-6)
