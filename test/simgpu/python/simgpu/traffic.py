"""How many bytes of the GPU's memory a kernel reads and writes."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from simgpu.tensors import leaves_of

# These write their first argument without reading it.
_OVERWRITING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}


def _bytes_of(value: Any) -> int:
    """An element that a tensor repeats, by a stride of 0, counts once."""
    return sum(
        x.element_size() * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in leaves_of(value)
        if isinstance(x, Tensor)
    )


def moved_bytes(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any) -> int:
    """Each argument is read once, and each result is written once."""
    moved, schema = 0, op._schema
    for position, argument in enumerate(schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        is_overwritten = argument.is_out or op.overloadpacket.__name__ in _OVERWRITING
        moved += _bytes_of(value) * (2 if is_written and not is_overwritten else 1)
    is_new = all(result.alias_info is None for result in schema.returns)
    return moved + (_bytes_of(results) if is_new else 0)
