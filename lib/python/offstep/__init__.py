"""AdamW on the CPU, for PyTorch models whose optimizer state does not fit their GPU."""

from offstep._adamw import AdamW
from offstep._dropin.attach import attach
from offstep._dropin.install import install
from offstep._native import version as _version

__version__ = _version()
__all__ = ["AdamW", "attach", "install"]
