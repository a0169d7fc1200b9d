"""The steps that step.py times: offstep's, its peers', and the memory roof."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import offstep

ROOF_MODULE = Path(__file__).parent.parent / "build/release/bench/libroof.so"
SETTINGS: dict[str, Any] = {"lr": 1e-5, "weight_decay": 0.01}
MODEL_BYTES = 4  # a parameter: its bf16 weight and gradient, which all contenders share
Model = list[torch.Tensor]
Timer = Callable[[], float]


def make_model(sizes: list[int]) -> Model:
    def filled(count: int, deviation: float) -> torch.Tensor:
        pattern = (torch.randn(min(count, 1 << 20)) * deviation).bfloat16()
        return pattern.repeat(-(-count // len(pattern)))[:count]

    model = [filled(count, 0.02).requires_grad_() for count in sizes]
    for param in model:
        param.grad = filled(param.numel(), 1e-3)
    return model


def gradients(model: Model) -> Model:
    return [param.grad for param in model if param.grad is not None]


def timed(*calls: Callable[[], object]) -> Timer:
    def run() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return time.perf_counter() - start

    return run


def ours(model: Model, **options: Any) -> Timer:
    threads = torch.get_num_threads()
    return timed(offstep.AdamW(model, threads=threads, **SETTINGS, **options).step)


def ours_on_a_tenth(model: Model) -> Timer:
    """Ten steps of a tenth of the parameters, on average."""
    whole = sum(param.numel() for param in model)
    part = max(1, whole // 10)
    step = ours(make_model([part]))
    return lambda: sum(step() for _ in range(10)) / 10 * whole / part


def ours_with_denormal_moments(model: Model) -> Timer:
    model = [param.detach().requires_grad_() for param in model]
    for param in model:
        param.grad = torch.zeros_like(param)
    optimizer = offstep.AdamW(model, threads=torch.get_num_threads(), **SETTINGS)
    optimizer.step()

    def run() -> float:
        for state in optimizer.state.values():
            for key in ("exp_avg", "exp_avg_sq"):
                state[key].view(torch.int16).fill_(0x40)
        let_threads_rest()
        return timed(optimizer.step)()

    return run


def let_threads_rest() -> None:
    time.sleep(0.02)  # OpenMP's spin for a while after their work


def roof(model: Model, master_weights: bool = False, moment_bytes: int = 2) -> Timer:
    (param,), (gradient,) = model, gradients(model)
    module = ctypes.CDLL(str(ROOF_MODULE))
    module.roof_open.restype, module.roof_seconds.restype = ctypes.c_void_p, ctypes.c_double
    arrays = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (param, gradient)]
    count, threads = ctypes.c_int64(param.numel()), torch.get_num_threads()
    handle = ctypes.c_void_p(
        module.roof_open(*arrays, count, threads, master_weights, moment_bytes)
    )
    if not handle:
        raise RuntimeError("the roof could not be measured")
    timer = partial(module.roof_seconds, handle)
    weakref.finalize(timer, module.roof_close, handle)
    return timer


def fp32_masters(model: Model) -> Model:
    masters = [param.detach().float().requires_grad_() for param in model]
    for master in masters:
        master.grad = torch.zeros_like(master)
    return masters


def cast(to: Model, source: Model) -> Callable[[], object]:
    return partial(torch._foreach_copy_, [t.detach() for t in to], [s.detach() for s in source])


def torch_fused(model: Model, casts: bool = False, clips: bool = False) -> Timer:
    stepped = fp32_masters(model) if casts else model
    calls: list[Callable[[], object]] = [torch.optim.AdamW(stepped, fused=True, **SETTINGS).step]
    if casts:
        calls = [cast(gradients(stepped), gradients(model)), *calls, cast(model, stepped)]
    if clips:  # on the bf16 gradients, which are half the traffic
        calls.insert(0, partial(torch.nn.utils.clip_grad_norm_, model, 1.0))
    return timed(*calls)


def deepspeed(model: Model, casts: bool = False, clips: bool = False) -> Timer:
    """Has DeepSpeed's kernel scale the gradients, and where it can, write the bf16 weights."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    stepped = fp32_masters(model) if casts else model
    optimizer = DeepSpeedCPUAdam(stepped, fp32_optimizer_states=casts, **SETTINGS)
    options: dict[str, Any] = {}
    calls: list[Callable[[], object]] = [lambda: optimizer.step(**options)]
    if casts:
        calls.insert(0, cast(gradients(stepped), gradients(model)))
        if optimizer.copy_supported():
            weights = {id(master): p.detach() for master, p in zip(stepped, model, strict=True)}
            options["bf16_copy"] = (
                1 << 26,
                lambda master, start, count: weights[id(master)][start : start + count],
                lambda *_: None,
            )
        else:
            calls.append(cast(model, stepped))
    if clips:
        norm = partial(torch.nn.utils.get_total_norm, gradients(model))
        calls.insert(0, lambda: options.update(grad_scale=min(1.0, 1 / (float(norm()) + 1e-6))))
    return timed(*calls)


class Contender(NamedTuple):
    make: Callable[[Model], Timer]
    bytes_each: float  # a parameter, beyond the model's


MIXED: dict[str, Any] = {"master_weights": True, "moments": "fp32"}
CONTENDERS = {
    "roof": Contender(roof, 4),
    "roof, int8": Contender(partial(roof, moment_bytes=1), 2.1),
    "roof, mixed": Contender(partial(roof, master_weights=True, moment_bytes=4), 10),
    "offstep": Contender(ours, 4),
    "offstep, clipping": Contender(partial(ours, max_grad_norm=1.0), 4),
    "offstep, int8": Contender(partial(ours, moments="int8"), 2.1),
    "offstep, mixed": Contender(partial(ours, **MIXED), 10),
    "offstep, mixed, clipping": Contender(partial(ours, max_grad_norm=1.0, **MIXED), 10),
    "offstep, denormal moments": Contender(ours_with_denormal_moments, 6),
    "offstep, in tenths": Contender(ours_on_a_tenth, 0.8),
    **{
        f"{name}{', mixed' * casts}{', clipping' * clips}": Contender(
            partial(make, casts=casts, clips=clips), 16 if casts else 4
        )
        for name, make in {"torch": torch_fused, "DeepSpeed": deepspeed}.items()
        for casts in (False, True)
        for clips in (False, True)
    },
}
