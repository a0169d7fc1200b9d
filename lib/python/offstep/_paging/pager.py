"""offstep.page."""

import types
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from offstep._options import flag, size_in_bytes
from offstep._paging import moving
from offstep._paging.activations import ActivationStore
from offstep._paging.forward import AroundForward, unwrap
from offstep._paging.store import WeightStore
from offstep._paging.tensor import paged_weight_of
from offstep._torch import cuda
from offstep._torch.autograd import outside_autograd
from offstep._torch.modules import CONVERT, convert

# Optimizers, which may be older than the pager, and their methods that take the model.
_followers: weakref.WeakKeyDictionary[Any, Callable[[Any, nn.Module], None]] = (
    weakref.WeakKeyDictionary()
)
_paged_models: weakref.WeakKeyDictionary[nn.Module, "weakref.ref[Pager]"] = (
    weakref.WeakKeyDictionary()
)
_converters: weakref.WeakSet[Any] = weakref.WeakSet()


def has_pager(model: nn.Module) -> bool:
    """Whether any part of it is paged, or will be again when it moves back to its device."""
    methods = (vars(module).get(CONVERT) for module in model.modules())
    return any(getattr(method, "__func__", None) in _converters for method in methods)


def call_before_paging(method: Any) -> None:
    _followers[method.__self__] = method.__func__


def is_any_of_a_paged_model(params: Iterable[Tensor]) -> bool:
    ids = {id(param) for model in _paged_models for param in model.parameters()}
    return any(paged_weight_of(param) or id(param) in ids for param in params)


def pagers_of(params: Iterable[Tensor]) -> list["Pager"]:
    """Those of the models that have any of these parameters."""
    ids, found = set(map(id, params)), list(_paged_models.items())
    pagers = (pager() for model, pager in found if not ids.isdisjoint(map(id, model.parameters())))
    return list(filter(None, pagers))


class Pager:
    """Keeps a model's weights in host memory. offstep.page makes one."""

    def __init__(self, model: nn.Module, store: WeightStore, parks_activations: bool) -> None:
        self._model, self._store = weakref.ref(model), store
        self._activations = (
            ActivationStore(store.device, store.number) if parks_activations else None
        )
        self._forward = AroundForward(store, self._activations)
        self._hooks: list[Any] = []
        self._is_closed = False
        self._open(model)

    def release(self) -> None:
        """Frees all the device memory that paging holds. The next use fetches again."""
        if self._activations:
            self._activations.let_go()
        self._store.drop_buffer()
        cuda.return_cached_memory(self._store.number)

    def stats(self) -> dict[str, Any]:
        """docs/paging.md describes the keys."""
        native = self._store.native.stats()
        keys = "host_bytes pinned_bytes device_bytes peak_device_bytes bytes_to_device misses"
        stats = {key: getattr(native, key) for key in (*keys.split(), "waited_seconds")}
        return stats | {
            "activation_bytes": self._activations.host_bytes() if self._activations else 0
        }

    def _total_waited_seconds(self) -> float:
        return float(self._store.native.stats().total_waited_seconds)

    def close(self) -> None:
        """Leaves an ordinary model on the CPU."""
        if (model := self._model()) is not None and not self._is_closed:
            self._stop(model)
            unwrap(model)
            vars(model).pop(CONVERT, None)
            while self._hooks:
                self._hooks.pop().remove()
            _paged_models.pop(model, None)
            self._is_closed = True

    def _open(self, model: nn.Module) -> None:
        def _apply(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
            return self._convert(module, fn, recurse)

        try:
            self._start(model)
            self._hooks += moving.hook_state_dicts(model)
            self._forward.install(model)
            _converters.add(_apply)
            vars(model)[CONVERT] = types.MethodType(_apply, model)
            _paged_models[model] = weakref.ref(self)
        except BaseException:
            self.close()
            raise

    def _start(self, model: nn.Module) -> None:
        store = self._store
        with outside_autograd():
            moving.page_weights(model, store)
            moving.move_the_rest(model, store.device)
        store.take_buffer()
        if refused := store.native.stats().unpinnable_bytes:
            warnings.warn(
                f"offstep: cannot pin {refused / 1e9:.3g} GB of the paged weights, as happens "
                "under WSL2 and in some containers. Those go through a small pinned buffer, which "
                "is slower",
                RuntimeWarning,
                stacklevel=5,
            )

    def _stop(self, model: nn.Module) -> None:
        with outside_autograd():
            moving.unpage_weights(model)
            convert(model, Tensor.cpu)
        self.release()

    def _convert(self, model: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool) -> Any:
        """Stands in for the method behind to(), cpu() and cuda(). Trainers move a model to the CPU
        between runs, and it must not then come back whole."""
        device = self._store.device
        is_paged = any(map(paged_weight_of, model.parameters()))
        here = device if is_paged else torch.device("cpu")
        target = fn(torch.empty(0, device=here)).device
        if target != here:
            if target.type == "cuda" and target != device:
                raise ValueError(
                    f"offstep: this model is paged to {device}, so it cannot move to {target}. "
                    "Give that device to offstep.page"
                )
            if is_paged:
                self._stop(model)
            elif target == device:
                moving.require_pageable(model, self._store.given_bytes)
                self._start(model)
        convert(model, fn, recurse)
        self._store.fit_buffer()  # to weights of another type
        return model


def _device_for(device: Any) -> torch.device:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise ValueError(
            f'offstep: the device to page to must be a CUDA GPU or "cpu", not {device!r}'
        )
    if found.type == "cpu":
        return torch.device("cpu")
    if (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"offstep: cannot page to {found}, since PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    return cuda.current_device() if found.index is None else found


def page(
    model: nn.Module,
    device: str | int | torch.device = "cuda",
    *,
    gpu_bytes: int | None = None,
    activations: bool = False,
) -> Pager:
    """Use this in place of model.cuda(). The weights stay in host memory, and each is on the device
    only around its uses. The model keeps its pager alive.

    Args:
        gpu_bytes: The most device memory for paged weights. The default keeps the link busy, and
            whatever more fits stays on the device.
        activations: Keep the tensors that are saved for backward in host memory too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"offstep: model must be a torch.nn.Module, not {type(model).__name__}")
    given_bytes = None if gpu_bytes is None else size_in_bytes("gpu_bytes", gpu_bytes)
    parks, target = flag("activations", activations), _device_for(device)
    if has_pager(model):
        raise ValueError("offstep: this model is paged already. Call close() on its pager first")
    moving.require_pageable(model, given_bytes)
    moving.require_unheld(model)
    for optimizer, method in list(_followers.items()):
        method(optimizer, model)
    return Pager(model, WeightStore(target, given_bytes), parks)
