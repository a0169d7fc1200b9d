"""offstep.attach."""

from typing import Any, TypeVar

from offstep._dropin import for_accelerate, for_lightning, for_transformers
from offstep._dropin.settings import Settings

Target = TypeVar("Target")


def attach_with(target: Any, settings: Settings) -> None:
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(target).__mro__}
    if isinstance(target, type):
        raise TypeError(f"offstep: attach() takes an instance of {target.__name__}, not the class")
    if ("transformers", "Trainer") in kinds:
        for_transformers.Trainer.attach(target, settings)
        for_accelerate.Accelerator.attach(target.accelerator, settings)
        target.accelerator._leaves_out_ddp()
    elif ("accelerate", "Accelerator") in kinds:
        if target._models or target._optimizers:
            raise ValueError("offstep: call attach(accelerator) before accelerator.prepare()")
        for_accelerate.Accelerator.attach(target, settings)
    elif kinds & {("lightning", "Trainer"), ("pytorch_lightning", "Trainer")}:
        for_lightning.Strategy.attach(target.strategy, settings)
    else:
        raise TypeError(
            "offstep: attach() takes a Trainer of Transformers or Lightning, or an Accelerator, "
            f"not a {type(target).__name__}. In a loop of your own, use offstep.AdamW"
        )


def attach(trainer: Target, **options: Any) -> Target:
    """Makes a Transformers Trainer, an Accelerator or a Lightning Trainer step with offstep.

    Its torch.optim.AdamW becomes an offstep.AdamW, with the same groups and hyperparameters, and
    its checkpoints go through save() and load(). Returns the trainer.

    Args:
        shard: On several ranks, leave out DistributedDataParallel, and run ZeRO-2.
        overlap_forward: Call AdamW.overlap_forward on the model.
        options: offstep.AdamW's own, other than `process_group` and `reduce_gradients`.
    """
    attach_with(trainer, Settings(options, takes_all=True))
    return trainer
