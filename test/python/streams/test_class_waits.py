"""The waits around another class's step, in programs that go wrong without them.

test/cuda/test_mutants.py removes them one by one, and runs these.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import offstep
from classes import assert_same_result, copies_of, momentum, own_momentum, params_on
from gpus import by_address, collective_in_flight, needs_gpus, stall
from offstep._classes import exchange
from offstep._classes.transfer import weights_of
from paged import WIDTH, stack, stack_loss
from ranks import EVERY_GPU, on_ranks
from support import MODES, assert_same_bits, backward_with, noise_like, run

pytestmark = needs_gpus()
SHAPES = [(64, 64)] * 6


def hold_up(optimizer, name):
    (transfer,) = optimizer._session.state.device_steps._transfers.values()
    with torch.cuda.stream(vars(transfer).get(f"_{name}")):
        stall()


def reuse_freed_memory():
    return [torch.full(SHAPES[0], torch.nan, device="cuda") for _ in range(20)]


def warmed_up(mode, overlaps=False, bucket_bytes=100):
    model = nn.ParameterList(params_on("cuda", shapes=SHAPES))
    params = list(model)
    optimizer = momentum(params, bucket_bytes=bucket_bytes, **MODES[mode])
    if overlaps:
        optimizer.overlap_forward(model)
    own = own_momentum(copies := copies_of(params))
    for seed in (0, 1):
        for one, some in ((optimizer, params), (own, copies)):
            backward_with(some, noise_like(some, seed))
            one.step()
            one.zero_grad()
    backward_with(copies, noise_like(copies, 2))
    own.step()
    optimizer.wait()
    return optimizer, params, own, copies


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("mode", ["default", "offload_gradients", "step_in_backward"])
@pytest.mark.parametrize("late", ["up", "down", "side", "current"])
def test_a_stream_that_is_late_changes_nothing(late, mode, overlaps):
    optimizer, params, own, copies = warmed_up(mode, overlaps)
    gradients = [x.cuda() for x in noise_like(params, 2)]
    expected = [x.detach().clone() for x in (*params, *copies)]
    views = [by_address(param).view(SHAPES[0]) for param in params]
    if mode == "step_in_backward":
        hold_up(optimizer, late)
    backward_with(params, gradients)
    if mode == "offload_gradients":
        optimizer.clip_grad_norm_(torch.inf)  # which waits for the sums
    if mode != "step_in_backward":
        hold_up(optimizer, late)
    old = [x.clone() for x in views] if mode != "step_in_backward" else expected[:6]
    optimizer.step()
    if mode == "default":
        optimizer.zero_grad(set_to_none=False)
    reuse_freed_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        new = [x.detach().cpu() for x in params]
    assert_same_result(optimizer, own)
    torch.testing.assert_close([x.cpu() for x in old] + new, [x.cpu() for x in expected])


def test_the_state_is_read_only_once_the_last_chunk_is_back():
    optimizer, params, own, _ = warmed_up("default", bucket_bytes=None)
    backward_with(params, noise_like(params, 2))
    hold_up(optimizer, "down")
    optimizer.step()
    assert_same_result(optimizer, own)


def test_the_sum_is_not_overwritten_while_an_overlapped_step_reads_it():
    optimizer, params, own, _ = warmed_up("offload_gradients", overlaps=True)
    backward_with(params, noise_like(params, 2))
    gradients, ones = [x.grad for x in params], torch.ones(SHAPES[0], device="cuda")
    optimizer.clip_grad_norm_(torch.inf)
    hold_up(optimizer, "up")
    optimizer.step()
    for gradient in gradients:
        gradient.copy_(ones)
    assert_same_result(optimizer, own)


def test_a_gradient_from_another_stream_is_kept_until_it_has_been_stepped():
    optimizer, params, own, _ = warmed_up("step_in_backward")
    gradients, streams = (
        [x.cuda() for x in noise_like(params, 2)],
        [torch.cuda.Stream() for _ in params],
    )
    torch.cuda.synchronize()
    terms = []
    for param, gradient, stream in zip(params, gradients, streams, strict=True):
        with torch.cuda.stream(stream):
            terms.append((param * gradient).sum())
    torch.cuda.synchronize()
    hold_up(optimizer, "up")
    with mock.patch.object(optimizer._session._delivery, "hand_over"):
        torch.autograd.backward(terms)
    for stream in streams:
        with torch.cuda.stream(stream):
            reuse_freed_memory()
    optimizer.step()
    assert_same_result(optimizer, own)


def test_an_error_frees_no_buffer_under_its_copy():
    optimizer, params, _, _ = warmed_up("default")
    backward_with(params, noise_like(params, 2))
    hold_up(optimizer, "up")
    steps = optimizer._session.state.device_steps
    with (
        mock.patch.object(steps, "_step_fetched", side_effect=[None, MemoryError]),
        contextlib.suppress(MemoryError),
    ):
        optimizer.step()
    others = reuse_freed_memory()
    torch.cuda.synchronize()
    assert all(x.isnan().all() for x in others)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ZeroDivisionError


@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward", "failing"])
def test_forward_gets_paged_weights_only_once_they_are_back_on_the_host(mode):
    losses, x = [], torch.ones(2, WIDTH, device="cuda")
    for is_paged in (True, False):
        model = stack(4)
        offstep.page(model, "cuda") if is_paged else model.cuda()
        matrices = [x for x in model.parameters() if x.ndim == 2]
        optimizer = momentum(matrices, **MODES.get(mode, MODES["step_in_backward"]))
        for step in range(3):
            if step == 2:
                hold_up(optimizer, "down")
            if step == 2 and mode == "failing":
                with (
                    model[0].register_forward_hook(lambda _, __, y: Fails.apply(y)),
                    pytest.raises(ZeroDivisionError),
                ):
                    stack_loss(model, step).backward()
                break
            stack_loss(model, step).backward()
            optimizer.step()
            model.zero_grad()
        losses.append(model(x).sum().item())
        optimizer.close()
    assert_same_bits(*losses)


@on_ranks(EVERY_GPU)
def test_no_state_is_pinned_while_a_collective_is_in_flight(world):
    params = params_on("cuda", shapes=SHAPES[:1])
    optimizer = offstep.Offloaded(params, torch.optim.SGD, lr=1.0)
    run(optimizer, params, [0])
    optimizer.param_groups[0]["momentum"] = 0.5
    optimizer._classes.traits_so_far(optimizer.param_groups[0], optimizer.param_groups)
    collective_in_flight()
    optimizer.step()
    assert_same_bits(optimizer.state[params[0]]["momentum_buffer"], params[0].grad.cpu())


@on_ranks(EVERY_GPU)
def test_weights_are_read_only_once_their_owner_has_sent_them(world):
    for shapes in (SHAPES[:1], [(3, 3)] * 6):
        params = params_on("cuda", shapes=shapes)
        expected = [x.detach().cpu() - 2 for x in params]
        optimizer = offstep.Offloaded(
            params, torch.optim.SGD, lr=1.0, process_group=dist.group.WORLD, reduce_gradients=False
        )
        for step in range(2):
            for param in params:
                param.grad = torch.ones_like(param)
            late = mock.patch.object(exchange, "weights_of", lambda x: (stall(), weights_of(x))[1])
            with (
                late if step and world.rank == 0 else contextlib.nullcontext(),
                mock.patch.object(exchange, "share_failure"),  # which happens to wait too
            ):
                optimizer.step()
        torch.testing.assert_close([x.detach().cpu() for x in params], expected)


class CountsOnDevice(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            if group["params"][0].shape == SHAPES[0]:
                stall()
            group["count"] = group.get("count", group["params"][0].new_zeros(())).add_(1)
        super().step()


def test_a_count_on_the_device_is_read_only_once_the_class_has_written_it():
    model = nn.ParameterList(params := params_on("cuda", shapes=SHAPES[:1]))
    optimizer = offstep.Offloaded(params, CountsOnDevice, offload_gradients=True)
    optimizer.overlap_forward(model)
    for step in range(3):
        backward_with(params, noise_like(params, step))
        optimizer.step()
        optimizer.zero_grad()
    optimizer.wait()
    assert optimizer.param_groups[0]["count"].item() == 3
