"""The unwritten agreements between optimizers and GradScaler, schedulers and checkpoint helpers."""

import inspect
import traceback
import types
import weakref
from typing import Any


def set_unscales_in_step(optimizer_or_class: Any, unscales: bool) -> None:
    """If it is set, GradScaler leaves unscaling and skipping to step()."""
    optimizer_or_class._step_supports_amp_scaling = unscales


def change_class(optimizer: Any, kind: Any) -> None:
    """Keeps step hooks and schedulers working, though both have wrapped the old class's step()."""
    optimizer.__class__ = kind
    optimizer._patch_step_function()
    if vars(optimizer).pop("step", None):
        reference: Any = weakref.ref(optimizer)

        def step(self: Any, *arguments: Any, **options: Any) -> Any:
            self._opt_called = True
            return kind.step(reference(), *arguments, **options)

        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        optimizer.step = types.MethodType(step, weakref.proxy(optimizer))


def load_hooks(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """The hooks that go before and after load_state_dict, which only torch's own version runs."""
    return (
        list(optimizer._optimizer_load_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_load_state_dict_post_hooks.values()),
    )


def _is_called_by(module: str) -> bool:
    stack = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == module for frame, _ in stack)


def called_by_checkpoint_helper() -> bool:
    """torch.distributed.checkpoint steps an optimizer to see its state, and does not say so."""
    return _is_called_by("torch.distributed.checkpoint.state_dict")


def called_by_torchs_clip() -> bool:
    """It makes a new tensor for its factor, and does not edit it while it scales the gradients."""
    return _is_called_by("torch.nn.utils.clip_grad")


def own_attributes(optimizer: Any) -> dict[str, Any]:
    """What its class has put on an optimizer, as opposed to its base, a scheduler or a scaler."""
    others = ("defaults", "state", "param_groups", "step", "grad_scale", "found_inf", "_opt_called")
    prefixes = ("_optimizer_", "_zero_grad_profile")
    return {
        k: v for k, v in vars(optimizer).items() if k not in others and not k.startswith(prefixes)
    }


def has_step_hooks(optimizer: Any) -> bool:
    hooks = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    return any(map(vars(optimizer).get, hooks))


def step_without_hooks(optimizer: Any, arguments: dict[str, Any]) -> None:
    """Hooks that are registered for all optimizers have run already, around offstep's own step."""
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, **arguments)
