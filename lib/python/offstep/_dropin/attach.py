"""offstep.attach."""

from typing import Any, TypeVar

from offstep._dropin import for_accelerate, for_lightning, for_transformers
from offstep._dropin.imports import is_instance, is_lightnings
from offstep._dropin.settings import Settings

Target = TypeVar("Target")


def refusal_of(target: Any) -> str | None:
    """Why offstep cannot stand in for this trainer's optimizer, whatever its class."""
    if is_lightnings(target, "trainer.trainer", "Trainer"):
        return for_lightning.refusal_of(target.strategy)
    return for_accelerate.refusal_of(getattr(target, "accelerator", target))


def attach_with(target: Any, settings: Settings) -> None:
    if isinstance(target, type):
        raise TypeError(f"offstep: attach() takes an instance of {target.__name__}, not the class")
    if is_instance(target, "transformers.trainer", "Trainer"):
        for_transformers.Trainer.attach(target, settings)
        for_accelerate.Accelerator.attach(target.accelerator, settings)
        target.accelerator._leaves_out_ddp()
    elif is_instance(target, "accelerate.accelerator", "Accelerator"):
        if target._models or target._optimizers:
            raise ValueError("offstep: call attach(accelerator) before accelerator.prepare()")
        for_accelerate.Accelerator.attach(target, settings)
    elif is_lightnings(target, "trainer.trainer", "Trainer"):
        for_lightning.Trainer.attach(target, settings)
        for_lightning.LoggerConnector.attach(target._logger_connector, settings)
        for_lightning.Strategy.attach(target.strategy, settings)
    else:
        raise TypeError(
            "offstep: attach() takes a Trainer of Transformers or Lightning, or an Accelerator, "
            f"not a {type(target).__name__}. In a loop of your own, use offstep.AdamW or Offloaded"
        )


def attach(trainer: Target, **options: Any) -> Target:
    """Makes a Transformers Trainer, an Accelerator or a Lightning Trainer step with offstep.

    Its AdamW becomes an offstep.AdamW, and any other optimizer an offstep.Offloaded, with the same
    groups and hyperparameters. Its checkpoints go through save() and load(). Returns the trainer.
    Options add to those of an earlier attach() or install(), and to the optimizer's own.

    Args:
        shard: On several ranks, leave out DistributedDataParallel, and run ZeRO-2.
        overlap_forward: Call AdamW.overlap_forward on the model.
        options: offstep.AdamW's own, other than `process_group` and `reduce_gradients`.
    """
    if (settings := Settings(options, takes_all=True)).page:
        raise ValueError(
            "offstep: attach() cannot page, since a trainer may have moved its model already. Call "
            "offstep.page(model) before you make the trainer"
        )
    attach_with(trainer, settings)
    return trainer
