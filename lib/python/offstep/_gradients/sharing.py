"""Tells whether a gradient is offstep's alone, so that a placeholder may take its place."""

from collections.abc import Iterable

import torch
from torch import Tensor

from offstep._params.bound import BoundParam
from offstep._params.checks import is_plain
from offstep._torch.autograd import edit_count, gradient_hooks
from offstep._torch.dtensor import local_of
from offstep._torch.holders import is_gradient_referenced_elsewhere, is_viewed_elsewhere
from offstep._torch.proxy import ProxyTensor


def is_fresh(gradient: Tensor) -> bool:
    """Whether backward has made this tensor, as opposed to adding to one that was in `.grad`."""
    return not isinstance(gradient, ProxyTensor) and edit_count(gradient) == 0


def has_others_hooks(param: Tensor) -> bool:
    hooks = gradient_hooks(param)  # one of which has called
    return len(hooks) > 1 and not all(hasattr(hook, "is_offsteps") for hook in hooks)


def is_unseen(bound: BoundParam) -> bool:
    """In its hook: whether the gradient comes straight from autograd, as all ordinary ones do.

    FSDP keeps references of its own while it calls the hook, so nothing can be told of a shard's.
    """
    if bound.shard or (gradient := bound.param.grad) is None:
        return True
    return is_fresh(gradient) and not has_others_hooks(bound.param)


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


def _storage(bound: BoundParam) -> int | None:
    gradient = bound.param.grad
    if gradient is None or not is_plain(gradient) or gradient.layout is not torch.strided:
        return None
    storage = gradient.untyped_storage()
    is_part = gradient.nbytes < storage.nbytes() and storage.resizable()
    return storage.data_ptr() if is_part and not gradient.requires_grad else None


def parts_of_one_gradient(bound: BoundParam, among: Iterable[BoundParam]) -> list[BoundParam]:
    """Backward splits the gradient of weights that were concatenated into views of one tensor.
    Gives all whose `.grad` is such a view beside this one's, unless other code can reach them."""
    if (storage := _storage(bound)) is None:
        return []
    parts = [x for x in among if _storage(x) == storage]
    if any(is_gradient_referenced_elsewhere(x.param) for x in parts):
        return []
    gradient = local_of(bound.param.grad)
    return [] if is_viewed_elsewhere(gradient, known=len(parts)) else parts
