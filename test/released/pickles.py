"""Whole objects as torch.save writes them, which name offstep's modules and classes.

Run it on each release, with a file's name, and keep that file.
"""

import sys

import torch
from torch import nn

import offstep
from offstep.compat import CPUOffloadOptimizer, DeepSpeedCPUAdam

MAKERS = {
    "plain": lambda params: offstep.AdamW(params, max_grad_norm=0.5, moments="fp32"),
    "overlapped": lambda params: offstep.AdamW(params, offload_gradients=True, transfer="stream"),
    "torchao": lambda params: CPUOffloadOptimizer(params, offload_gradients=True),
    "deepspeed": DeepSpeedCPUAdam,
    "installed": lambda params: (offstep.install(), torch.optim.AdamW(params))[1],
}


def step(model, optimizer):
    sum((param * (1 + i)).sum() for i, param in enumerate(model.parameters())).backward()
    optimizer.step()
    optimizer.zero_grad()


def trained(name):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    optimizer = MAKERS[name](model.parameters())
    if name == "overlapped":
        optimizer.overlap_forward(model)
    step(model, optimizer)
    optimizer.wait()
    return model, optimizer


if __name__ == "__main__":
    torch.save({name: trained(name) for name in MAKERS}, sys.argv[1])
