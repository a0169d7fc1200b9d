"""What a paged model does around its forward. The modules that hold its lists of blocks do it too,
since a trainer may call one of those, as for a chunked loss."""

import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from offstep._paging.activations import ActivationStore
from offstep._paging.compiled import WithPlainWeights
from offstep._paging.store import WeightStore, room_for
from offstep._paging.tensor import paged_weight_of
from offstep._torch.autograd import backward_id, current_saved_tensor_hooks
from offstep._torch.modules import compiled_call_name
from offstep._torch.tensors import never_compiled

_INNER = "_offstep_inner_forward"  # one that the module had of its own
_ACTIVE = "_offstep_is_paged"
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


@never_compiled
def refuse_compiling_a_whole_paged_model() -> None:
    raise RuntimeError(
        "offstep: a paged model cannot be compiled as a whole, since compiled code needs all its "
        "weights on the device at once. Compile each block instead, with block.compile()"
    )


def _holds_blocks(module: nn.Module) -> bool:
    return any(isinstance(x, nn.ModuleList) for x in module.modules() if x is not module)


def _compiled_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if compiled_call_name(child) else _compiled_blocks(child)


class AroundForward:
    """Is put in front of `forward`, and not in hooks: PEFT skips those, and so does a Ctrl-C."""

    def __init__(self, store: WeightStore, activations: ActivationStore | None) -> None:
        self._store, self._activations = store, activations
        self._thread = threading.local()

    def install(self, model: nn.Module) -> None:
        for module in model.modules():
            is_container = isinstance(module, nn.ModuleList | nn.ModuleDict) and module is not model
            if module is model or (_holds_blocks(module) and not is_container):
                self._wrap(module)

    def _wrap(self, module: nn.Module) -> None:
        def forward(module: nn.Module, *arguments: Any, **options: Any) -> Any:
            inner = vars(module).get(_INNER) or types.MethodType(type(module).forward, module)
            if _ACTIVE not in vars(module):
                return inner(*arguments, **options)
            if torch.compiler.is_compiling():
                refuse_compiling_a_whole_paged_model()
            return self._run(module, inner, arguments, options)

        if compiled_call_name(module) == "forward":
            return
        signature = inspect.signature(module.forward)  # which trainers read
        itself = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [itself, *signature.parameters.values()]
        vars(forward).update(__signature__=signature.replace(parameters=parameters))
        _wrappers.add(forward)
        if "forward" in vars(module):
            vars(module)[_INNER] = vars(module)["forward"]
        vars(module).update({_ACTIVE: True, "forward": types.MethodType(forward, module)})

    def _run(
        self,
        module: nn.Module,
        inner: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        if getattr(self._thread, "is_inside", False) or backward_id() >= 0:
            return inner(*arguments, **options)
        self._prepare_compiled_blocks(module)
        trains = torch.is_grad_enabled()
        parks = self._activations if trains and not current_saved_tensor_hooks() else None
        try:
            self._thread.is_inside = True
            forward = functools.partial(inner, *arguments, **options)
            return parks.during(forward) if parks else forward()
        finally:
            self._thread.is_inside = False
            if not trains:
                self._store.end_pass()

    def _prepare_compiled_blocks(self, module: nn.Module) -> None:
        for block in _compiled_blocks(module):
            name = compiled_call_name(block)
            if isinstance(call := getattr(block, name), WithPlainWeights):
                continue
            weights = list(filter(None, map(paged_weight_of, block.parameters())))
            most_bytes = max(self._store.budget_bytes(), self._store.native.stats().host_bytes // 2)
            if _holds_blocks(block) and room_for(weights) > most_bytes:
                refuse_compiling_a_whole_paged_model()
            unwrap(block)
            vars(block)[name] = WithPlainWeights(block, call)


def unwrap(model: nn.Module) -> None:
    """A wrapper that other code has wrapped in turn has to stay."""
    for module in model.modules():
        own = vars(module)
        own.pop(_ACTIVE, None)
        if getattr(own.get("forward"), "__func__", None) in _wrappers:
            del own["forward"]
            own.update({"forward": own.pop(_INNER)} if _INNER in own else {})
        if isinstance(call := own.get(name := compiled_call_name(module)), WithPlainWeights):
            own[name] = call.call
