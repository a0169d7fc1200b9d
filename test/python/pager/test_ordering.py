"""Each wait of paging, in a program that goes wrong without it. test/cuda removes them in turn."""

import torch
from torch import nn

import offstep
from gpus import needs_gpus, simulating, stall
from paged import MATRIX_BYTES, WIDTH, pair, stack, stack_loss
from ranks import EVERY_GPU, on_ranks
from streams.test_waits import collective_in_flight
from support import noise

pytestmark = needs_gpus()


def test_a_weight_is_fetched_for_the_stream_that_uses_it():
    model, resident, _ = pair(stack(), "cuda", gpu_bytes=2 * MATRIX_BYTES)
    x, streams = noise((4, WIDTH), 0).cuda(), [torch.cuda.Stream() for _ in range(2)]
    with torch.no_grad(), simulating(link_gbps=0.01):
        expected, found = resident(x).cpu(), []
        for stream in streams * 2:
            with torch.cuda.stream(stream):
                stall()
                found.append(model(x))
        model[-1][0].weight.zero_()
    torch.cuda.synchronize()
    assert all(torch.equal(x.cpu(), expected) for x in found)


def test_the_buffer_is_not_used_before_its_last_owner_has_done_with_it():
    model, resident, pager = pair(stack(width=1024, count=2), "cuda")
    x, size = torch.ones(1024, device="cuda"), pager.stats()["device_bytes"]
    pager.release()
    earlier = torch.empty(size, dtype=torch.uint8, device="cuda")
    stall()
    earlier.zero_()
    del earlier
    assert torch.equal(model(x), resident(x))


def test_the_small_weights_are_back_when_step_returns():
    offstep.page(model := stack(1), "cuda")
    bias, optimizer = model[0][0].bias, offstep.AdamW(model.parameters())
    for _ in range(2):
        stack_loss(model).backward()
        before = bias.clone()
        with simulating(link_gbps=1e-5):
            optimizer.step()
            assert not torch.equal(bias, before)


@on_ranks(EVERY_GPU)
def test_no_weight_is_pinned_while_a_collective_is_in_flight(world):
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    pager = offstep.page(model, "cuda")
    collective_in_flight()
    model.weight.data = torch.zeros(WIDTH, WIDTH, device="cuda")
    assert pager.stats()["pinned_bytes"] == MATRIX_BYTES


class Sines(nn.Module):
    """Saves one large tensor for each of its rounds."""

    def forward(self, x):
        stall()
        for _ in range(8):
            x = x.sin() * 2
        self.last = x
        return x.cos().sum()


def test_an_activation_is_whole_when_it_leaves_and_when_it_is_used():
    model, resident, _ = pair(Sines(), "cuda", activations=True)
    x = noise((1 << 15,), 0).cuda().requires_grad_()
    with simulating(link_gbps=0.005):
        for scale in (1, 2):
            found, expected = (torch.autograd.grad(one(x * scale), x) for one in (model, resident))
            assert torch.equal(*found, *expected)


def test_an_activation_that_is_never_used_overwrites_nothing():
    pager = offstep.page(model := Sines(), "cuda", activations=True)
    x = noise((1 << 15,), 0).cuda().requires_grad_()
    loss = model(x)
    pager.release()  # so that the last two have to come back as well
    torch.cuda.synchronize()
    with simulating(link_gbps=0.001):
        torch.autograd.grad(loss, model.last)
        del loss, model.last
        later = [torch.zeros_like(x) for _ in range(16)]
        torch.cuda.synchronize()
    assert not any(tensor.any() for tensor in later)
