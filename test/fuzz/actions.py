"""Plays random sequences of a user's actions against torch.optim.AdamW until the time is up."""

import argparse
import itertools
import random
import sys
import time

import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.errors import FlakyStrategyDefinition, HypothesisException
from hypothesis.stateful import run_state_machine_as_test

from gpus import GPU, require_no_violations
from support import IN_PLACE, Route
from user_actions import UserActions, setups

SEQUENCES = 25  # for each seed


def play(number, routes, how):
    """Returns how many sequences ended. Where an interrupt lands depends on what has been cached,
    so a replay may take another course. Hypothesis then gives up, and hides any failure in it."""
    failures, ended = [], []

    class Watched(UserActions.among(setups(routes))):
        def teardown(self):
            failures.append(sys.exc_info()[1])
            try:
                ended.append(super().teardown())
            except Exception as error:
                failures.append(error)
                raise

    try:
        run_state_machine_as_test(seed(number)(Watched), settings=how)
    except FlakyStrategyDefinition:
        for error in failures:
            if isinstance(error, Exception) and not isinstance(error, HypothesisException):
                raise error from None
    return len(ended)


def main():
    parser = argparse.ArgumentParser(prog="tools/dev fuzz actions", description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=60)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first seed")
    given = parser.parse_args()
    torch.set_num_threads(1)
    routes = [IN_PLACE, Route("cpu", "stream"), *[GPU] * torch.cuda.is_available()]
    long = settings(
        max_examples=SEQUENCES,
        stateful_step_count=80,
        phases=[Phase.generate],  # what is random on a GPU cannot be shrunk
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    start, played = time.monotonic(), 0
    for count in itertools.count(1):
        number = given.seed + count - 1
        try:
            played += play(number, routes, long)
            require_no_violations()
        except BaseException:
            print(f"To repeat this: tools/dev fuzz actions 0 --seed {number}", flush=True)
            raise
        if (elapsed := time.monotonic() - start) >= given.seconds:
            break
    devices = " and ".join(dict.fromkeys(route.device for route in routes))
    print(f"No difference in {played} sequences on {devices} tensors, in {elapsed:.0f} s")


if __name__ == "__main__":
    main()
