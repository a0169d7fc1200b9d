"""Runs a class's constructor on small stand-ins for one group's parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._classes import trial
from offstep._classes.nested import are_alike, cloned
from offstep._classes.wrapped import (
    Unfit,
    making_optimizer,
    require_self_contained,
    settings_of,
    stand_in,
)
from offstep._state.hyperparameters import class_name
from offstep._torch.optim import has_step_hooks, own_attributes


class Made(NamedTuple):
    instance: Any
    defaults: dict[str, Any]  # for a group that says nothing
    settings: dict[str, Any]  # of this group
    makes_state: bool


def device_of(params: list[Tensor]) -> torch.device:
    return next((param.device for param in params if param.is_cuda), torch.device("cpu"))


def small_stand_in(param: Tensor, extra: int = 0) -> Tensor:
    shape = trial.small_shape(param, extra)
    weights = torch.zeros(shape, dtype=torch.float32, device=device_of([param]))
    return stand_in(param, weights, None)


def _made(kind: type, samples: list[Tensor], options: Any, keys: dict[str, Any]) -> Made:
    with making_optimizer():
        instance = kind([{**cloned(keys), "params": samples}] if keys else samples, **options)
    (group, *others) = instance.param_groups
    if others:
        raise Unfit(kind, "regroups the parameters that it is given")
    defaults = instance.defaults | ({} if keys else settings_of(group))
    makes_state = any(instance.state.get(sample) for sample in samples)
    return Made(instance, defaults, defaults | settings_of(group), makes_state)


def _made_in_either_form(kind: type, samples: list[Tensor], options: Any, keys: Any) -> Made:
    """Some constructors take only groups, and some only tensors."""
    try:
        return _made(kind, samples, options, keys)
    except ValueError:  # it has read the group, and objects to what is in it
        raise
    except Exception as error:
        try:
            made = _made(kind, samples, options, {})
        except Exception:
            raise error from None
        return made._replace(settings=made.settings | keys)


def _refusal(kind: type, params: list[Tensor], options: Any, keys: Any) -> tuple[str, str]:
    """What the constructor has objected to, and the remedy."""

    def takes(param: Tensor) -> bool:
        try:
            return bool(_made_in_either_form(kind, [small_stand_in(param)], options, keys))
        except Exception:
            return False

    if not takes(torch.empty(0, 0, device="cpu")):
        return "its options", ""
    shapes = " or ".join(str(tuple(param.shape)) for param in params if not takes(param))
    remedy = '. Put such parameters in a group with "optimizer_class": torch.optim.AdamW'
    return (f"a parameter of shape {shapes}", remedy) if shapes else ("its parameters", "")


def construct(kind: type, params: list[Any], options: dict[str, Any], keys: dict[str, Any]) -> Made:
    """`options` are the constructor's keywords, and `keys` what the user has put in the group."""
    by_ndim = {param.ndim: param for param in params if isinstance(param, Tensor)}
    models = list(by_ndim.values()) or [torch.empty(0, 0, device="cpu")]
    try:
        made = _made_in_either_form(kind, list(map(small_stand_in, models)), options, keys)
        larger = [small_stand_in(param, extra) for extra in (1, 2) for param in models]
        other = _made_in_either_form(kind, larger, options, keys)
    except (Unfit, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        subject, remedy = _refusal(kind, models, options, keys)
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"offstep: {class_name(kind)} refuses {subject} ({error!r}, on small stand-ins){remedy}"
        ) from error
    if has_step_hooks(made.instance):
        raise Unfit(kind, "registers hooks of its own around its step")
    require_self_contained(made.instance)
    first, second = ((x.settings, own_attributes(x.instance)) for x in (made, other))
    if not are_alike(first, second):
        raise Unfit(kind, "derives options from the number or the shapes of its parameters")
    return made
