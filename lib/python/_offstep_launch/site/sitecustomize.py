"""Reaches the Pythons of other environments, which have no offstep-launch.pth.

The launcher puts this folder on PYTHONPATH.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    if "_offstep_launch" not in sys.modules:
        sys.path.insert(0, os.path.dirname(os.path.dirname(_HERE)))
        try:
            __import__("_offstep_launch")
        finally:
            del sys.path[0]
    __import__("_offstep_launch.startup").startup.start()


def _run_the_one_that_this_hides() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if sys.version_info >= (3, 7) and "OFFSTEP_LAUNCH" in os.environ:
    _start()
_run_the_one_that_this_hides()
