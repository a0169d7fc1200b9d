"""Fine-tunes a real model at a small learning rate, in three ways, and plots held-out loss."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure

import offstep
from finetune.task import Task
from finetune.text import default_text

Make = Callable[..., torch.optim.Optimizer]
RUNS: dict[str, tuple[torch.dtype, Make]] = {
    "torch AdamW, fp32": (torch.float32, lambda p, lr: torch.optim.AdamW(p, lr, fused=True)),
    "offstep, bf16": (torch.bfloat16, lambda p, lr: offstep.AdamW(p, lr, transfer="stream")),
    "torch AdamW, bf16": (torch.bfloat16, lambda p, lr: torch.optim.AdamW(p, lr, fused=True)),
}


def curve(task: Task, name: str, lr: float, steps: int) -> dict[int, float]:
    dtype, make = RUNS[name]
    # Every run starts from the same values.
    model = task.load_model(torch.bfloat16).to(dtype)
    optimizer = make(model.parameters(), lr)
    losses = {0: task.held_out_loss(model)}
    for step, batch in enumerate(task.batches(steps), 1):
        task.backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
        if step % max(1, steps // 6) == 0 or step == steps:
            losses[step] = task.held_out_loss(model)
            print(f"{name:<20} step {step:>4}   held-out loss {losses[step]:.4f}", flush=True)
    return losses


def plot(curves: dict[str, dict[int, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(curves.items(), ("k-", "C0o--", "C3s-"), strict=True):
        axes.plot(list(losses), list(losses.values()), style, label=name, markersize=4)
    axes.set(xlabel="step", ylabel="held-out loss", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench convergence", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write the plot here")
    arguments = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    task = Task(arguments.model, default_text(), device)
    curves = {name: curve(task, name, arguments.lr, arguments.steps) for name in RUNS}
    gains = {name: losses[0] - losses[arguments.steps] for name, losses in curves.items()}
    print(f"\n{'':<20} {'before':>8} {'after':>8}   share of fp32's gain")
    for name, losses in curves.items():
        share = gains[name] / gains["torch AdamW, fp32"]
        print(f"{name:<20} {losses[0]:8.4f} {losses[arguments.steps]:8.4f}   {share:.1%}")
    if arguments.plot:
        plot(curves, f"{arguments.model}, lr {arguments.lr:g}", arguments.plot)


if __name__ == "__main__":
    main()
