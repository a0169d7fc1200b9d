"""What a module holds, and how it runs."""

from typing import Any

from torch import nn


def own_parameters(module: nn.Module) -> Any:
    """parameters(recurse=False) drops repeats, and is too slow for a hook on every module."""
    return getattr(module, "_parameters", {}).values()


def runs_as_one(module: nn.Module) -> bool:
    """Whether it is compiled or graphed, and so reads all its weights on entry. Nothing public
    says so."""
    is_graphed = getattr(vars(module).get("forward"), "__module__", None) == "torch.cuda.graphs"
    return is_graphed or hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
