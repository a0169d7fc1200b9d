"""The public optimizer for any class."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from offstep._classes.groups import Classes, known_class
from offstep._classes.wrapped import keywords_of, settings_of
from offstep._optim.base import HostOptimizer
from offstep._options import Options, TrainerOptions
from offstep._params.index import CLASS, is_external
from offstep._state.hyperparameters import class_name

# A class that also has one of these gets it only through optimizer_kwargs. An option that offstep
# gains later is not added here, so that it never takes a keyword away from a class.
_CONTESTED = frozenset({
    "master_weights", "moments", "max_grad_norm", "skip_nonfinite", "offload_gradients",
    "step_in_backward", "clipping", "gpu_gradient_bytes", "transfer", "process_group",
    "reduce_gradients", "threads", "bucket_bytes", "seed", "ema_decay",
})  # fmt: skip
OUR_KEYWORDS = frozenset({*Options.__dataclass_fields__, "process_group", "seed"})


def as_groups(params: Iterable[Any]) -> list[dict[str, Any]]:
    """Whose parameters can be read twice. torch finds whatever else is wrong."""
    if isinstance(params, torch.Tensor | set):
        raise TypeError(
            f"offstep: params must be a sequence of tensors or dicts, not a {type(params).__name__}"
        )
    listed = list(params)
    groups = listed if not listed or isinstance(listed[0], dict) else [{"params": listed}]
    for group in groups:
        if isinstance(group, dict) and not isinstance(group["params"], torch.Tensor | set):
            group["params"] = list(group["params"])
    return groups


def _tensors_of(group: dict[str, Any]) -> list[Any]:
    given = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
    return [item[-1] if isinstance(item, tuple) else item for item in given]  # which may be named


def _split(
    kind: type, options: dict[str, Any], given: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """offstep's keywords, and the class's."""
    if not isinstance(given := {} if given is None else given, Mapping):
        raise TypeError(f"offstep: optimizer_kwargs must be a dict, not {type(given).__name__}")
    named = keywords_of(kind)
    for name in sorted(options.keys() & named & _CONTESTED - given.keys()):
        raise ValueError(
            f"offstep: both offstep and {class_name(kind)} take {name}. Give the class's own in "
            f"optimizer_kwargs, as in optimizer_kwargs={{{name!r}: None}}. The keyword is then "
            "offstep's"
        )
    ours = {
        k: v
        for k, v in options.items()
        if k in OUR_KEYWORDS and (k in _CONTESTED or k not in named)
    }
    theirs = {key: value for key, value in options.items() if key not in ours}
    for name in sorted(theirs.keys() & given.keys()):
        raise TypeError(f"offstep: {name} is given both as a keyword and in optimizer_kwargs")
    for name in sorted(theirs.keys() - named):
        raise TypeError(
            f"offstep: neither offstep nor {class_name(kind)} has an option {name!r}. If the class "
            "takes it through **kwargs, give it in optimizer_kwargs"
        )
    return ours, {**theirs, **given}


class Offloaded(HostOptimizer):
    """Any optimizer class, with its state in host memory.

    Groups of AdamW or Adam take offstep.AdamW's step on the CPU. Any other class runs its own
    step() on the parameters' device, a few tensors at a time, in fp32. A class that needs all its
    tensors at once is refused.

    Args:
        params: As in torch. A group may have an "optimizer_class" of its own, and then takes that
            class's defaults, and none of the keywords below that go to the outer class.
        optimizer_class: A subclass of torch.optim.Optimizer.
        optimizer_kwargs: Options for the class, for those whose names offstep has too.
        options: offstep.AdamW's own, from master_weights on, which hold for all groups. Every other
            keyword goes to the class.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: type[torch.optim.Optimizer],
        *,
        optimizer_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        kind = known_class(optimizer_class)
        ours, theirs = _split(kind, options, optimizer_kwargs)
        process_group, seed = ours.pop("process_group", None), ours.pop("seed", 0)
        checked, _ = Options(**ours), TrainerOptions(seed=seed)
        groups = as_groups(params)
        outer = [x for x in groups if isinstance(x, dict) and CLASS not in x]
        first: dict[str, Any] = outer[0] if outer else {"params": []}
        self._classes = Classes()
        self._classes.outer_options = theirs
        made = self._classes.construct(kind, _tensors_of(first), theirs, settings_of(first))
        defaults = made.defaults
        self._set_up(groups, defaults | ({"seed": seed} if seed else {}), checked, process_group)
        if checked.moments and all(map(is_external, self.param_groups)):
            warnings.warn(
                "offstep: moments has no effect, since no group has AdamW as its class",
                stacklevel=2,
            )

    def step(self, closure: Callable[[], Any] | None = None, **arguments: Any) -> Any:
        """Calls the closure once, and returns its result. Keywords go to the classes' step()."""
        return self._step(closure, arguments=arguments)

    def __getattr__(self, name: str) -> Any:
        """A class's public attributes can be read and set, as on an instance of it."""
        for wrapped in self._classes.holding(name) if self._classes else ():
            return wrapped.shared.attributes[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        classes = vars(self).get("_classes")
        if classes and classes.holding(name) and not hasattr(type(self), name):
            classes.set_attribute(name, value)
        else:
            super().__setattr__(name, value)
