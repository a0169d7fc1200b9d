"""Tells whether a gradient is offstep's alone, so that a placeholder may take its place."""

import torch
from torch import Tensor

from offstep._params.bound import BoundParam
from offstep._torch.autograd import edit_count, gradient_hook_count
from offstep._torch.dtensor import local_of
from offstep._torch.holders import is_gradient_referenced_elsewhere, is_viewed_elsewhere
from offstep._torch.proxy import ProxyTensor


def is_fresh(gradient: Tensor) -> bool:
    """Whether backward has made this tensor, as opposed to adding to one that was in `.grad`."""
    return not isinstance(gradient, ProxyTensor) and edit_count(gradient) == 0


def is_unseen(bound: BoundParam) -> bool:
    """In its hook: whether the gradient comes straight from autograd, as all ordinary ones do.

    FSDP keeps references of its own while it calls the hook, so nothing can be told of a shard's.
    """
    param: torch.Tensor = bound.param
    if bound.shard or param.grad is None:
        return True
    return is_fresh(param.grad) and gradient_hook_count(param) == 1


def is_shared(bound: BoundParam) -> bool:
    """Whether other code can still read or write the gradient, other than through `.grad`."""
    if is_gradient_referenced_elsewhere(bound.param):
        return True
    gradient = local_of(bound.param.grad)
    if isinstance(gradient, ProxyTensor) or gradient.requires_grad:
        return True
    if bound.shard or gradient.layout is not torch.strided:  # FSDP's are views of its own buffer
        return False
    # Memory that cannot be resized is another library's, such as NumPy's.
    return is_viewed_elsewhere(gradient) or not gradient.untyped_storage().resizable()
