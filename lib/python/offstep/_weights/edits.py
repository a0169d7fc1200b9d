"""Notices edits to weights that the engine steps from a copy of its own on the host."""

import torch
from torch import Tensor

from offstep._params.bound import BoundParam
from offstep._params.checksum import checksum, differing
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
        self.last_checksum: Tensor | None = None

    def checksum(self) -> Tensor | None:
        return None

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        self.last_checksum = self.checksum()


class _Checksummed(EditDetector):
    """Compares a large tensor's checksum before a step with the one taken after the last."""

    def checksum(self) -> Tensor | None:
        return checksum(self.params[0].local)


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

    def checksum(self) -> Tensor | None:
        return checksum(self._weights)

    def before_step(self) -> None:
        copy_each(self._packed(), [bound.param for bound in self.stepping])

    def after_step(self) -> None:
        copy_each([bound.param for bound in self.stepping], self._packed())
        super().after_step()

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


def find_edited(stepping: dict[EditDetector, list[BoundParam]]) -> list[BoundParam]:
    """Readies the detectors for a step of these parameters, and returns all that were edited."""
    edited, compared, pairs = [], [], []
    for detector, members in stepping.items():
        detector.stepping = members
        detector.before_step()
        old = detector.last_checksum
        if old is None or (new := detector.checksum()) is None:
            edited.append(detector)
        else:
            compared.append(detector)
            pairs.append((old, new))
    edited += [x for x, differs in zip(compared, differing(pairs), strict=True) if differs]
    return [bound for detector in edited for bound in detector.params]
