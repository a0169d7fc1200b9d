"""Fine-tunes a language model in bf16 on several ranks, with or without GPUs.

torchrun --standalone --nproc-per-node 2 finetune_ranks.py --stage 2
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import offstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stage", type=int, choices=[1, 2, 3], default=2, help="of ZeRO")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--tokens", type=int, default=32, help="for each rank and step")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()))["input_ids"], device=device)
windows = tokens.unfold(0, arguments.tokens, arguments.tokens)
windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
held_out, windows = windows[:2], windows[2:]
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
model.to(device).eval()  # no dropout, so that the stages can be compared

if arguments.stage == 3:
    mesh = init_device_mesh(device, (world_size,))
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    optimizer = offstep.AdamW(
        model.parameters(), lr=5e-5, max_grad_norm=1.0, offload_gradients=True
    )
    optimizer.overlap_forward(model)
else:  # with no DistributedDataParallel: offstep reduces the gradients
    optimizer = offstep.AdamW(
        model.parameters(),
        lr=5e-5,
        max_grad_norm=1.0,
        process_group=dist.group.WORLD,
        offload_gradients=arguments.stage == 2,
    )


def held_out_loss() -> float:
    with torch.no_grad():
        return float(model(held_out, labels=held_out, use_cache=False).loss)


before = held_out_loss()
for step in range(arguments.steps):
    batch = windows[(step * world_size + rank) % len(windows)][None]
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step + 1}/{arguments.steps}   loss {loss.item():.3f}", flush=True)

megabytes = optimizer.stats()["host_bytes"] / 1e6
print(
    f"rank {rank}: held-out loss {before:.3f} -> {held_out_loss():.3f}, {megabytes:.0f} MB\n",
    end="",
)
dist.barrier()
dist.destroy_process_group()
