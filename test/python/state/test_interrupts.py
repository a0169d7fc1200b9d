"""A Ctrl-C, wherever Python could deliver it, leaves a state that is whole."""

import copy
import itertools

import pytest
import torch

import offstep
from support import assert_same_bits, interrupted, run, snapshot

SHAPES = [(3,), (5,)]


def at_every_point(attempt, stride):
    """`attempt` returns whether it was interrupted, and which outcome it saw."""
    outcomes = set()
    for count in itertools.count(0, stride):
        was_interrupted, outcome = attempt(count)
        if not was_interrupted:
            return outcomes
        outcomes.add(outcome)


def described(optimizer):
    return snapshot(optimizer)[1], optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("source", ["dict", "disk"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_interrupted_load_leaves_the_old_state_or_the_new(route, steps_before, source, tmp_path):
    def trained(steps, **options):
        params = route.params(shapes=SHAPES)
        run(optimizer := route.adamw(params, threads=1, **options), params, range(steps))
        return optimizer, params

    def load(optimizer):
        return optimizer.load(tmp_path) if source == "disk" else optimizer.load_state_dict(saved)

    def future_of(optimizer, params):
        now = described(optimizer)
        run(optimizer, params, [9])
        return now, snapshot(optimizer)

    other, _ = trained(3, lr=0.5)
    other.save(tmp_path)
    saved, loaded = copy.deepcopy(other.state_dict()), trained(steps_before)
    load(loaded[0])
    futures = {False: future_of(*trained(steps_before)), True: future_of(*loaded)}

    def attempt(count):
        optimizer, params = trained(steps_before)
        was_interrupted = interrupted(count, lambda: load(optimizer))
        is_new = optimizer.param_groups[0]["lr"] == 0.5
        assert_same_bits(future_of(optimizer, params), futures[is_new])
        return was_interrupted, is_new

    assert at_every_point(attempt, 3 if route.device == "cpu" else 23) == {False, True}


def test_weights_may_move_back_after_an_interrupt_while_they_were_being_followed(route):
    def attempt(count):
        params = [torch.zeros(3, requires_grad=True, device=route.device) for _ in range(3)]
        optimizer = route.adamw(params, lr=1, weight_decay=0, threads=1)
        for param in params[:2]:
            param.grad = torch.ones_like(param)
        optimizer.step(), optimizer.step()
        homes = [param.data for param in params]
        for param in params:
            param.data = param.data.clone()
        was_interrupted = interrupted(count, optimizer.step)
        for param, home in zip(params, homes, strict=True):
            param.data, param.grad = home.zero_(), torch.ones_like(home)
        optimizer.step()
        torch.testing.assert_close(torch.stack(homes).cpu(), -torch.ones(3, 3))
        return was_interrupted, int(optimizer.state[params[0]]["step"])

    assert at_every_point(attempt, 1 if route.device == "cpu" else 23) == {3, 4}


@pytest.mark.parametrize(
    ("call", "in_backward"), [("step", False), ("step", True), ("backward", True)]
)
def test_an_edit_to_the_weights_after_an_interrupt_is_kept(streamed, call, in_backward):
    def attempt(count):
        sizes = (20000, 3, 5)  # one with a checksum, and a pack
        params = [torch.zeros(size, requires_grad=True, device=streamed.device) for size in sizes]
        options = {"lr": 1, "weight_decay": 0, "threads": 1, "step_in_backward": in_backward}
        optimizer = streamed.adamw(params, **options)

        def give_ones():
            for param in params:
                param.grad = torch.ones_like(param)

        give_ones(), optimizer.step(), optimizer.zero_grad()
        if call == "step":
            give_ones()
        loss = sum(param.sum() for param in params)
        action = optimizer.step if call == "step" else loss.backward
        with torch.autograd.set_multithreading_enabled(False):  # or a GPU's hooks meet no interrupt
            was_interrupted = interrupted(count, action)
        with torch.no_grad():
            for param in params:
                param.fill_(100)
        steps_at_edit = [int(optimizer.state[param]["step"]) for param in params]
        try:
            optimizer.step()
        except RuntimeError as error:  # which keeps the edit too
            assert call == "backward" and "edited between backward and step()" in str(error)
        give_ones(), optimizer.step()
        for param, before in zip(params, steps_at_edit, strict=True):
            since = int(optimizer.state[param]["step"]) - before
            torch.testing.assert_close(param.detach().cpu(), torch.full(param.shape, 100.0 - since))
        return was_interrupted, max(steps_at_edit)

    assert at_every_point(attempt, 5 if streamed.device == "cpu" else 13) == {1, 2}


@pytest.mark.parametrize("call", ["backward", "step"])
@pytest.mark.parametrize("transfer", ["in_place", "stream"])
def test_an_interrupt_never_has_a_tensor_stepped_twice_in_backward(call, transfer):
    def attempt(count):
        params = [torch.zeros(size, requires_grad=True) for size in (20000, 3)]
        options = {"lr": 1, "weight_decay": 0, "transfer": transfer, "threads": 1}
        optimizer = offstep.AdamW(params, step_in_backward=True, **options)

        def backward():
            sum(param.sum() for param in params).backward()

        backward()
        optimizer.step()
        if call == "step":
            backward()
        was_interrupted = interrupted(count, backward if call == "backward" else optimizer.step)
        optimizer.step()
        backward()
        optimizer.step()
        steps = [int(optimizer.state[param]["step"]) for param in params]
        assert [round(-param[0].item(), 4) for param in params] == steps
        return was_interrupted, sum(steps)

    assert at_every_point(attempt, 2 if transfer == "in_place" else 7) == (
        {4, 5, 6} if call == "backward" else {6}
    )
