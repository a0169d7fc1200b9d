"""Recognizes frameworks' objects without importing the frameworks."""

import sys
from typing import Any

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def is_instance(value: Any, module: str, name: str) -> bool:
    """A class whose module has not been imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_lightnings(value: Any, module: str, name: str) -> bool:
    return any(is_instance(value, f"{package}.{module}", name) for package in LIGHTNING)
