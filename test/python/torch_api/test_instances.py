"""The search for live modules."""

import threading

import torch

from offstep._gradients.footprint import _tied_among


def test_the_search_does_not_disturb_a_tuple_that_another_thread_is_filling():
    is_searching, is_filled = threading.Event(), threading.Event()

    class Pausing(dict):
        def values(self):
            is_searching.set()
            is_filled.wait(60)
            return super().values()

    def items():
        search.start()
        yield is_searching.wait(60)

    module, search = torch.nn.ReLU(), threading.Thread(target=_tied_among, args=[[]])
    module._parameters = Pausing()
    try:
        assert tuple(items()) == (True,)
    finally:
        is_filled.set()
        search.join()
