"""Watches weights from their step in backward until step(), when torch would still have the old."""

import functools

from offstep._paging.store import PagedWeight
from offstep._params.bound import BoundParam
from offstep._params.checksum import Checksum, checksum, differing
from offstep._torch.autograd import backward_id, mark_written
from offstep._torch.holders import is_viewed_elsewhere
from offstep._torch.tensors import unobserved, without_subclass_hooks
from offstep._weights.guards import Guards, Use, can_guard
from offstep._weights.updates import Updates


def _late_read(bound: BoundParam) -> str:
    return (
        f"offstep: {bound.name} was read before backward had ended, but with "
        "step_in_backward=True it had been stepped by then. A hook may have read it, or a "
        "checkpoint that uses it detached or would give it a second gradient. Call step() to end "
        "this step, and use offload_gradients=True"
    )


class SteppedWeights:
    """Refuses a read of a stepped weight in backward, and notices an edit after backward.

    Only a weight that someone uses in that time, or has a view of, costs a checksum.
    """

    def __init__(self, updates: Updates) -> None:
        self._updates = updates
        self._guards = Guards(self._on_use, updates.turn)
        self._unmarked: dict[BoundParam, None] = {}
        self._checksums: dict[BoundParam, Checksum] = {}
        self._paged: dict[BoundParam, tuple[PagedWeight, int]] = {}  # with their counts of edits
        self._has_backward_ended = False

    def guard(self, params: list[BoundParam]) -> None:
        self._has_backward_ended = False
        for bound in params:
            self._unmarked[bound] = None
            if bound.paged:
                self._paged.setdefault(bound, (bound.paged, bound.paged.edit_count()))
                bound.paged.watcher = functools.partial(self._before_paged_use, bound)
                continue
            if bound.shard:  # backward reads only FSDP's gathered copy
                continue
            if can_guard(bound):  # first, since a lock alone would outlast an interrupted backward
                self._guards.put(bound)
            with without_subclass_hooks():
                # Backward has yet to use the other parameters in one buffer.
                if bound.local.nbytes == bound.local.untyped_storage().nbytes():
                    self._updates.lock(bound, _late_read(bound))

    def backward_ended(self, params: list[BoundParam]) -> None:
        self._updates.unlock_all()
        self._mark_written()
        self._has_backward_ended = True
        with without_subclass_hooks():
            for bound in params:
                if bound.paged:
                    continue
                if bound.shard and can_guard(bound):
                    self._guards.put(bound)
                elif bound not in self._guards or is_viewed_elsewhere(bound.local):
                    self._on_use(bound, Use.POSSIBLE)

    def _mark_written(self) -> None:
        """Not during backward, where autograd's own error would not name the cause."""
        with without_subclass_hooks():
            mark_written([bound.param for bound in self._unmarked])
        self._unmarked.clear()

    def _before_paged_use(self, bound: BoundParam) -> None:
        if self._updates.in_backward and backward_id() >= 0:
            raise RuntimeError(_late_read(bound))
        self._updates.device_steps.wait_for(bound)  # which a backward that raised has not done

    def _stop_watching_paged(self) -> list[BoundParam]:
        watched, self._paged = self._paged, {}
        for weight, _ in watched.values():
            weight.watcher = None
        edited = (
            x for x, (old, count) in watched.items() if x.has_moved() or old.edit_count() != count
        )
        return list(edited) if self._has_backward_ended else []

    def _on_use(self, bound: BoundParam, use: Use) -> bool:
        if self._updates.in_backward and backward_id() >= 0:
            if use is Use.POSSIBLE:  # a checkpoint stops recomputing once it has what it saved
                return False
            raise RuntimeError(_late_read(bound))
        self._updates.wait_for(bound)
        if self._unmarked and backward_id() < 0:
            self._mark_written()
        if self._has_backward_ended and bound not in self._checksums:
            self._checksums[bound] = unobserved(lambda: checksum(bound.local))
        return True

    def stop_watching(self) -> list[BoundParam]:
        """Returns the weights that have been edited since backward."""
        if not self._has_backward_ended:  # it raised
            self._updates.unlock_all()
        self._guards.lift_all()
        self._mark_written()
        before, self._checksums = self._checksums, {}
        for bound in before:
            self._updates.wait_for(bound)  # which unlocks it
        pairs = unobserved(lambda: [(old, checksum(x.local)) for x, old in before.items()])
        edited = [x for x, differs in zip(before, differing(pairs), strict=True) if differs]
        return edited + self._stop_watching_paged()

    def clear(self) -> None:
        self._guards.lift_all()
        self._stop_watching_paged()
        self._unmarked.clear()
        self._checksums.clear()
