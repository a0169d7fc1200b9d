"""What offstep.Offloaded cannot step as the class would is refused, with nothing changed."""

import os
import signal
from unittest import mock

import pytest
import torch

import offstep
from classes import (
    assert_same_result,
    copies_of,
    everything_in,
    momentum,
    needs_muon,
    own_momentum,
    params_on,
)
from gpus import SIMULATED, needs_gpus, simulating
from offstep._classes.transfer import Streamed
from offstep._native import abi
from paged import on_each_device
from ranks import World, on_ranks
from support import assert_same_bits, backward_with, give_gradients, noise_like, run


class Coupled(torch.optim.Optimizer):
    """Looks at all its tensors, in one of the ways that real classes do."""

    def __init__(self, params, how="", max_grad_norm=None, start=0):
        super().__init__(params, {"lr": 0.1, "how": how, "max_grad_norm": max_grad_norm})
        self.start, self.steps = start, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        params = [x for group in self.param_groups for x in group["params"] if x.grad is not None]
        norm = sum(float(x.grad.square().sum()) for x in params) ** 0.5
        for group in self.param_groups:
            how, limit = group["how"] * (self.steps > self.start), group["max_grad_norm"]
            if how == "group":
                group["total"] = 1e-9 * norm
            elif how == "attribute":
                self.total = norm
            elif how == "state":
                self.state["total"] = torch.tensor(norm)
            for param in (x for x in group["params"] if x.grad is not None):
                if how == "on_param":
                    param.steps = getattr(param, "steps", 0) + 1
                factor = min(1, limit / norm) if limit else getattr(param, "steps", 1)
                param.sub_(param.grad, alpha=group["lr"] * factor)


@on_each_device
@pytest.mark.parametrize(
    "options",
    [*({"how": x} for x in ("group", "attribute", "state", "on_param")), {"max_grad_norm": 500.0}],
    ids=str,
)
def test_a_class_that_needs_all_its_tensors_is_refused_by_name(options, device):
    with pytest.raises(ValueError, match=r"test_refusing\.Coupled needs all its tensors at once"):
        offstep.Offloaded(params_on(device), Coupled, optimizer_kwargs=options)


def test_an_option_that_is_switched_on_later_is_tried_again():
    params = params_on("cpu")
    groups = [{"params": params[:2]}, {"params": params[2:], "optimizer_class": torch.optim.AdamW}]
    run(optimizer := offstep.Offloaded(groups, Coupled), params, [0])
    before = everything_in(optimizer)
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match="needs all its tensors"):
        optimizer.step()
    assert_same_bits(everything_in(optimizer), before)
    with pytest.raises(ValueError, match="needs all its tensors"):
        optimizer.param_groups[0]["max_grad_norm"] = None
        optimizer.add_param_group({"params": params_on("cpu"), "how": "group"})
    assert len(optimizer.param_groups) == 2


def test_a_sum_that_begins_after_a_warm_up_is_not_stepped_in_silence():
    params = params_on("cpu")
    optimizer = offstep.Offloaded(params, Coupled, how="group", start=10, bucket_bytes=100)
    with pytest.raises(ValueError, match=r"Coupled (needs all|has begun to keep values)"):
        run(optimizer, params, range(11))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.base = torch.optim.SGD(self.param_groups)


class Swapping(torch.optim.SGD):
    def train(self): ...

    def eval(self): ...


@pytest.mark.parametrize(
    ("kind", "options", "error", "cause"),
    [
        (torch.optim.LBFGS, {}, ValueError, "LBFGS needs all its tensors at once"),
        (Wrapper, {}, ValueError, r"Wrapper keeps .* in \.base"),
        (Swapping, {}, ValueError, r"Swapping swaps the weights in train\(\)"),
        (torch.optim.SGD, {"offload_gradient": True}, TypeError, "no option|'offload_gradient'"),
        (torch.optim.SGD, {"optimizer_kwargs": {"betas": 1}}, TypeError, "SGD.*betas"),
        (torch.optim.SGD, {"optimizer_kwargs": [1]}, TypeError, "optimizer_kwargs must be a dict"),
        (torch.optim.SGD, {"lr": 1, "optimizer_kwargs": {"lr": 1}}, TypeError, "lr is given both"),
        (torch.optim.SGD, {"lr": -1}, ValueError, "SGD.*learning rate"),
        (torch.optim.SGD, {"differentiable": True}, ValueError, "differentiable must be False"),
        (torch.optim.SGD, {"ema_decay": 1}, ValueError, "ema_decay"),
        (Coupled, {"max_grad_norm": 1.0}, ValueError, "both .* max_grad_norm.*optimizer_kwargs"),
        ("SGD", {}, TypeError, "must be a subclass of torch.optim.Optimizer"),
        (offstep.Offloaded, {}, TypeError, "offloads its state itself"),
    ],
)
def test_bad_arguments_name_their_cause(kind, options, error, cause):
    with pytest.raises(error, match=cause):
        offstep.Offloaded(params_on("cpu"), kind, **options)


def test_a_keyword_that_both_take_is_offsteps_once_the_class_has_its_own():
    params = params_on("cpu")
    optimizer = offstep.Offloaded(
        params, Coupled, optimizer_kwargs={"max_grad_norm": None}, max_grad_norm=1.0
    )
    before = torch.cat([x.detach().flatten() for x in params])
    run(optimizer, params, [0])
    moved = torch.cat([x.detach().flatten() for x in params]) - before
    assert moved.norm().item() == pytest.approx(0.1, rel=1e-3)


@needs_muon
def test_muon_refuses_a_vector_with_its_shape():
    with pytest.raises(ValueError, match=r"Muon refuses a parameter of shape \(9,\).*2D.*AdamW"):
        offstep.Offloaded(params_on("cpu", shapes=[(2, 2), (9,)]), torch.optim.Muon)


def test_adamw_does_not_step_a_group_that_names_another_class():
    with pytest.raises(ValueError, match=r"offstep\.Offloaded"):
        offstep.AdamW([{"params": params_on("cpu"), "optimizer_class": torch.optim.SGD}])


def test_moments_with_no_adamw_warns():
    with pytest.warns(UserWarning, match="moments has no effect"):
        momentum(params_on("cpu"), moments="int8")


@on_each_device
def test_state_that_does_not_fit_the_host_is_refused_before_the_first_step(device):
    optimizer = momentum(params := params_on(device, shapes=[(500, 500)]), ema_decay=0.9)
    give_gradients(params, 0)
    before = everything_in(optimizer)
    with (
        mock.patch.object(abi.library, "offstep_free_host_bytes", lambda: 1_900_000),
        pytest.raises(MemoryError, match=r"needs 0\.002 GB .* 0\.0019 GB is free"),
    ):
        optimizer.step()
    assert_same_bits(everything_in(optimizer), before)


@on_each_device
def test_hyperparameters_that_change_after_a_backward_that_stepped_raise(device):
    optimizer = momentum(params := params_on(device), step_in_backward=True)
    backward_with(params, noise_like(params, 0))
    optimizer.param_groups[0]["lr"] = 1.0
    with pytest.raises(RuntimeError, match="group 0 changed between backward and step"):
        optimizer.step()
    backward_with(params, noise_like(params, 1))
    optimizer.step()


class Troubled(torch.optim.SGD):
    """Does something else too, when it comes to one of the real tensors."""

    trouble = None

    def step(self, closure=None):
        if self.param_groups[0]["params"][0].shape == (100, 200) and Troubled.trouble:
            Troubled.trouble()
        super().step()


@on_each_device
def test_a_ctrl_c_waits_for_the_end_of_the_step(device):
    params = params_on(device)
    optimizer = offstep.Offloaded(params, Troubled, lr=0.05, momentum=0.9, bucket_bytes=100)
    own = own_momentum(copies := copies_of(params))
    signal.signal(signal.SIGINT, handler := signal.default_int_handler)  # a job may ignore it
    with (
        mock.patch.object(Troubled, "trouble", lambda: os.kill(os.getpid(), signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        run(optimizer, params, [0])
    assert signal.getsignal(signal.SIGINT) is handler
    run(optimizer, params, [1])
    run(own, copies, [0, 1])
    assert_same_result(optimizer, own)


@on_each_device
def test_a_wait_from_inside_the_class_does_not_end_the_step(device):
    params = params_on(device)
    optimizer = offstep.Offloaded(params, Troubled, lr=0.05, momentum=0.9, bucket_bytes=100)
    own = own_momentum(copies := copies_of(params))
    run(optimizer, params, [0])
    with mock.patch.object(Troubled, "trouble", optimizer.wait):
        run(optimizer, params, [1])
    run(own, copies, [0, 1])
    assert_same_result(optimizer, own)


@on_each_device
def test_after_an_error_in_the_class_each_tensor_is_stepped_whole_or_not_at_all(device):
    params = params_on(device)
    optimizer = offstep.Offloaded(params, Troubled, lr=0.05, momentum=0.9, bucket_bytes=100)
    own = own_momentum(copies := copies_of(params))
    for one, some in ((optimizer, params), (own, copies)):
        run(one, some, [0])
        give_gradients(some, 1)
    with mock.patch.object(Troubled, "trouble", lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    copies[1].grad = copies[4].grad = None  # the two largest come last
    own.step()
    for one, some in ((optimizer, params), (own, copies)):
        run(one, some, [2])
    assert_same_result(optimizer, own)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpus())])
@pytest.mark.parametrize("failing", ["_show", "end"])
def test_state_that_is_on_its_way_down_is_waited_for_after_an_error(device, failing):
    optimizer = momentum(params := params_on(device, shapes=[(100, 200)]))
    own = own_momentum(copies := copies_of(params))
    run(optimizer, params, [0])
    run(own, copies, [0, 1])
    give_gradients(params, 1)
    with simulating(link_gbps=0.0004):  # each copy of the state then takes 0.2 s
        # As from the handler of an alarm, which does not wait for the step.
        alarm = mock.patch.object(Streamed, failing, side_effect=TimeoutError)
        with alarm, pytest.raises(TimeoutError):
            optimizer.step()
        found = optimizer.state[params[0]]["momentum_buffer"].clone()
    torch.testing.assert_close(found, own.state[copies[0]]["momentum_buffer"].cpu())


@pytest.mark.skipif(not SIMULATED, reason="only the simulator can limit pinning")
@on_ranks(
    pytest.param(World("cuda", "auto", 1), marks=needs_gpus())
)  # in a process that has pinned nothing
def test_memory_that_cannot_be_pinned_warns_and_gives_the_same_result(world):
    params = params_on(world.device, shapes=[(600, 500)] * 3)
    optimizer = momentum(params, offload_gradients=True, bucket_bytes=1 << 16)
    own = own_momentum(copies := copies_of(params))
    with simulating(pin_limit_gb=0.002), pytest.warns(RuntimeWarning, match="cannot pin all"):
        run(optimizer, params, [0, 1])
    run(own, copies, [0, 1])
    assert_same_result(optimizer, own)
