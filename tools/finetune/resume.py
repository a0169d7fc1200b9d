"""Saves a run, and takes it up again."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any

import safetensors.torch

import offstep
from finetune.text import InputError


def save_run(folder: Path, model: Any, optimizer: offstep.AdamW, steps_done: int) -> None:
    """The optimizer's checkpoint names the weights, so that its commit is the whole run's."""
    weights = folder / f"weights-{uuid.uuid4().hex}.safetensors"
    # Those of the checkpoint that this replaces, and of saves that were killed.
    replaced = list(folder.glob(f"weights-{'[0-9a-f]' * 32}.safetensors"))
    optimizer.param_groups[0]["run"] = {"weights": weights.name, "steps_done": steps_done}
    try:
        safetensors.torch.save_model(model, str(weights))
        with weights.open("rb") as file:
            os.fsync(file.fileno())
        optimizer.save(folder)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot save the run: {error}") from None
    for path in replaced:
        path.unlink()


def resume_run(folder: Path, model: Any, optimizer: offstep.AdamW) -> int:
    """Returns the number of steps that the run has taken."""
    try:
        optimizer.load(folder)
        run = optimizer.param_groups[0].get("run")
        if run is None:
            raise InputError(f"{folder} was not saved by tools/dev run, and has no weights")
        safetensors.torch.load_model(model, folder / Path(run["weights"]).name)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot resume: {error}") from None
    return int(run["steps_done"])
