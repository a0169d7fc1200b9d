"""These tests need the simulated GPU itself. Run them with tools/dev test cuda."""

from gpus import no_violations, pytest_configure  # noqa: F401
from ranks import pytest_pyfunc_call  # noqa: F401
