import sys
from pathlib import Path

from gpus import pytest_configure  # noqa: F401

sys.path.append(str(Path(__file__).parents[1] / "dropin"))
