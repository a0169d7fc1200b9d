"""Optimizers whose state is in host memory, for PyTorch models that do not fit their GPU."""

import sys

from offstep._dropin.attach import attach
from offstep._dropin.install import install
from offstep._native.abi import library as _library
from offstep._optim.adamw import AdamW
from offstep._optim.offloaded import Offloaded
from offstep._paging.pager import page

__version__: str = _library.offstep_version().decode()
__all__ = ["AdamW", "Offloaded", "attach", "install", "page"]

# Pickles that were written by the first release name these modules.
sys.modules["offstep._adamw"] = sys.modules["offstep._optim.adamw"]
sys.modules["offstep._overlap"] = sys.modules["offstep._weights.overlap"]
