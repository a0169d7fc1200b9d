"""The part of the launcher that runs before PyTorch is imported, or without it.

It is outside the offstep package, whose import takes seconds. Every Python under a launched command
runs startup.py, so that file and what it imports keep to Python 3.7, and import very little.
"""
