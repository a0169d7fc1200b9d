"""A tensor whose values are kept elsewhere, in another form, and fetched for each operator."""

from __future__ import annotations

import sys
from typing import Any, Protocol

import torch
from torch import Tensor

from offstep._torch.tensors import leaves_of, map_leaves, written_by

_COMPILER = ("torch._subclasses.", "torch._dynamo.", "torch._functorch.", "torch._inductor.")


def calling_module() -> str:
    """The module that called the function which calls this."""
    return str(sys._getframe(2).f_globals.get("__name__", ""))


class Backing(Protocol):
    """Keeps the values of a proxy and of all its views."""

    @property
    def memory_message(self) -> str:
        """For code that asks for the proxy's memory."""

    def stand_in(self) -> Tensor:
        """A flat meta tensor like the one that load() returns."""

    def load(self) -> Tensor: ...

    def store(self, values: Tensor) -> None: ...

    def refusal(self, operation: object) -> RuntimeError: ...


def _forbid_writing(tensor: Tensor, _: str) -> None:
    """The most that PyTorch 2.10 and earlier can do."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]


_forbid_memory = getattr(torch._C, "_set_storage_access_error_msg", _forbid_writing)


class ProxyTensor(Tensor):
    """Has a layout and no memory. A view of it is another proxy. Any other operator runs on a copy
    of the values, which is stored again if the operator wrote to it."""

    backing: Any

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, backing: Backing, like: Any, device: torch.device, offset: int = 0) -> Any:
        made: Any = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            cls, like.shape, like.stride(), offset, dtype=like.dtype, device=device
        )
        made.backing = backing
        # Otherwise C++ code that does not use the dispatcher would follow a null pointer.
        _forbid_memory(made, backing.memory_message)
        return made

    def within(self, whole: Tensor) -> Tensor:
        return whole.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def loaded(self) -> Tensor:
        return self.within(self.backing.load())

    def assign(self, value: Tensor) -> None:
        self.copy_(value)

    # These do not pass through __torch_dispatch__.
    data = property(Tensor.detach, lambda self, value: self.assign(value))  # type: ignore[assignment]

    def data_ptr(self) -> int:
        raise RuntimeError(self.backing.memory_message)

    def untyped_storage(self) -> torch.UntypedStorage:
        """The compiler asks for that of every parameter's gradient, only to tell them apart."""
        if not calling_module().startswith(_COMPILER):
            raise RuntimeError(self.backing.memory_message)
        storage: torch.UntypedStorage = self.backing.stand_in().untyped_storage()
        return storage

    def tolist(self) -> Any:
        return self.loaded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.loaded().numpy(force=force)
        array.flags.writeable = False  # it is a copy, so an edit would be lost
        return array

    def is_shared(self) -> bool:
        return self.is_cuda

    def __format__(self, specification: str) -> str:
        return format(self.loaded(), specification) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        proxies = [x for x in leaves_of((args, kwargs)) if isinstance(x, ProxyTensor)]
        # A collective writes later, and does not say where. set_() would share the copy.
        if torch.Tag.inplace_view in func.tags or func.namespace == "c10d":
            raise proxies[0].backing.refusal(func)
        if func.is_view and isinstance(args[0], ProxyTensor):
            return _view(func, args, kwargs)
        if _is_for_each(func, args):  # so that only one copy exists at a time
            each = [
                [x[i : i + 1] if isinstance(x, list) else x for x in args]
                for i in range(len(args[0]))
            ]
            results = [func(*one, **kwargs) for one in each]
            return None if results[0] is None else [result[0] for result in results]

        values = {backing: backing.load() for backing in {proxy.backing for proxy in proxies}}
        plain = {id(proxy): proxy.within(values[proxy.backing]) for proxy in proxies}
        plain_args, plain_kwargs = map_leaves(ProxyTensor, lambda x: plain[id(x)], (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        written = [x for x in written_by(func, args, kwargs) if isinstance(x, ProxyTensor)]
        for proxy in written:
            if proxy.shape != plain[id(proxy)].shape:
                raise proxy.backing.refusal(f"resizing by {func}")
        for backing in {proxy.backing for proxy in written}:
            backing.store(values[backing])
        originals = {id(plain[id(proxy)]): proxy for proxy in proxies}
        return map_leaves(Tensor, lambda x: originals.get(id(x), x), result)


def _view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Under inference_mode, operators such as to() and reshape() come here whole.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    source = args[0]
    views = func(source.within(source.backing.stand_in()), *args[1:], **kwargs)
    if any(view.is_neg() or view.is_conj() for view in leaves_of(views)):
        raise source.backing.refusal(func)

    def proxy(view: Tensor) -> Tensor:
        made: Tensor = type(source)(source.backing, view, source.device, view.storage_offset())
        return made

    with torch.inference_mode(source.is_inference()):
        return map_leaves(Tensor, proxy, views)


def _is_for_each(func: Any, args: tuple[Any, ...]) -> bool:
    """Whether the operator treats each of several positions in its lists alike."""
    shared = (x for x in args if isinstance(x, Tensor))
    is_named_so = func.__name__.startswith(("_foreach_", "_fused_adam", "_fused_sgd"))
    return is_named_so and len(args[0]) > 1 and all(x.numel() == 1 for x in shared)
