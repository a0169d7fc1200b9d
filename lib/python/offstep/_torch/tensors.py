"""Tensor subclasses, the ways round them, and operators on lists of tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils import _foreach_utils, _python_dispatch, _pytree

# torch.compiler.disable imports the whole compiler at once; this waits until the first call.
never_compiled = _disable_dynamo
# Inside this, a parameter whose weights are in flight does not wait for them.
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
# These walk an operator's nested arguments, as every tensor subclass in PyTorch itself does.
leaves_of, map_leaves = _pytree.tree_leaves, _pytree.tree_map_only
# Each of these takes one kernel launch for a whole list, and has no public form.
copy_each, norm_each = torch._foreach_copy_, torch._foreach_norm
unscale_each = torch._amp_foreach_non_finite_check_and_unscale_


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides offstep's own kernels from any dispatch mode that the model has set, such as the one
    that selective checkpointing records with."""
    with torch.no_grad(), without_subclass_hooks(), _python_dispatch._disable_current_modes():
        yield


def is_lazy(tensor: Tensor) -> bool:
    """Lazily negated and lazily zero tensors do not have their values in their memory."""
    return tensor.is_neg() or tensor._is_zerotensor()


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Only an operator's schema says which arguments it writes."""
    formal = operator._schema.arguments
    given = {argument.name: value for argument, value in zip(formal, args, strict=False)} | kwargs
    return leaves_of([given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write])


def allow_in_foreach(kind: Any) -> None:
    """torch's clip_grad_norm_ takes subclasses one by one unless they are on this list."""
    _foreach_utils._foreach_supported_types.append(kind)


class StoragelessTensor(Tensor):
    """A tensor that has only a layout. Its subclass gets every operator, in __torch_dispatch__."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def with_layout(cls, like: Tensor, device: torch.device, offset: int = 0) -> Any:
        return Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            cls, like.shape, like.stride(), offset, dtype=like.dtype, device=device
        )

    # These do not pass through __torch_dispatch__.
    data = property(Tensor.detach, lambda self, value: self.assign(value))  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
