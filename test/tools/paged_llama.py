"""Trains a paged Llama on the simulated GPU, and prints the peak memory of each run as JSON."""

import gc
import json
import sys

import peft
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import offstep
from simgpu import control

SEQUENCE_TOKENS = 16  # so that attention's scores, which a fused kernel never stores, are small


def fused_attention(*arguments, **options):
    """Keeps only its inputs for backward, as a GPU's kernel does, and the simulator's does not."""
    return checkpoint(sdpa_attention_forward, *arguments, use_reentrant=False, **options)


def peak_memory(folder, tokens, options, recompute=False, activations=False, lora_rank=0):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="fused"
    )
    if recompute:
        model.activation_checkpointing_enable()
    if lora_rank:
        lora = peft.LoraConfig(r=lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    pager = offstep.page(model.train(), "cuda", activations=activations)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = offstep.AdamW(trained, max_grad_norm=1.0, **options)
    shape = (tokens // SEQUENCE_TOKENS, SEQUENCE_TOKENS)
    batch = torch.randint(config.vocab_size, shape).cuda()
    for _ in range(2):
        outputs = model(batch, labels=batch, use_cache=False)
        paging = pager.stats()
        outputs.loss.backward()
        del outputs
        optimizer.step()
        optimizer.zero_grad()
    host = paging["host_bytes"] + paging["activation_bytes"] + optimizer.stats()["host_bytes"]
    gpu = torch.cuda.max_memory_allocated() - before
    optimizer.close()
    pager.close()
    return {"peak_gpu_bytes": gpu, "host_bytes": host, "trained": sum(map(torch.numel, trained))}


if __name__ == "__main__":
    transformers.AttentionInterface.register("fused", fused_attention)
    with control.settings(delay_us=0):
        print(json.dumps([peak_memory(**run) for run in json.loads(sys.argv[1])]))
