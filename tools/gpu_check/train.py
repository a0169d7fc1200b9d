"""Takes one measurement with PyTorch, in a process of its own, and prints one line of JSON."""

from __future__ import annotations

import argparse
import importlib.metadata
import inspect
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

import offstep
from transformer import Config, Transformer

LR, WARM_UP_STEPS, TIMED_STEPS = 1e-4, 2, 5
CLIP = {"max_grad_norm": 1.0}
CONTENDERS: dict[str, dict[str, Any]] = {
    "fused AdamW on the GPU": {},
    "offstep, offload_gradients, overlap, clipping": {"offload_gradients": True, **CLIP},
    "torchao, offload_gradients": {"offload_gradients": True},
    "offstep, step_in_backward, overlap": {"step_in_backward": True},
    "offstep": {},
    "offstep, overlap, clipping": CLIP,
    "offstep, offload_gradients, clipping": {"offload_gradients": True, **CLIP},
    "offstep, step_in_backward": {"step_in_backward": True},
}


def make_optimizer(name: str, model: torch.nn.Module, on_gpu: bool) -> Any:
    """None if it cannot run here."""
    params, options = list(model.parameters()), CONTENDERS[name]
    if name.startswith("fused"):
        return torch.optim.AdamW(params, LR, fused=True)
    if name.startswith("torchao"):
        from torchao.optim import CPUOffloadOptimizer

        call = inspect.signature(CPUOffloadOptimizer).bind(params, lr=LR, fused=True, **options)
        return CPUOffloadOptimizer(*call.args, **call.kwargs) if on_gpu else None
    optimizer = offstep.AdamW(params, LR, transfer="stream", **options)
    if "overlap" in name:
        optimizer.overlap_forward(model)
    return optimizer


def device_for(is_rehearsal: bool) -> torch.device:
    return torch.device("cuda" if not is_rehearsal or "SIMGPU_DEVICES" in os.environ else "cpu")


def config_for(device: torch.device, is_rehearsal: bool) -> Config:
    if is_rehearsal:
        return Config(layers=2, width=128, heads=2, vocabulary=300, context=16, batch=2)
    return Config(recomputes=torch.cuda.get_device_properties(device).total_memory < 75e9)


def train(name: str, device: torch.device, is_rehearsal: bool) -> dict[str, Any]:
    on_gpu, config = device.type == "cuda", config_for(device, is_rehearsal)
    torch.manual_seed(0)
    with device:
        model = Transformer(config).bfloat16()
        tokens = torch.randint(config.vocabulary, (config.batch, config.context + 1))
    optimizer = make_optimizer(name, model, on_gpu)
    if optimizer is None:
        return {"skipped": "it needs a GPU"}

    # The clock is read when backward ends, so that an overlapped update is paid for in the forward
    # that follows it.
    losses, ends, step_seconds = [], [], []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        loss = model(tokens)
        loss.backward()
        losses.append(loss.item())
        ends.append(time.perf_counter())
        optimizer.step()
        optimizer.zero_grad()
        if name.startswith("fused"):
            getattr(torch, device.type).synchronize()
        step_seconds.append(time.perf_counter() - ends[-1])

    params = sum(param.numel() for param in model.parameters())
    iteration = (ends[-1] - ends[-1 - TIMED_STEPS]) / TIMED_STEPS
    return {
        "iteration": iteration,
        "flops_per_second": model.flops_per_token() * config.batch * config.context / iteration,
        "step": sum(step_seconds[-TIMED_STEPS:]) / TIMED_STEPS,
        "gpu_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
        "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "first_loss": losses[0],
        "loss": losses[-1],
        "setting": f"{params / 1e9:.3g}B bf16 parameters, {config.batch * config.context} tokens a "
        f"step, activation checkpointing {'on' if config.recomputes else 'off'}; means of "
        f"{TIMED_STEPS} iterations. Memory is the peak, for the whole process.",
    }


def product_flops(device: torch.device, is_rehearsal: bool) -> dict[str, Any]:
    """Over enough products for the GPU's clock to settle under the load."""
    size, repeats = (128, 3) if is_rehearsal else (8192, 100)
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    for _ in ("warm-up", "timed"):
        start = time.perf_counter()
        for _ in range(repeats):
            left @ right
        getattr(torch, device.type).synchronize()
    return {"flops": 2 * size**3 * repeats / (time.perf_counter() - start)}


def survey(device: torch.device) -> dict[str, Any]:
    stats = offstep.AdamW([torch.ones(1)]).stats()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), "a CPU")
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "REHEARSAL, with no GPU"
    return {
        "description": f"{gpu}; {cpu}, {stats['threads']} threads, {stats['simd_target']}; torch "
        f"{torch.__version__}, torchao {importlib.metadata.version('torchao')}, "
        f"offstep {offstep.__version__} from {Path(offstep.__file__).parent}",
        "gpus": torch.cuda.device_count() if device.type == "cuda" else 0,
        "contenders": list(CONTENDERS),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["survey", "flops", *CONTENDERS])
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU here. --rehearse runs everything else on the CPU.")
    device = device_for(arguments.rehearse)
    if arguments.name == "survey":
        result = survey(device)
    elif arguments.name == "flops":
        result = product_flops(device, arguments.rehearse)
    else:
        result = train(arguments.name, device, arguments.rehearse)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
