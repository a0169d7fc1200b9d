"""Shows int8 moments as bf16 tensors, which hold their values exactly."""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._native import abi
from offstep._torch.autograd import edit_count
from offstep._torch.dtensor import local_of, sharded_like
from offstep._torch.forks import NOT_INHERITED
from offstep._torch.proxy import ProxyTensor


class Int8Array(NamedTuple):
    """One tensor's moment in the engine's memory."""

    address: int
    length: int
    squared: bool
    lease: Any  # keeps it mapped

    @property
    def memory_message(self) -> str:
        return 'offstep: with moments="int8" a moment has no bf16 memory. Use clone()'

    def stand_in(self) -> Tensor:
        return torch.empty(self.length, dtype=torch.bfloat16, device="meta")

    def load(self) -> Tensor:
        if self.lease.owner != os.getpid():
            raise RuntimeError(NOT_INHERITED)
        values = torch.empty(self.length, dtype=torch.bfloat16, device="cpu")
        abi.check(abi.library.offstep_decode_int8(*self[:3], values.data_ptr()))
        return values

    def store(self, values: Tensor) -> None:
        abi.check(abi.library.offstep_encode_int8(*self[:3], values.data_ptr()))

    def refusal(self, operation: object) -> RuntimeError:
        return RuntimeError(
            f'offstep: with moments="int8", {operation} cannot be used on a moment. Use clone()'
        )


class Int8Moment(ProxyTensor):
    """Shows an int8 array as bf16. Each operation decodes it, and encodes it again if it wrote."""

    backing: Int8Array

    @classmethod
    def of(cls, array: Int8Array, shape: Any, strides: Any) -> Int8Moment:
        layout = array.stand_in().as_strided(shape, strides)
        moment: Int8Moment = cls(array, layout, torch.device("cpu"))
        return moment

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Int8Moment({self.loaded()!r})"


class Int8Copies:
    """Watches the bf16 copies in state dicts, so that until the next step an edit of one counts.

    Edits count in every other precision, and torch.distributed.checkpoint loads by such edits.
    """

    def __init__(self) -> None:
        self._watched: list[weakref.finalize[Any, Tensor]] = []
        self._edited: list[tuple[Int8Moment, Tensor]] = []

    def of(self, value: Any) -> Any:
        """A copy of an int8 moment, sharded as it was. Anything else stays as it is."""
        local = local_of(value)
        if not isinstance(local, Int8Moment):
            return value
        with torch.inference_mode(False):  # or it would not count its edits
            copy = local.loaded().detach()
            self._watch(local, copy)
            return sharded_like(value, copy)

    def _watch(self, moment: Int8Moment, copy: Tensor) -> None:
        # The alias shares the copy's count of edits, and outlives it only if there was one.
        arguments = (self._edited, moment, copy.detach(), edit_count(copy))
        self._watched.append(weakref.finalize(copy, _note_edit, *arguments))

    def write_back(self) -> None:
        for copy, arguments in self._stop_watching():
            _note_edit(*arguments)
            self._watch(arguments[1], copy)
        while self._edited:
            moment, values = self._edited.pop(0)
            moment.copy_(values)

    def forget(self) -> None:
        self._stop_watching()
        self._edited.clear()

    def _stop_watching(self) -> list[tuple[Tensor, tuple[Any, ...]]]:
        watched, self._watched = self._watched, []
        return [(alive[0], alive[2]) for one in watched if (alive := one.detach())]


def _note_edit(edited: list[Any], moment: Int8Moment, alias: Tensor, version: int) -> None:
    if edit_count(alias) != version:
        edited.append((moment, alias))


def address_of(tensor: Tensor) -> int:
    """Of its first element, however that is stored."""
    if isinstance(tensor, Int8Moment):
        return tensor.backing.address + int(tensor.storage_offset())
    return tensor.data_ptr()
