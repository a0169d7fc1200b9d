"""What offstep needs to know about a backward that is running, which PyTorch does not publish."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

# A hook is not told which backward called it. This number tells them apart; outside one it is -1.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """There is no public hook for this; DDP and FSDP use the same queue. If backward raises, the
    callback is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_of_outer_backward() -> Any:
    """Reentrant checkpointing nests one backward in another. When the inner one ends, this gives a
    node that the outer one has yet to run; otherwise it gives None."""
    outer = torch._C._current_autograd_node()
    return next((node for node, _ in outer.next_functions if node), None) if outer else None


def at_end_of_outermost_backward(callback: Callable[[], None]) -> None:
    def ended() -> None:
        if (node := next_node_of_outer_backward()) is None:
            return callback()

        def resume(*_: Any) -> None:
            handle.remove()
            at_end_of_backward(ended)

        handle = node.register_prehook(resume)

    at_end_of_backward(ended)


def saving_with(pack: Callable[[Tensor], Callable[[], Tensor]], action: Callable[[], Any]) -> Any:
    """Runs the action under hooks on saved tensors, where `pack` gives the function that unpacks.
    A Ctrl-C could keep the public context manager from removing them."""
    hooks: Any = torch._C._autograd
    done: list[None] = []  # no Python runs between either call and its entry here

    def pop() -> None:
        if len(done) == 1:
            done.extend(starmap(hooks._pop_saved_tensors_default_hooks, [()]))

    try:
        done.extend(starmap(hooks._push_saved_tensors_default_hooks, [(pack, _unpack)]))
        return action()
    finally:
        try:
            pop()
        except BaseException:
            pop()
            raise


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def current_saved_tensor_hooks() -> Any:
    """The innermost pair, which is the only one that runs, or None. Older versions cannot tell."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top(False) if top else None


def is_last_gradient_hook(param: Tensor, handle: RemovableHandle) -> bool:
    """Whether it is the last to run. A handle does not notice if converting a model drops it."""
    return handle.id == next(reversed(param._post_accumulate_grad_hooks or ()), None)


def gradient_hooks(param: Tensor) -> list[Any]:
    """Those that run before a gradient is added to `.grad`, and after."""
    before, after = param._backward_hooks or {}, param._post_accumulate_grad_hooks or {}
    return [*before.values(), *after.values()]


def reconnect_gradient_hooks(param: Tensor) -> None:
    """swap_tensors leaves the hooks listed, but autograd no longer calls them. Not in backward."""
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
    if param._backward_hooks:
        param._backward_hooks = param._backward_hooks


def compiled_node_classes() -> dict[type, bool]:
    """Each compiled graph has a class of autograd node, known only by its name. The value says
    whether it comes from make_graphed_callables, and not from torch.compile."""
    names = {"CompiledFunctionBackward": False, "GraphedBackward": True}
    return {x: names[x.__name__] for x in BackwardCFunction.__subclasses__() if x.__name__ in names}


def edit_count(tensor: Tensor) -> int:
    """PyTorch counts in-place edits, but publishes only the way to raise the count."""
    return 0 if tensor.is_inference() else int(tensor._version)


def mark_written(params: list[Tensor]) -> None:
    """Makes autograd refuse a graph that saved these weights before the step."""
    for some in [params] if _TAKES_LISTS else params:
        torch.autograd.graph.increment_version(some)  # type: ignore[arg-type]


_TAKES_LISTS = torch.__version__ >= "2.5"


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield
