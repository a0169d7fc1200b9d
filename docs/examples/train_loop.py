"""Fine-tunes a language model on a text file, with no word of offstep."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("--max_steps", type=int, default=20)
parser.add_argument("--tokens", type=int, default=128)
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(arguments.text.read_text("utf-8-sig"), return_tensors="pt").input_ids
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

for batch in tokens.split(arguments.tokens, dim=1)[: arguments.max_steps]:
    loss = model(batch.cuda(), labels=batch.cuda()).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")
