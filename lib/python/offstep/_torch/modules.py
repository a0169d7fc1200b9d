"""What a module holds, and how it runs."""

from typing import Any

from torch import nn

CONVERT = "_apply"  # the method that convert() calls


def own_parameters(module: nn.Module) -> Any:
    """parameters(recurse=False) drops repeats, and is too slow for a hook on every module."""
    return getattr(module, "_parameters", {}).values()


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Unlike an attribute, an entry here may be set to a tensor that is no parameter."""
    return module._parameters


def convert(module: nn.Module, function: Any, recurse: bool = True) -> Any:
    """What to(), cpu() and cuda() do, leaving out any method that this one module was given."""
    return type(module)._apply(module, function, *[recurse] * (not recurse))


def add_state_dict_hook(module: nn.Module, hook: Any) -> Any:
    """The public way is newer than PyTorch 2.4."""
    return module._register_state_dict_hook(hook)


def compiled_call_name(module: nn.Module) -> str:
    """The attribute through which its compiled code runs, if it has any."""
    if "_orig_mod" in module._modules:
        return "forward"
    return "" if module._compiled_call_impl is None else "_compiled_call_impl"


def runs_as_one(module: nn.Module) -> bool:
    """Whether it is compiled or graphed, and so reads all its weights on entry. Nothing public
    says so."""
    is_graphed = getattr(vars(module).get("forward"), "__module__", None) == "torch.cuda.graphs"
    return is_graphed or hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
