"""Follows weights from just before the engine steps them until they are back."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from offstep._native.engine import Engine
from offstep._native.interrupts import uninterrupted
from offstep._params.bound import BoundParam, packs_first
from offstep._torch import cuda
from offstep._torch.interception import lock_storage, unlock_storage
from offstep._torch.tensors import unobserved
from offstep._weights.device_steps import DeviceSteps
from offstep._weights.edits import EditDetector, find_edited, note_stepped


class Updates:
    """Knows which weights the engine may be writing. From begin() until a wait here has returned,
    nobody else may read or write them."""

    def __init__(
        self, engine: Engine, device_steps: DeviceSteps, on_step_ended: Callable[[], None]
    ) -> None:
        self.device_steps = device_steps
        self._engine, self._on_step_ended = engine, on_step_ended
        # Any thread may wait. Whoever starts updates holds this until it has guarded them.
        self.turn = threading.RLock()
        self._locked: dict[BoundParam, Any] = {}
        self.clear()

    def clear(self) -> None:
        self.unlock_all()
        self.detectors: dict[BoundParam, EditDetector] = {}  # none for a tensor stepped in place
        self.in_flight = False
        # Set while a backward that steps has not ended. If it never does, because it raised, the
        # caller may have edited the weights before their checksums could be taken.
        self.in_backward = False
        self._returning: dict[EditDetector, Any] = {}  # with the stream that each step was on
        self._checksum_streams: set[Any] = set()

    @functools.cached_property
    def _scratch_bytes(self) -> int:
        """The device memory that taking checksums may borrow."""
        return int(self._engine.stats()["bucket_bytes"])

    def notice_edits(self, params: list[BoundParam]) -> None:
        """Has the engine fetch edited weights again. Otherwise the step would undo the edits."""
        if not self.detectors:
            return
        stepping: dict[EditDetector, list[BoundParam]] = {}
        for bound in filter(self.detectors.__contains__, params):
            stepping.setdefault(self.detectors[bound], []).append(bound)
        for bound in find_edited(stepping, self._scratch_bytes):
            # Giving the same address marks the host's copy stale.
            self._engine.call("set_weights", bound.index, bound.weights_address)

    def begin(self, params: list[BoundParam]) -> None:
        """Comes after notice_edits, and before any call that makes the engine write the weights."""
        self.in_flight = True
        self._checksum_streams.clear()
        for bound in params:
            if bound.paged:
                bound.paged.before_step()
        found = map(self.detectors.get, params) if self.detectors else ()
        for detector in dict.fromkeys(filter(None, found)):
            self._returning[detector] = cuda.stream_of(detector.params[0].device)

    def lock(self, bound: BoundParam, message: str) -> None:
        """Until this parameter has been waited for, any use of its memory raises the message."""
        storage = bound.local.untyped_storage()
        uninterrupted(lambda: self._locked.update({bound: lock_storage(storage, message)}))

    def _unlock(self, bound: BoundParam) -> None:
        if bound in self._locked:
            unlock_storage(self._locked[bound])
            del self._locked[bound]

    def unlock_all(self) -> None:
        for bound in list(self._locked):
            self._unlock(bound)

    def set_order(self, params: list[BoundParam]) -> None:
        indices = [bound.index for bound in packs_first(params)]
        self._engine.call("set_order", (ctypes.c_int32 * len(indices))(*indices), len(indices))

    def wait_for(self, bound: BoundParam) -> None:
        """Keeps a reader of this parameter from seeing weights that are old, or half written."""
        with self.turn:
            self._unlock(bound)
            detector = self.detectors.get(bound)
            if bound.is_external:
                self.device_steps.wait_for(bound)
            elif detector is None:
                self._engine.call("before_use", bound.index)
            elif detector in self._returning:
                for member in detector.stepping:
                    self._unlock(member)
                    self._engine.call("before_use", member.index)
                self._arrived([detector])

    def wait_for_all(self) -> None:
        """Does the same for every parameter, and for readers of the state."""
        with self.turn:
            self.unlock_all()
            if self.in_flight:
                self.device_steps.wait()
                self._engine.call("wait")
                for stream in set(self._returning.values()):
                    self._arrived([x for x, own in self._returning.items() if own == stream])
                self._on_step_ended()
                self.in_flight = self.in_backward = False

    def wait_for_checksums(self) -> None:
        """Whoever is given a weight's memory may edit it on another stream. An edit that got into
        the checksum would never be noticed."""
        while self._checksum_streams and not cuda.is_capturing():
            self._checksum_streams.pop().synchronize()

    def _arrived(self, detectors: list[EditDetector]) -> None:
        """Runs at the weights' first use, which may be on any stream. They were stepped on one."""
        stream = self._returning[detectors[0]]
        # A graph would record the checksum, and not take it. A GPU's packs arrive within step().
        is_capturing = stream is not None and cuda.is_capturing()
        if not is_capturing:
            # On the reader's stream, the checksum could come after an edit on the step's.
            with cuda.ahead_of_current_stream(stream):
                unobserved(lambda: note_stepped(detectors, self._scratch_bytes))
            if stream is not None:
                self._checksum_streams.add(stream)
        for detector in detectors:
            if self.in_backward or is_capturing:
                detector.last_checksum = None
            del self._returning[detector]
