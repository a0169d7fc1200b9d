"""What a paged parameter is, and every view of one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offstep._paging import host_memory
from offstep._paging.casts import lazy_cast
from offstep._paging.store import SMALL_ELEMENTS, Layout, PagedWeight, WeightStore
from offstep._torch.autograd import outside_autograd
from offstep._torch.distributed import finish_collective
from offstep._torch.identity import become, mark_as_parameter, set_data
from offstep._torch.proxy import ProxyTensor, calling_module
from offstep._torch.tensors import is_autocasting, map_leaves, never_traced, writes_arguments

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_OWN_ATTRIBUTES = ("backing", "paged_layout")
# These ask for a weight's address only to find ties or to check alignment, and get the host's.
_COMPARING_ADDRESSES = (
    "peft.tuners.tuners_utils",
    "transformers.trainer",
    "transformers.modeling_utils",
    "transformers.integrations.moe",
    "accelerate.utils.modeling",
)


class PagedTensor(ProxyTensor):
    """Has no memory. An operator that reads it runs on the pager's buffer, and autograd saves the
    proxy, so backward fetches the weight again. One that writes it runs on a copy."""

    backing: PagedWeight

    @functools.cached_property
    def paged_layout(self) -> Layout:
        return Layout(self)

    @classmethod
    @never_traced
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = _handlers.get(id(func)) or _handlers.setdefault(id(func), _handler_for(func))
        return handler(func, args, kwargs or {})

    def _alias(self) -> PagedTensor:
        made: PagedTensor = PagedTensor(self.backing, self, self.device, int(self.storage_offset()))
        return made

    def assign(self, value: Tensor) -> None:
        """As in torch, views that were taken earlier keep the old values."""
        if not isinstance(value, Tensor):
            raise TypeError(f"offstep: .data must be a tensor, not {type(value).__name__}")
        store = self.backing.owner
        with outside_autograd():
            if not isinstance(value, PagedTensor):
                if value.device != store.device or value.numel() < SMALL_ELEMENTS:
                    return stop_paging(self, value.detach())
                value = copied_into(store, self.backing.name, value)
            if not _is_same_view(self, value):
                set_data(self, value)
                self.backing, self.paged_layout = value.backing, value.paged_layout

    data = property(_alias, assign)  # type: ignore[assignment]

    def data_ptr(self) -> int:
        if calling_module() not in _COMPARING_ADDRESSES:
            raise RuntimeError(self.backing.memory_message)
        return self.backing.host.data_ptr() + int(self.storage_offset()) * self.itemsize

    def on_host(self, edits: bool = False) -> Tensor:
        return self.within(self.backing.on_host(edits))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<{self.backing.name}, paged to {self.device} by offstep: {self.on_host()!r}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not isinstance(self, nn.Parameter):
            return self.clone()
        with outside_autograd():
            made = copied_into(self.backing.owner, self.backing.name, self.on_host())
        mark_as_parameter(made, True)
        return made.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is loaded as an ordinary tensor, on the CPU."""
        values = lent_view(self)
        is_parameter = isinstance(self, nn.Parameter)
        return (nn.Parameter(values, self.requires_grad) if is_parameter else values).__reduce_ex__(
            protocol
        )


def _is_same_view(first: PagedTensor, second: PagedTensor) -> bool:
    facts = [(x.backing, x.dtype, x.shape, x.stride(), x.storage_offset()) for x in (first, second)]
    return facts[0] == facts[1]


def paged_weight_of(tensor: Any) -> PagedWeight | None:
    return tensor.backing if type(tensor) is PagedTensor else None


def has_other_views(param: Tensor) -> bool:
    """Each holds the weight, as do the parameter and the call that counts."""
    paged: Any = param
    return sys.getrefcount(paged.backing) > 2 + len(paged.backing.binders)


def lent_view(tensor: PagedTensor) -> Tensor:
    with outside_autograd():
        return tensor.within(tensor.backing.lend()).detach()


def copied_into(store: WeightStore, name: str, values: Tensor) -> PagedTensor:
    """A new paged weight, in the same order of elements."""
    like = torch.empty_like(values, device="meta", requires_grad=False)
    host = host_memory.allocate(like.numel(), like.dtype)
    host.as_strided(like.shape, like.stride()).copy_(values)
    made: PagedTensor = PagedTensor(PagedWeight(store, name, host), like, store.device)
    return made


def start_paging(param: Tensor, paged: PagedTensor) -> None:
    become(param, paged, PagedTensor, _OWN_ATTRIBUTES)


def stop_paging(tensor: Tensor, values: Tensor) -> None:
    kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
    become(tensor, values, kind, _OWN_ATTRIBUTES)


# ---- Operators ----


def _on_copies(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return ProxyTensor.__torch_dispatch__(func, (), args, kwargs)


def _paged_among(values: Any) -> list[PagedTensor]:
    found = []
    for value in values:
        if type(value) is PagedTensor:
            found.append(value)
        elif type(value) is list:
            found += _paged_among(value)
    return found


def _replaced(values: Any, plain: dict[int, Tensor]) -> list[Any]:
    return [_replaced(x, plain) if type(x) is list else plain.get(id(x), x) for x in values]


def _read(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    proxies = _paged_among((*args, *kwargs.values()) if kwargs else args)
    weights = [proxy.backing for proxy in proxies]
    store = weights[0].owner
    for weight in weights:
        if weight.owner is not store or not weight.is_paged:
            return _on_copies(func, args, kwargs)

    def run(addresses: Any) -> Any:
        plain = {id(x): store.view(x.paged_layout, addresses[i]) for i, x in enumerate(proxies)}
        named = kwargs and dict(zip(kwargs, _replaced(kwargs.values(), plain), strict=True))
        result = func(*_replaced(args, plain), **named)
        if type(result) is Tensor:
            return store.outside_buffer(result)
        return result if result is None else map_leaves(Tensor, store.outside_buffer, result)

    return store.use(weights, run)


def _join(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result is as large as the weights, so it matters little if those do not fit at once."""
    weights = [proxy.backing for proxy in _paged_among(args)]
    return (_read if weights[0].owner.can_hold(weights) else _on_copies)(func, args, kwargs)


def _plain_view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every product with a weight takes several of these, so their layouts are kept."""
    if torch.is_inference_mode_enabled():
        return _on_copies(func, args, kwargs)
    source, weight = args[0], args[0].backing
    views = source.paged_layout.views
    if (layout := views.get(id(func))) is None:
        layout = views[id(func)] = Layout(func(source.within(weight.stand_in())))
    made: Any = PagedTensor(weight, layout, weight.owner.device, layout.offset)
    made.paged_layout = layout
    return made


def _make_like(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Needs no values, and so no fetch."""
    source = args[0]
    if type(source) is not PagedTensor or len(_paged_among(args)) > 1:
        return _read(func, args, kwargs)
    like = source.within(source.backing.stand_in())
    return func(like, *args[1:], **kwargs | {"device": kwargs.get("device") or source.device})


def _convert(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = args[0]
    device, dtype = kwargs.get("device") or source.device, kwargs.get("dtype") or source.dtype
    if device.type == "cpu" != source.device.type:
        return func(source.on_host(), **kwargs)
    keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    is_cast = device == source.device and dtype != source.dtype and keeps_layout
    is_watched = source.backing.is_paged and not source.backing.is_lent()
    if is_cast and is_watched and is_autocasting(device.type):
        return lazy_cast(source, dtype, functools.partial(_read, func, (source.data,), kwargs))
    return _read(func, args, kwargs)


def _copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Loading and saving never pass through the device."""
    target, source = args[:2]
    if type(target) is not PagedTensor:
        if type(target) is Tensor and target.is_cpu:
            return func(target, source.on_host())
        return _read(func, args, kwargs)
    if isinstance(source, ProxyTensor):
        source = source.on_host() if type(source) is PagedTensor else source.loaded()
    elif target.backing.is_mapped:
        return _on_copies(func, args, kwargs)
    with target.backing.owner.turn:
        func(target.on_host(edits=True), source)
    return target


def _broadcast(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DistributedDataParallel starts by giving every rank the weights of rank 0."""
    copies = [x.clone() for x in args[0]]
    _, work = func(copies, *args[1:], **kwargs)
    if work is not None:
        finish_collective(work)
    for tensor, values in zip(args[0], copies, strict=True):
        tensor.copy_(values)
    return args[0], work


_BY_NAME: dict[str, Handler] = {
    "aten::t": _plain_view,
    "aten::detach": _plain_view,
    "aten::alias": _plain_view,
    "aten::_to_copy": _convert,
    "aten::copy_": _copy,
    "aten::cat": _join,
    "aten::stack": _join,
    "c10d::broadcast_": _broadcast,
    **{
        f"aten::{name}": _make_like
        for kind in ("empty", "zeros", "ones", "full")
        for name in (f"{kind}_like", f"new_{kind}")
    },
    "aten::new_empty_strided": _make_like,
}


_handlers: dict[int, Handler] = {}  # by id, since an operator is slow to hash
_operators: list[Any] = []  # kept, so that no other gets one of those ids


def _handler_for(func: Any) -> Handler:
    _operators.append(func)
    name = func.name()
    if name in _BY_NAME:
        return _BY_NAME[name]
    # as_strided's offset would count from the buffer's start. A list is taken one tensor at a time.
    needs_copies = name.startswith(("aten::as_strided", "aten::_foreach_", "c10d::"))
    return _on_copies if needs_copies or func.is_view or writes_arguments(func) else _read
