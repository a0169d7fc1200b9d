from __future__ import annotations

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

from finetune.text import InputError, default_text, read_text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/dev run", description="Fine-tunes a model in bf16 through offstep's pipeline."
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        metavar="NAME",
        help="a causal language model on the Hugging Face Hub, or a folder (default: %(default)s)",
    )
    parser.add_argument("--steps", type=int, default=40, metavar="N", help="default: %(default)s")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="save the run here at the end")
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="go on from a saved run")
    parser.add_argument(
        "--page", action="store_true", help="keep the weights in host memory, with offstep.page"
    )
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    if arguments.resume and not arguments.resume.is_dir():
        parser.error(f"--resume: there is no folder {arguments.resume}")
    if arguments.save:  # found out now, and not after training
        try:
            arguments.save.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=arguments.save).close()
        except OSError as error:
            parser.error(f"--save: cannot write in {arguments.save}: {error.strerror}")
    return arguments


def train(
    model_name: str,
    text: str,
    steps: int,
    resume: Path | None,
    save: Path | None,
    page: bool = False,
) -> None:
    # These take seconds to import, and a mistake in the arguments should not wait for them.
    import torch

    import offstep
    from finetune.resume import resume_run, save_run
    from finetune.task import Task

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"Loading {model_name} ...", flush=True)
    task = Task(model_name, text, device)
    model = task.load_model(torch.bfloat16, moves=not page)
    pager = offstep.page(model, device) if page else None
    optimizer = offstep.AdamW(model.parameters(), lr=5e-5, max_grad_norm=1.0, transfer="stream")
    params = sum(param.numel() for param in model.parameters())
    print(
        f"{params / 1e6:.1f}M bf16 parameters on {device.type}, "
        f"{task.training_windows.numel():,} training tokens",
        flush=True,
    )
    done = resume_run(resume, model, optimizer) if resume else 0
    loss_before = task.held_out_loss(model)

    tokens, step_seconds, start = 0, 0.0, time.perf_counter()
    for step, batch in enumerate(task.batches(steps, done), 1):
        loss = task.backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
        tokens += batch.numel()
        step_seconds += optimizer.stats()["step_seconds"]
        if step in (1, steps) or step % min(10, math.ceil(steps / 20)) == 0:
            elapsed = time.perf_counter() - start
            print(
                f"step {done + step:>4}/{done + steps}   loss {loss:.3f}   {elapsed:5.0f} s",
                flush=True,
            )
    seconds = time.perf_counter() - start
    if save:
        save_run(save, model, optimizer, done + steps)
        print(f"Saved to {save}")

    stats = optimizer.stats()
    paging = pager.stats() if pager else {}
    host_bytes = stats["host_bytes"] + paging.get("host_bytes", 0)
    report = {
        "held-out loss": f"{loss_before:.3f} -> {task.held_out_loss(model):.3f}",
        "tokens a second": f"{tokens / seconds:,.0f}",
        "optimizer step": f"{step_seconds / seconds:.1%} of the time, "
        f"{step_seconds / steps * 1e3:.0f} ms each",
        "host memory": f"{host_bytes / (2 * params):.2f}x the model, {host_bytes / 1e6:.0f} MB",
        "streamed": f"{stats['bytes_to_host'] / 1e9:.2f} GB down, "
        f"{stats['bytes_to_device'] / 1e9:.2f} GB up, on the {stats['backend']} backend",
        "SIMD target": f"{stats['simd_target']}, {stats['threads']} threads",
    }
    if pager:
        report["paged"] = (
            f"{paging['host_bytes'] / 1e6:.0f} MB of weights through "
            f"{paging['peak_device_bytes'] / 1e6:.0f} MB on the device, "
            f"{paging['bytes_to_device'] / 1e9:.2f} GB up, {paging['misses']} misses"
        )
    if device.type == "cuda":
        report["GPU"] = torch.cuda.get_device_name()
        if "simulated" in report["GPU"]:
            report["GPU"] = "simulated on the CPU, so no time above is a GPU's"
    print()
    for name, value in report.items():
        print(f"{name:<17}{value}")


def main() -> None:
    arguments = parse_arguments()
    try:
        text = read_text(arguments.text) if arguments.text else default_text()
        train(
            arguments.model, text, arguments.steps, arguments.resume, arguments.save, arguments.page
        )
    except (InputError, MemoryError) as error:
        sys.exit(f"tools/dev run: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
