"""Autocast keeps each weight's cast until backward, which would put the model on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from offstep._paging.store import PagedWeight
from offstep._torch.proxy import ProxyTensor


class LazyCast:
    """Backs a proxy for a cast that is made again for each use, until either side is written."""

    def __init__(self, weight: PagedWeight, like: Tensor, cast: Callable[[], Tensor]) -> None:
        self.memory_message, self.refusal = weight.memory_message, weight.refusal
        self._weight, self._like, self._cast = weight, like, cast
        self._values: Tensor | None = None
        weight.casts.add(self)

    def stand_in(self) -> Tensor:
        return torch.empty(self._like.numel(), dtype=self._like.dtype, device="meta")

    def load(self) -> Tensor:
        if self._values is not None:
            return self._values.clone()
        return self._cast().as_strided((self._like.numel(),), (1,))

    def store(self, values: Tensor) -> None:
        self._values = values
        self._weight.casts.discard(self)

    def freeze(self) -> None:
        self.store(self.load())


def lazy_cast(source: ProxyTensor, dtype: torch.dtype, cast: Callable[[], Tensor]) -> Tensor:
    like = torch.empty_like(source.within(source.backing.stand_in()), dtype=dtype)
    proxy: Tensor = ProxyTensor(LazyCast(source.backing, like, cast), like, source.device)
    return proxy
