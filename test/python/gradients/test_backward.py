"""Offloading when backward is awkward: nested, aliased, interrupted or failing."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from offstep._native.engine import Engine
from support import OverwritesItsGradient, Twin, assert_same_bits, loss_of, noise, snapshot, train


@pytest.mark.parametrize("bucket_bytes", [None, 1])
def test_a_gradient_that_another_branch_overwrites_is_summed_as_it_was(route, bucket_bytes):
    x, param = route.params(shapes=[(1000000,)] * 2)
    optimizer = route.adamw([param], offload_gradients=True, bucket_bytes=bucket_bytes)
    for _ in range(3):
        ((OverwritesItsGradient.apply(x) + param) * torch.ones_like(x)).sum().backward()
    assert param.grad.clone().unique().tolist() == [3]
    optimizer.close()


@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_reentrant_checkpoints_do_not_make_backward_wait(route, mode, monkeypatch):
    model = route.model()
    optimizer = route.adamw(model.parameters(), **{mode: True})
    call, calls = Engine.call, []
    monkeypatch.setattr(Engine, "call", lambda e, *a: (calls.append(a[0]), call(e, *a)))
    x = noise((8, 16), 0).to(route.device).requires_grad_()
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=True)
    x.sum().backward()
    order = [name for name in calls if name in ("gradient_ready", "before_gradient_write")]
    assert order == ["gradient_ready"] * 6 + ["before_gradient_write"] * 6
    assert calls.count("wait") == (mode == "step_in_backward")
    optimizer.close()


def test_an_interrupt_after_a_gradient_has_left_does_not_count_it_twice(route, monkeypatch):
    (param,) = route.params(shapes=[(5,)])
    optimizer = route.adamw([param], offload_gradients=True)
    call = Engine.call

    def interrupted(engine, name, *arguments):
        call(engine, name, *arguments)
        if name == "gradient_ready":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "call", interrupted)
        param.sum().backward()
    optimizer.zero_grad()
    param.sum().backward()
    assert param.grad.clone().tolist() == [1] * 5


@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_a_checkpoint_restored_after_a_failed_backward_holds(route, mode):
    def fail(_):
        optimizer._session.engine.call("wait")  # as the time to load a file would
        raise MemoryError

    results = []
    for fails in (False, True):
        model = route.model()
        optimizer = route.adamw(model.parameters(), **{mode: True})
        train(model, optimizer, 1)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        if fails:
            with model[0].weight.register_hook(fail), pytest.raises(MemoryError):
                loss_of(model, 7).backward()
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        optimizer.zero_grad()
        train(model, optimizer, 2)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


def test_views_of_one_buffer_are_stepped_in_backward(route):
    flat = noise((41,), 0).to(route.device)
    params = [nn.Parameter(flat[1:21]), nn.Parameter(flat[21:])]
    twin, optimizer = Twin(params), route.adamw(params, step_in_backward=True)
    for first, second in (params, twin.copies):
        (first.square() * second).sum().backward()
    optimizer.step()
    twin.optimizer.step()
    twin.check(optimizer)


@pytest.mark.parametrize("swaps", [False, True])
def test_a_model_is_converted_after_construction_and_with_gradients_pending(route, swaps):
    results = []
    for mode in ({}, {"offload_gradients": True}):
        model = route.model(torch.float16)
        optimizer = route.adamw(model.parameters(), **mode)
        torch.__future__.set_swap_module_params_on_conversion(swaps)
        try:
            model.bfloat16()
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        train(model, optimizer, 2, after_backward=model.float)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
