"""A sum over micro-batches that stays on the device, so that it crosses the link only once."""

import torch
from torch import Tensor


class DeviceSum:
    """Adds gradients in fp32. The first is kept as it is, since no second may come."""

    def __init__(self, gradient: Tensor) -> None:
        self._values, self._dtype = gradient.detach(), gradient.dtype
        self._is_lent = False
        self.micro_batches = 1
        self.is_on_host = False  # whether the host has a copy of it, as it is now

    def add(self, gradient: Tensor) -> None:
        self.is_on_host = False
        self._use_on_current_stream()
        # The engine may still be reading what has been lent.
        self._values = self._values.to(torch.float32, copy=self._is_lent)
        self._is_lent = False
        self._values.add_(gradient.detach())
        self.micro_batches += 1

    def _use_on_current_stream(self) -> None:
        """An earlier micro-batch may have run on another, which would reuse the memory at once."""
        if self._values.is_cuda:
            self._values.record_stream(torch.cuda.current_stream(self._values.device))

    def terms(self, is_precise: bool) -> list[Tensor]:
        """The sum in the gradient's type: rounded once, or else followed by what that left out."""
        self._use_on_current_stream()
        rounded = self._values.to(self._dtype)
        self._is_lent = rounded is self._values
        if self._is_lent or not is_precise:
            return [rounded]
        rest = torch.sub(self._values, rounded, out=torch.empty_like(rounded))
        return [rounded, rest.nan_to_num_(0, 0, 0)]  # so that an infinity stays one
