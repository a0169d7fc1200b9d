"""ZeRO-2: offloading where each backward is also a round of reductions over the ranks."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from offstep._gradients.offloaded import Offloader, backward_id
from offstep._optim.binding import Binding
from offstep._params.bound import Slot

_offloaders: weakref.WeakSet[ReducingOffloader] = weakref.WeakSet()


class ReducingOffloader(Offloader):
    def __init__(
        self,
        binding: Binding,
        on_stepped: Callable[[list[Slot]], None],
        before_collective: Callable[[], None],
    ) -> None:
        super().__init__(binding, on_stepped)
        self._before_collective = before_collective
        self._in_round = False
        self._taking_all = False
        self._put_off = False  # this backward's round, until its end
        self._addends: dict[Slot, Tensor] = {}  # to sums, that wait for that
        _offloaders.add(self)

    def _must_put_off(self) -> bool:
        """Among FSDP's or another optimizer's, collectives could come in a different order on each
        rank. So these gradients then stay on the device until backward ends."""
        if self._in_round or self._taking_all or backward_id() < 0:
            return False
        if not (self._put_off and self._endings):
            self._addends.clear()  # of a backward that raised
            slots = self.binding.slots.values()
            mixed = any(slot.shard for slot in slots) and any(slot.sliced for slot in slots)
            self._put_off = mixed or any(x._in_round and x._endings for x in _offloaders)
        if self._put_off:
            self._await_end_of_backward()
        return self._put_off

    def _sliced(self) -> list[Slot]:
        return [slot for slot in self.binding.slots.values() if slot.sliced]

    def _begin_round(self) -> None:
        if self._in_round and (self._endings or self._taking_all):
            return
        self._close_round()  # that of a backward that raised
        # Other ranks add to a sum even if this one does not, so it must be dropped beforehand.
        self._reset_dropped()
        self._before_collective()
        self._in_round = True

    def _reset_dropped(self) -> None:
        for slot in self._sliced():
            if not self.holds(slot):
                self.sums.pop(id(slot.param), None)
                self.binding.engine.call("reset_sum", slot.index, False)

    def _close_round(self) -> bool:
        was_open, self._in_round = self._in_round, False
        if was_open:
            self.binding.engine.call("end_backward")
            self._release(-1)
        return was_open

    def take(self, slot: Slot) -> None:
        with self._turn:
            if self._must_put_off() and slot.sliced:
                return
            if slot.sliced and slot.param.grad is not None and not self.holds(slot):
                self._begin_round()
        super().take(slot)

    def add(self, slot: Slot, gradient: Tensor) -> None:
        if not slot.sliced:
            return super().add(slot, gradient)
        if backward_id() < 0 and not self._taking_all:
            raise RuntimeError(
                f"offstep: the ranks have reduced the gradient of {slot.name}, and each holds a "
                "slice of it, so only backward can add to it. Add that term to the loss"
            )
        with self._turn:
            if self._must_put_off():
                self._addends[slot] = gradient + self._addends.get(slot, 0)
                return None
            self._begin_round()
            earlier = next((held for owner, held in self._held if owner is slot), None)
            # The engine refuses this if it has already read the earlier one.
            self.send(slot, gradient.clone() if earlier is None else earlier.add_(gradient))

    def _release(self, kept_bytes: int) -> None:
        if self._in_round:  # a gradient may have to wait for others, even to the round's end
            kept_bytes = self.most_held_bytes
        waiting: deque[tuple[Slot, Tensor]] = deque()
        try:
            while self._held and self._held_bytes > kept_bytes:
                if self.binding.engine.attempt("before_gradient_write", self._held[0][0].index):
                    self._held_bytes -= self._held.popleft()[1].nbytes
                else:
                    waiting.appendleft(self._held.popleft())
        finally:
            self._held.extendleft(waiting)

    def _end_backward(self) -> None:
        if self._put_off:  # behind every callback that has been queued so far, such as FSDP's
            self._put_off = False
            torch.autograd.Variable._execution_engine.queue_callback(self._take_the_rest)
        elif self._in_round:
            self._take_the_rest()
        super()._end_backward()

    def take_all(self) -> list[Slot]:
        if self._close_round():
            self._reset_dropped()
        self._take_the_rest()
        return self.with_sums()

    def notice_dropped(self) -> None:
        if not self._in_round:
            super().notice_dropped()

    def _take_the_rest(self) -> None:
        """Gradients that were assigned by hand go in the same round as backward's."""
        self._taking_all = True
        try:
            while self._addends:
                self.add(*self._addends.popitem())
            super().take_all()
        finally:
            self._taking_all = False
        if self._close_round():
            self.show_sums([slot for slot in self._sliced() if not self.holds(slot)])

    def show_sums(self, slots: list[Slot] | None = None) -> None:
        """A tensor has a gradient on every rank if it has one on any."""
        for slot in self._sliced() if slots is None else slots:
            if self.binding.engine.state_of(slot.index).has_sum:
                if not self.holds(slot):
                    slot.param.grad = self._new_placeholder(slot)
            elif self.holds(slot):
                slot.param.grad = None
