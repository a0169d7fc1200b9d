"""The options of attach() and install()."""

import contextlib
import dataclasses
import warnings
from typing import Any

from offstep._native.engine import Engine
from offstep._options import DROP_IN_OPTIONS, Options, TrainerOptions


def warn_of_changes(old: dict[str, Any], new: dict[str, Any]) -> None:
    for name, value in old.items():
        if new.get(name, value) != value:
            warnings.warn(
                f"offstep: {name}={new[name]!r}, from attach(), install() or the launcher, "
                f"replaces {name}={value!r}. Set it in one place only",
                stacklevel=2,
            )


class Settings:
    """What the user gave to attach() or install(), checked."""

    def __init__(self, given: dict[str, Any], takes_all: bool) -> None:
        """With `takes_all`, an optimizer that cannot be taken over is an error."""
        if unknown := [name for name in given if name not in DROP_IN_OPTIONS]:
            raise TypeError(
                f"offstep: there is no option {unknown[0]!r}, only {', '.join(DROP_IN_OPTIONS)}. "
                "Hyperparameters come from the trainer's own optimizer"
            )
        self.given, self.takes_all = given, takes_all
        own = TrainerOptions(**TrainerOptions.among(given))
        self.seed, self.shard, self.overlap_forward = own.seed, own.shard, own.overlap_forward
        self.page, self.page_activations = own.page or own.page_activations, own.page_activations
        self.any_optimizer = own.any_optimizer or takes_all
        self.options = self.over(Options())
        with contextlib.closing(Engine(self.options.native_config())) as engine:
            engine.start()  # which checks their ranges

    def over(self, options: Options) -> Options:
        return dataclasses.replace(options, **Options.among(self.given))

    def then(self, later: "Settings") -> "Settings":
        """Both together. Where they differ, the later holds."""
        if later is self:
            return self
        warn_of_changes(self.given, later.given)
        return Settings(self.given | later.given, self.takes_all or later.takes_all)
