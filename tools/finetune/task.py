"""A language model, and text to train and to judge it on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from finetune.matmul import fast_products
from finetune.text import InputError

WINDOW_TOKENS = 128
BATCH_WINDOWS = 2
_MOST_HELD_OUT_WINDOWS = 24


def _pretrained(loader: Any, name: str, **options: Any) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"cannot load the model {name}: there is no such folder")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return loader.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the model {name}: {reason}") from None


class Task:
    def __init__(self, model_name: str, text: str, device: torch.device) -> None:
        self._model_name = model_name
        self._device = device
        self.products = fast_products(device)
        tokens = _pretrained(transformers.AutoTokenizer, model_name)(text)["input_ids"]
        count = len(tokens) // WINDOW_TOKENS
        if count <= BATCH_WINDOWS:
            raise InputError(
                f"the text has {len(tokens)} tokens; training and judging need at least "
                f"{(BATCH_WINDOWS + 1) * WINDOW_TOKENS}"
            )
        windows = torch.tensor(tokens[: count * WINDOW_TOKENS]).view(count, WINDOW_TOKENS)
        windows = windows[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
        held_out = min(_MOST_HELD_OUT_WINDOWS, max(1, count // 10))
        self._held_out, self.training_windows = windows[:held_out], windows[held_out:]

    def load_model(self, dtype: torch.dtype, moves: bool = True) -> Any:
        """Unless it `moves` to the device, the model stays on the CPU, to be paged."""
        # On the CPU, attention is spelled out as products, so that they can be widened.
        attention = {"attn_implementation": "eager"} if self._device.type == "cpu" else {}
        loader = transformers.AutoModelForCausalLM
        model = _pretrained(loader, self._model_name, dtype=dtype, **attention)
        model.eval()  # no dropout, so that runs compare exactly
        return model.to(self._device) if moves else model

    def batches(self, steps: int, steps_done: int = 0, seed: int = 0) -> Iterator[Tensor]:
        windows = self.training_windows
        if seed != 0:
            generator = torch.Generator().manual_seed(seed)
            windows = windows[torch.randperm(len(windows), generator=generator)]
        rows = itertools.cycle(windows.roll(-steps_done * BATCH_WINDOWS, 0))
        for _ in range(steps):
            yield torch.stack(list(itertools.islice(rows, BATCH_WINDOWS)))

    def _loss(self, model: Any, batch: Tensor) -> Tensor:
        batch = batch.to(self._device)
        loss: Tensor = model(batch, labels=batch, use_cache=False).loss
        return loss

    def backward(self, model: Any, batch: Tensor) -> float:
        with self.products:
            loss = self._loss(model, batch)
            loss.backward()
        return loss.item()

    def held_out_loss(self, model: Any) -> float:
        with torch.no_grad(), self.products:
            total = sum(
                self._loss(model, rows).item() * len(rows) for rows in self._held_out.split(4)
            )
        return total / len(self._held_out)
