"""A pytest plugin that tells of each test as it ends, in case the run is cut short."""

from __future__ import annotations

import json
from typing import Any

PREFIX = "outcome: "


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        outcome = [report.nodeid, report.outcome, report.longreprtext[-1500:]]
        print(f"\n{PREFIX}{json.dumps(outcome)}", flush=True)
