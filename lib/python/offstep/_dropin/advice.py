"""Chooses what to tell a user whose GPU waits, or whose model is in fp32. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

WAITING_ON = {
    "cores": "the CPU's cores",
    "host_memory": "host memory",
    "link": "the link to the GPU",
    "collectives": "collectives",
}
_WORTH_A_CHANGE = 0.05  # of an iteration
_FORWARD_SHARE = 1 / 3  # of an iteration's compute


@dataclass(frozen=True)
class Setup:
    """How a run uses offstep."""

    has_flags: bool = False  # its options are the launcher's
    in_framework: bool = False  # which hands over its clipping and its accumulation
    scales_loss: bool = False
    on_gpu: bool = True
    offloads: bool = False
    overlaps: bool = False
    steps_in_backward: bool = False
    ranks: int = 1
    slices: bool = False  # ZeRO-1 or ZeRO-2
    fsdp: bool = False
    wastes_fp32: bool = False  # fp32 weights under bf16 autocast
    has_int8: bool = False
    threads: int = 1
    cores: int = 1  # that this process could use

    def spelled(self, **options: Any) -> str:
        if not self.has_flags:
            return ", ".join(f"{name}={value!r}" for name, value in options.items())
        flags = ((f"--{name.replace('_', '-')}", value) for name, value in options.items())
        return " ".join(flag if value is True else f"{flag} {value}" for flag, value in flags)


def _hiding(setup: Setup, waited: float) -> Iterator[tuple[float, str]]:
    compute = 1 - waited
    if not setup.on_gpu or setup.slices or (setup.ranks > 1 and not setup.fsdp):
        return
    if not setup.overlaps:
        wanted = {} if setup.offloads else {"offload_gradients": True}
        hidden = compute * _FORWARD_SHARE * (1 + len(wanted))
        yield min(waited, hidden), f"add {setup.spelled(**wanted, overlap_forward=True)}"
    elif not setup.steps_in_backward and setup.ranks == 1 and not setup.scales_loss:
        options = setup.spelled(step_in_backward=True, clipping="running")
        hidden = compute * (1 - _FORWARD_SHARE)
        change = f"add {options}, which clips by an estimate of the norm"
        if not setup.in_framework:
            change += (
                f". Your loop must then leave any clipping to {setup.spelled(max_grad_norm=1.0)}, "
                "and run all but a step's last backward inside optimizer.accumulating()"
            )
        yield min(waited, hidden), change


def _changes(setup: Setup, waited: float, bound: str) -> Iterator[tuple[float, str]]:
    """Each with the share of an iteration that it should save, roughly."""
    yield from _hiding(setup, waited)
    if setup.wastes_fp32:
        yield waited / 2, "load the model in bf16"
    if setup.ranks > 1 and not (setup.slices or setup.fsdp):
        yield waited * (1 - 1 / setup.ranks), f"add {setup.spelled(shard=True)}"
    if bound == "cores" and setup.threads < setup.cores:
        more = setup.spelled(threads=setup.cores)
        yield waited * (1 - setup.threads / setup.cores), f"use more cores, with {more}"
    if bound == "host_memory" and not setup.has_int8:
        yield waited * 4 / 18, f"add {setup.spelled(moments='int8')}"
    # These are not options, and so come after any option that does as much.
    if bound == "cores":
        yield waited / 5, "give the job more cores, or its data loaders fewer"
    else:
        yield waited / 5, "put more tokens in each micro-batch, and accumulate fewer"


def verdict(setup: Setup, waited_seconds: float, seconds: float, bound: str) -> str:
    waited, who = min(1.0, waited_seconds / seconds), "the GPU" if setup.on_gpu else "training"
    start = f"verdict: {who} waited for offstep {waited:.0%} of an iteration of {seconds:.3g} s"
    if bound == "none":
        return f"{start} (bound: none). There is nothing to change"
    start += f", mostly on {WAITING_ON.get(bound, bound)} (bound: {bound})"
    if waited < _WORTH_A_CHANGE:
        return f"{start}. There is little to gain"
    _, change = max(_changes(setup, waited, bound), key=lambda found: found[0])
    return f"{start}. What would help most: {change}"


def after_running_out(setup: Setup, is_paged: bool) -> str:
    if is_paged:
        budget = setup.spelled(gpu_gradient_bytes=0)
        change = f"Use activation checkpointing, fewer tokens in a micro-batch, or {budget}"
    else:
        paging = "--page before the command" if setup.has_flags else "offstep.page"
        change = f"To keep the weights and gradients on the host too, use {paging}"
    return f"advice: the GPU ran out of memory. {change}. offload-bench plan says what fits"


def for_fp32(setup: Setup, trainer: str, is_trained: bool) -> str:
    """`trainer` is the name of the package that runs the loop."""
    how = {"llamafactory": "pure_bf16: true", "trl": "--dtype bfloat16"}.get(trainer)
    change = f"Load the model in bf16 ({how or 'dtype=torch.bfloat16'})"
    if setup.fsdp:
        change += ", and turn off any mixed precision that converts it back,"
    start = "advice: the weights are fp32, but forward runs under bf16 autocast."
    if not is_trained:
        return f"{start} {change} to halve the memory that its frozen weights take"
    return (
        f"{start} {change} to halve the host memory, the copies and the weights on the GPU. "
        "offstep rounds stochastically, so small updates still count; "
        f"{setup.spelled(master_weights=True)} would keep them to fp32 precision"
    )
