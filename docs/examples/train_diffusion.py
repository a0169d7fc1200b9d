"""Trains a Diffusers UNet on images of stripes, with Accelerate and no word of offstep."""

import argparse

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--max_steps", type=int, default=20)
arguments = parser.parse_args()

torch.manual_seed(0)
accelerator, scheduler = Accelerator(), DDPMScheduler()
unet = UNet2DModel.from_pretrained(arguments.model)
shape = (4, unet.config.in_channels, unet.config.sample_size, unet.config.sample_size)
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), lr=1e-3))

for _ in range(arguments.max_steps):
    images = torch.randn(*shape[:3], 1).sign().expand(shape).to(accelerator.device)
    noise = torch.randn(shape).to(accelerator.device)
    times = torch.randint(1000, shape[:1]).to(accelerator.device)
    predicted = unet(scheduler.add_noise(images, noise, times), times).sample
    loss = torch.nn.functional.mse_loss(predicted, noise)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.4f}")
