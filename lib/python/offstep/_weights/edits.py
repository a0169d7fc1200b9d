"""Notices edits to weights that the engine steps from a copy of its own on the host."""

import torch
from torch import Tensor

from offstep._params.bound import BoundParam
from offstep._params.checksum import Checksum, checksums, differing
from offstep._torch.tensors import copy_each

# Below this, a copy or a kernel launch costs more than the bytes that it moves. The engine lays
# such tensors end to end on the host, so a pack of them travels in one copy.
_SMALL_ELEMENTS = 1 << 14
_MAX_PACK_BYTES = 32 << 20


class EditDetector:
    """Tells whether some weights have changed since the last step. This kind, for a small tensor
    on its own, always says that they have, which costs less than looking."""

    def __init__(self, params: list[BoundParam]) -> None:
        self.params = params
        self.stepping: list[BoundParam] = []  # those of them that the current step updates
        self.last_checksum: Checksum | None = None

    def watched(self) -> Tensor | None:
        """The tensor whose checksum tells."""
        return None

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        pass


class _Checksummed(EditDetector):
    """Compares a large tensor's checksum before a step with the one taken after the last."""

    def watched(self) -> Tensor | None:
        return self.params[0].local


class _Pack(EditDetector):
    """Gathers small tensors into one buffer on their device for each step, and scatters it
    back afterwards. One checksum of that buffer serves them all."""

    def __init__(self, params: list[BoundParam], with_gradients: bool) -> None:
        super().__init__(params)
        self._weights = params[0].param.new_zeros(sum(bound.param.numel() for bound in params))
        gradients = torch.zeros_like(self._weights) if with_gradients else None
        offset = 0
        for bound in params:
            view = (bound.param.shape, bound.param.stride(), offset)
            bound.pack, bound.packed_weights = params, self._weights.as_strided(*view)
            bound.packed_gradient = None if gradients is None else gradients.as_strided(*view)
            offset += bound.param.numel()

    def watched(self) -> Tensor | None:
        return self._weights

    def before_step(self) -> None:
        copy_each(self._packed(), [bound.param for bound in self.stepping])

    def after_step(self) -> None:
        copy_each([bound.param for bound in self.stepping], self._packed())

    def _packed(self) -> list[Tensor]:
        return [x.packed_weights for x in self.stepping if x.packed_weights is not None]


def make_detectors(
    streamed: list[BoundParam], packs_weights: bool, packs_gradients: bool
) -> dict[BoundParam, EditDetector]:
    detectors: dict[BoundParam, EditDetector] = {}
    small: dict[tuple[int, torch.dtype], list[BoundParam]] = {}
    room = _MAX_PACK_BYTES if packs_weights else 0
    for bound in streamed:
        is_small = bound.local.numel() < _SMALL_ELEMENTS
        detectors[bound] = EditDetector([bound]) if is_small else _Checksummed([bound])
        if is_small and 0 < bound.local.nbytes <= room:
            room -= bound.param.nbytes
            small.setdefault((bound.device, bound.param.dtype), []).append(bound)
    for members in small.values():
        if len(members) > 1:
            detectors.update(dict.fromkeys(members, _Pack(members, packs_gradients)))
    return detectors


def _checksums(detectors: list[EditDetector], scratch_bytes: int) -> dict[EditDetector, Checksum]:
    watched = {x: tensor for x in detectors if (tensor := x.watched()) is not None}
    return dict(zip(watched, checksums(list(watched.values()), scratch_bytes), strict=True))


def find_edited(
    stepping: dict[EditDetector, list[BoundParam]], scratch_bytes: int
) -> list[BoundParam]:
    """Readies the detectors for a step of these parameters, and returns all that were edited."""
    for detector, members in stepping.items():
        detector.stepping = members
        detector.before_step()
    old = {x: x.last_checksum for x in stepping if x.last_checksum is not None}
    new = _checksums(list(old), scratch_bytes)
    differs = dict(zip(new, differing([(old[x], new[x]) for x in new]), strict=True))
    return [bound for x in stepping if differs.get(x, True) for bound in x.params]


def note_stepped(detectors: list[EditDetector], scratch_bytes: int) -> None:
    """Is called once these detectors' weights are back from a step."""
    for detector in detectors:
        detector.after_step()
    for detector, found in _checksums(detectors, scratch_bytes).items():
        detector.last_checksum = found
