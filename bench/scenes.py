"""What step.py compares, and how contenders take turns."""

from __future__ import annotations

import gc
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple, TypedDict

from contenders import CONTENDERS, MODEL_BYTES, let_threads_rest, make_model

Pair = tuple[str, str]  # ours, and what it is held against


class Scene(NamedTuple):
    sizes: Callable[[int], list[int]]  # of the tensors, given --params
    pairs: list[Pair]
    environment: tuple[tuple[str, str], ...] = ()
    share_of_rounds: float = 1


class Comparison(TypedDict):
    ours: str
    theirs: str
    our_seconds: float
    their_seconds: float
    speed: float  # the median of each round's ratio
    quartiles: list[float]


def smollm2_135m(_: int) -> list[int]:
    width, inner, key_width, vocabulary = 576, 1536, 192, 49152
    layer = 2 * [width, width * width, width * key_width] + 3 * [width * inner]
    return [vocabulary * width, *30 * layer, width]


def against_peers(*variants: str) -> list[Pair]:
    return [(f"offstep{v}", f"{peer}{v}") for v in variants for peer in ("torch", "DeepSpeed")]


ROOF, INT8 = ("offstep", "roof"), ("offstep, int8", "offstep")
SCENES = {
    "flat": Scene(
        lambda params: [params],
        [
            ROOF,
            *against_peers("", ", clipping", ", mixed"),
            ("offstep", "DeepSpeed, mixed"),
            ("offstep, mixed", "roof, mixed"),
            INT8,
            ("offstep, int8", "roof, int8"),
            ("roof, int8", "roof"),
            ("offstep, denormal moments", "offstep"),
            *against_peers(", mixed, clipping"),
        ],
    ),
    "model": Scene(smollm2_135m, [*against_peers("", ", clipping", ", mixed"), INT8]),
    "tenfold": Scene(
        lambda params: [10 * params],
        [ROOF, ("offstep", "offstep, in tenths"), INT8, *against_peers("", ", mixed")],
        share_of_rounds=1 / 3,
    ),
    "tiny": Scene(lambda _: 1000 * [256], against_peers("")),
    "avx2": Scene(
        lambda params: [params],
        [ROOF, ("offstep", "torch"), INT8],
        (("OFFSTEP_SIMD", "avx2"), ("ATEN_CPU_CAPABILITY", "avx2")),
    ),
}


def names_in(pairs: list[Pair]) -> list[str]:
    return list(dict.fromkeys(name for pair in pairs for name in pair))


def bytes_for(pairs: list[Pair], params: int) -> float:
    return params * (MODEL_BYTES + sum(CONTENDERS[name].bytes_each for name in names_in(pairs)))


def heats_of(pairs: list[Pair], params: int, room: float) -> list[list[Pair]]:
    """As few groups as fit in memory, in each of which all take turns."""
    heats: list[list[Pair]] = []
    for pair in pairs:
        heat = next((heat for heat in heats if bytes_for([*heat, pair], params) <= room), None)
        if heat is not None:
            heat.append(pair)
        elif bytes_for([pair], params) <= room:
            heats.append([pair])
    return heats


def compare(pair: Pair, samples: dict[str, list[float]]) -> Comparison:
    ours, theirs = (samples[name] for name in pair)
    ratios = sorted(their / our for our, their in zip(ours, theirs, strict=True))
    return {
        "ours": pair[0],
        "theirs": pair[1],
        "our_seconds": statistics.median(ours),
        "their_seconds": statistics.median(theirs),
        "speed": statistics.median(ratios),
        "quartiles": [ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]],
    }


def run_heat(label: str, sizes: list[int], pairs: list[Pair], repeats: int) -> list[Comparison]:
    gc.collect()  # the last heat's optimizers
    model = make_model(sizes)
    timers = {name: CONTENDERS[name].make(model) for name in names_in(pairs)}
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(repeats + 1):
        if turn % 10 == 0:
            print(f"{label}: round {turn} of {repeats}", file=sys.stderr)
        for name in timers if turn % 2 else reversed(timers):
            let_threads_rest()
            seconds = timers[name]()
            if turn > 0:  # the first takes the memory
                samples[name].append(seconds)
    return [compare(pair, samples) for pair in pairs]
