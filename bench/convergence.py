"""Fine-tunes a real model with several optimizers, and compares their held-out loss."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

import offstep
from finetune.task import Task
from finetune.text import default_text

LABELS = {
    "torch-fp32": "torch AdamW, fp32",
    "offstep": "offstep, bf16",
    "offstep-int8": "offstep, bf16, int8 moments",
    "torch-bf16": "torch AdamW, bf16",
    "exact": "offstep, exact clipping",
    "running": "offstep, running clipping",
    "muon-fp32": "torch Muon, fp32",
    "offstep-muon": "offstep, Muon, bf16",
    "muon-bf16": "torch Muon, bf16",
}
OPTIONS: dict[str, dict[str, Any]] = {
    "offstep": {},
    "offstep-int8": {"moments": "int8"},
    "exact": {"max_grad_norm": 1.0},
    "running": {"max_grad_norm": 1.0, "step_in_backward": True, "clipping": "running"},
}
UNCLIPPED = list(LABELS)[:4]
Curve = list[tuple[int, float]]


class Run(NamedTuple):
    model: str
    steps: int
    points: int  # at which the loss is taken, after the start
    optimizer: str
    lr: float
    seed: int  # of the batches' order, and of rounding
    noisy_every: int = 0  # one batch in this many is of random tokens


def muon_for(model: Any, run: Run) -> torch.optim.Optimizer:
    """All but the blocks' matrices are frozen, so that the whole gain is Muon's."""
    embeddings = {id(model.get_input_embeddings().weight), id(model.get_output_embeddings().weight)}
    for name, param in model.named_parameters():
        param.requires_grad_(param.ndim == 2 and id(param) not in embeddings and "wpe" not in name)
    matrices = [param for param in model.parameters() if param.requires_grad]
    options: dict[str, Any] = {"lr": run.lr, "adjust_lr_fn": "match_rms_adamw"}
    if run.optimizer.startswith("offstep"):
        return offstep.Offloaded(matrices, torch.optim.Muon, seed=run.seed, **options)
    return torch.optim.Muon(matrices, **options)


def train(task: Task, run: Run) -> Curve:
    model = task.load_model(torch.bfloat16)  # every run starts from the same values
    optimizer: torch.optim.Optimizer
    model = model.float() if run.optimizer.endswith("fp32") else model
    if "muon" in run.optimizer:
        optimizer = muon_for(model, run)
    elif run.optimizer.startswith("torch"):
        optimizer = torch.optim.AdamW(model.parameters(), run.lr, fused=True)
    else:
        optimizer = offstep.AdamW(
            model.parameters(), run.lr, seed=run.seed, **OPTIONS[run.optimizer]
        )
    noise = torch.Generator().manual_seed(run.seed)
    curve = [(0, task.held_out_loss(model))]
    for step, batch in enumerate(task.batches(run.steps, seed=run.seed), 1):
        is_noisy = run.noisy_every and step % run.noisy_every == (run.noisy_every + 1) // 2
        random_tokens = torch.randint(model.config.vocab_size, batch.shape, generator=noise)
        task.backward(model, random_tokens if is_noisy else batch)
        with task.products:
            optimizer.step()
        optimizer.zero_grad()
        if step % max(1, run.steps // run.points) == 0 or step == run.steps:
            curve.append((step, task.held_out_loss(model)))
            print(
                f"{run.optimizer}, lr {run.lr:g}, seed {run.seed}, step {step}: {curve[-1][1]:.4f}",
                flush=True,
            )
    return curve


def report(curves: dict[Run, Curve]) -> None:
    """Compares each optimizer with the first, at the same learning rate."""
    ends: dict[float, dict[str, list[float]]] = {}
    for run, curve in curves.items():
        ends.setdefault(run.lr, {}).setdefault(run.optimizer, []).append(curve[-1][1])
    starts = {run.optimizer: curve[0][1] for run, curve in curves.items()}
    for lr, by_optimizer in ends.items():
        print(f"\nlr {lr:g}: the last held-out loss for each seed, and their mean")
        reference = statistics.mean(next(iter(by_optimizer.values())))
        for name, losses in by_optimizer.items():
            mean, each = statistics.mean(losses), " ".join(f"{loss:.4f}" for loss in losses)
            share = (starts[name] - mean) / (starts[next(iter(by_optimizer))] - reference)
            print(
                f"{LABELS[name]:<30}{each}   {mean:.4f}   {mean / reference - 1:+.2%}   "
                f"from {starts[name]:.4f}, {share:.1%} of the first one's fall"
            )


def plot(curves: dict[Run, Curve], path: Path) -> None:
    first = next(iter(curves))
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    styles = dict(zip(LABELS, itertools.cycle(("k-", "C0o--", "C2^:", "C3s-", "C4o--", "C1^:"))))
    for run, curve in curves.items():
        if (run.lr, run.seed) == (first.lr, first.seed):
            steps, losses = zip(*curve, strict=True)
            axes.plot(steps, losses, styles[run.optimizer], label=LABELS[run.optimizer], ms=4)
    axes.set(xlabel="step", ylabel="held-out loss", title=f"{first.model}, lr {first.lr:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench convergence", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--lr", type=float, nargs="+", default=[2e-5])
    parser.add_argument("--seeds", type=int, default=1, metavar="N")
    parser.add_argument("--optimizers", nargs="+", choices=LABELS, default=UNCLIPPED)
    parser.add_argument(
        "--noisy-every", type=int, default=0, metavar="N", help="1 batch in N is of random tokens"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="of the first lr and seed")
    parser.add_argument(
        "--log", type=Path, metavar="FILE", help="keeps finished runs, which are not run again"
    )
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    if arguments.noisy_every < 0 or arguments.noisy_every == 1:
        parser.error("--noisy-every must be at least 2, or 0 for none")

    log, points = arguments.log, 6 if arguments.plot else 1
    lines = log.read_text().splitlines() if log and log.exists() else []
    logged = {Run(*run): curve for run, curve in map(json.loads, lines)}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    task = Task(arguments.model, default_text(), device)
    curves = {}
    for name, lr, seed in itertools.product(
        arguments.optimizers, arguments.lr, range(arguments.seeds)
    ):
        run = Run(arguments.model, arguments.steps, points, name, lr, seed, arguments.noisy_every)
        curves[run] = logged.get(run) or train(task, run)
        if log and run not in logged:
            with log.open("a") as file:
                print(json.dumps([run, curves[run]]), file=file)
    report(curves)
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
