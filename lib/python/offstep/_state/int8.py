"""Shows int8 moments as bf16 tensors, which hold their values exactly."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offstep._native import abi
from offstep._torch.autograd import edit_count
from offstep._torch.dtensor import local_of, sharded_like
from offstep._torch.tensors import StoragelessTensor, leaves_of, map_leaves, written_by


class Int8Array(NamedTuple):
    """One tensor's moment in the engine's memory."""

    address: int
    length: int
    squared: bool
    lease: Any  # keeps it mapped

    def decode(self) -> Tensor:
        values = torch.empty(self.length, dtype=torch.bfloat16, device="cpu")
        abi.check(abi.library.offstep_decode_int8(*self[:3], values.data_ptr()))
        return values

    def encode(self, values: Tensor) -> None:
        abi.check(abi.library.offstep_encode_int8(*self[:3], values.data_ptr()))


class Int8Moment(StoragelessTensor):
    """Shows an int8 array as bf16. Each operation decodes it, and encodes it again if it wrote."""

    array: Int8Array

    def __new__(cls, array: Int8Array, layout: Tensor) -> Int8Moment:
        """`layout` is a view of a meta tensor that stands for the array."""
        made: Int8Moment = cls.with_layout(
            layout, torch.device("cpu"), int(layout.storage_offset())
        )
        made.array = array
        return made

    @classmethod
    def of(cls, array: Int8Array, shape: Any, strides: Any) -> Int8Moment:
        return cls(array, _stand_in(array).as_strided(shape, strides))

    def within(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def decoded(self) -> Tensor:
        return self.within(self.array.decode())

    assign = Tensor.copy_

    def data_ptr(self) -> int:
        raise RuntimeError('offstep: with moments="int8" a moment has no bf16 memory. Use clone()')

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Int8Moment({self.decoded()!r})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f'offstep: with moments="int8", {func} cannot be used on a moment')
        if func.namespace == "c10d":  # these write later, and do not say where
            raise RuntimeError(
                'offstep: with moments="int8" a collective needs a clone() of a moment'
            )
        # Under inference_mode, operations such as to() and reshape() come here whole.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(source := args[0], cls):
            views = func(source.within(_stand_in(source.array)), *args[1:], **kwargs)
            if any(view.dtype != source.dtype for view in leaves_of(views)):
                raise RuntimeError('offstep: with moments="int8" a moment has no bits. Use clone()')
            with torch.inference_mode(source.is_inference()):
                return map_leaves(Tensor, lambda view: cls(source.array, view), views)

        moments = [x for x in leaves_of((args, kwargs)) if isinstance(x, cls)]
        values = {array: array.decode() for array in {moment.array for moment in moments}}
        plain = {id(moment): moment.within(values[moment.array]) for moment in moments}
        plain_args, plain_kwargs = map_leaves(cls, lambda x: plain[id(x)], (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for array in {x.array for x in written_by(func, args, kwargs) if isinstance(x, cls)}:
            array.encode(values[array])
        originals = {id(plain[id(moment)]): moment for moment in moments}
        return map_leaves(Tensor, lambda x: originals.get(id(x), x), result)


def _stand_in(array: Int8Array) -> Tensor:
    return torch.empty(array.length, dtype=torch.bfloat16, device="meta")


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
            copy = local.decoded().detach()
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
        return tensor.array.address + int(tensor.storage_offset())
    return tensor.data_ptr()
