"""Tensor subclasses, the ways round them, and operators on lists of tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils import _foreach_utils, _pytree

Result = TypeVar("Result")

# torch.compiler.disable imports the whole compiler at once; this waits until the first call.
never_compiled = _disable_dynamo
# Inside this, a parameter whose weights are in flight does not wait for them.
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
# These walk an operator's nested arguments, as every tensor subclass in PyTorch itself does.
leaves_of, map_leaves = _pytree.tree_leaves, _pytree.tree_map_only
# Each of these takes one kernel launch for a whole list, and has no public form.
copy_each, norm_each, scale_each = torch._foreach_copy_, torch._foreach_norm, torch._foreach_mul_
add_each = torch._foreach_add_
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]  # whether two share a storage
unscale_each = torch._amp_foreach_non_finite_check_and_unscale_


def never_traced(function: Any) -> Any:
    """never_compiled for a function that only PyTorch's C++ calls. It adds no time to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "_FrameExecStrategy"):
        return never_compiled(function)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unobserved(action: Callable[[], Result]) -> Result:
    """Hides offstep's own kernels from autograd, from guards, from transforms such as vmap, and
    from any dispatch mode, such as the one that selective checkpointing records with.

    It is no context manager, since a Ctrl-C could keep one from exiting.
    """
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),  # type: ignore[attr-defined]
        without_subclass_hooks(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableTorchDispatch(),
    ):
        return action()


def is_lazy(tensor: Tensor) -> bool:
    """Lazily negated and lazily zero tensors do not have their values in their memory."""
    return tensor.is_neg() or tensor._is_zerotensor()


def form_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells whether as many others have the same classes, types, devices, layouts, lazy flags,
    shapes and strides. This is the check that compiled code makes, in one call. It holds none."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Only an operator's schema says which arguments it writes."""
    formal = operator._schema.arguments
    given = {argument.name: value for argument, value in zip(formal, args, strict=False)} | kwargs
    return leaves_of([given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write])


def writes_arguments(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def is_autocasting(device_type: str) -> bool:
    """In __torch_dispatch__, which runs below autocast, and so with that turned off."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return bool(torch.is_autocast_enabled(device_type))


def allow_in_foreach(kind: Any) -> None:
    """torch's clip_grad_norm_ takes subclasses one by one unless they are on this list."""
    _foreach_utils._foreach_supported_types.append(kind)
