"""Random sequences of a user's actions give PyTorch's results."""

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from gpus import GPU, needs_gpus
from support import IN_PLACE, Route
from user_actions import MODES, UserActions, setups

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
