"""Changes what a live tensor is, while it stays the same Python object."""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from offstep._native.interrupts import uninterrupted
from offstep._torch.autograd import reconnect_gradient_hooks

# Gives a tensor another's layout and memory. A subclass may override the public `.data`.
set_data = Tensor.data.__set__  # type: ignore[attr-defined]


def is_held_by_cpp(tensor: Tensor) -> bool:
    """Whether a graph, a view or DistributedDataParallel holds the tensor."""
    return bool(tensor._use_count() > 1)


def _refuse_backward(*_: Any) -> NoReturn:
    raise RuntimeError(
        "offstep: this graph is from before its parameters stopped being paged. Run forward again"
    )


def become(tensor: Tensor, other: Tensor, kind: type, own_attributes: Collection[str]) -> None:
    """Like torch.utils.swap_tensors, but keeps hooks, weak references, and all attributes but
    those named. `other` must be a new object, and is of no use afterwards."""
    if tensor.requires_grad and tensor.is_leaf and is_held_by_cpp(tensor):
        torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_refuse_backward)
    other.requires_grad_(tensor.requires_grad)
    if tensor.grad is not None and tensor.shape == other.shape:
        other.grad = tensor.grad.to(other.device, other.dtype)
    old_kind, old_identity = type(tensor), tensor._cdata
    is_marked = isinstance(tensor, nn.Parameter) and kind is not nn.Parameter
    old, new = (
        {key: vars(x)[key] for key in own_attributes if key in vars(x)} for x in (tensor, other)
    )

    def swap() -> None:
        if tensor._cdata == old_identity:
            torch._C._swap_tensor_impl(tensor, other)
        tensor.__class__, other.__class__ = kind, old_kind
        for owner, attributes in [(tensor, new), (other, old)]:
            for key in own_attributes:
                vars(owner).pop(key, None)
            vars(owner).update(attributes)
        mark_as_parameter(tensor, is_marked)
        reconnect_gradient_hooks(tensor)

    uninterrupted(swap)


def mark_as_parameter(tensor: Tensor, is_parameter: bool) -> None:
    """This is how a tensor of another class passes isinstance(x, nn.Parameter)."""
    vars(tensor).pop("_is_param", None)
    vars(tensor).update({"_is_param": True} if is_parameter else {})
