"""Paging: weights that live in host memory, and are on the device only around their uses."""
