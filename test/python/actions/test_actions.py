"""Random sequences of a user's actions give PyTorch's results."""

from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from gpus import GPU, needs_gpus
from offstep._native.engine import Engine
from support import IN_PLACE, MODES, Route
from user_actions import Setup, UserActions, setups

ROUTES = [
    pytest.param(IN_PLACE, id="in_place"),
    pytest.param(Route("cpu", "stream"), id="stream"),
    pytest.param(GPU, id="cuda", marks=needs_gpus()),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("route", ROUTES)
def test_any_sequence_of_actions_gives_torchs_result(route, mode):
    quick = settings(
        max_examples=15,
        derandomize=True,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(UserActions.among(setups([route], [mode])), settings=quick)


def test_an_interrupt_does_not_bring_back_a_sum_that_was_dropped(streamed):
    actions, call = UserActions(), Engine.call
    actions.build(Setup(streamed, "step_in_backward", False, False, False, 1, None, False))
    actions.accumulate(1)
    actions.zero_all("optimizer", True)

    def interrupting(engine, name, *arguments):
        if name == "reset_sum":
            raise KeyboardInterrupt
        call(engine, name, *arguments)

    actions.theirs.model(3).backward()
    with mock.patch.object(Engine, "call", interrupting), pytest.raises(KeyboardInterrupt):
        actions.ours.model(3).backward()
    for ours, theirs in zip(actions.ours.params, actions.theirs.params, strict=True):
        theirs.grad = None if ours.grad is None else theirs.grad
    actions.teardown()
    assert any(actions.theirs.steps())
