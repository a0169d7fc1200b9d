import copy
import inspect
import mmap
import os
import subprocess
import sys
import textwrap
import traceback
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn

import offstep
from offstep._native.engine import Engine
from offstep._torch.interception import CAN_LOCK

# Tensors on both sides of the size at which they stop being packed and get a checksum.
SHAPES = [(7,), (130, 257), (3, 5), (1,), (20000,)]
# Each mode's options. The limit of running clipping is never reached, so torch's result is due.
MODES = {
    "default": {},
    "offload_gradients": {"offload_gradients": True},
    "step_in_backward": {"step_in_backward": True},
    "running": {"step_in_backward": True, "clipping": "running", "max_grad_norm": 1e9},
}
PRECISIONS = {
    "bf16": (torch.bfloat16, {}),
    "bf16-master": (torch.bfloat16, {"master_weights": True}),
    "bf16-master-fp32": (torch.bfloat16, {"master_weights": True, "moments": "fp32"}),
    "bf16-int8": (torch.bfloat16, {"moments": "int8"}),
    "fp16": (torch.float16, {}),
    "fp32": (torch.float32, {}),
}


@dataclass(frozen=True)
class Route:
    device: str
    transfer: str

    def adamw(self, params, **options):
        return offstep.AdamW(params, transfer=self.transfer, **options)

    def params(self, dtype=torch.float32, shapes=SHAPES):
        return [nn.Parameter(noise(s, i).to(self.device, dtype)) for i, s in enumerate(shapes)]

    def model(self, dtype=torch.float32):
        torch.manual_seed(0)
        layers = [nn.Linear(16, 160), nn.Tanh(), nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 4)]
        return nn.Sequential(*layers).to(self.device, dtype)


needs_locks = pytest.mark.skipif(not CAN_LOCK, reason="this PyTorch cannot lock a storage")
IN_PLACE = Route("cpu", "in_place")


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def private_zeros(size):
    """Memory that costs nothing until it is written."""
    no_reserve = 0x4000
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)


def loss_of(model, seed):
    first = next(model.parameters())
    return model(noise((8, 16), seed).to(first.device, first.dtype)).float().square().mean()


def train(model, optimizer, steps, micro_batches=1, after_backward=lambda: None):
    for step in range(steps):
        for batch in range(micro_batches):
            loss_of(model, 100 * step + batch).backward()
        after_backward()
        optimizer.step()
        model.zero_grad()


def backward_with(params, gradients):
    """A backward that gives the parameters these gradients, from the last to the first."""
    pairs = [(p, g) for p, g in zip(params, gradients, strict=True) if g is not None]
    sum((p * g.to(p.device, p.dtype)).sum() for p, g in pairs).backward()


def accumulate(optimizer, params, micro_batches):
    """Each micro-batch is a list of gradients. All but the last only accumulate."""
    with optimizer.accumulating():
        for gradients in micro_batches[:-1]:
            backward_with(params, gradients)
    backward_with(params, micro_batches[-1])


def noise_like(params, seed, scale=1.0):
    return [scale * noise(param.shape, 1000 * (seed + 1) + i) for i, param in enumerate(params)]


class OverwritesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(100)


def give_gradients(params, seed):
    for i, param in enumerate(params):
        param.grad = noise(param.shape, 1000 * (seed + 1) + i).to(param.device, param.dtype)


def run(optimizer, params, seeds):
    for seed in seeds:
        give_gradients(params, seed)
        optimizer.step()


class Twin:
    """torch.optim.AdamW on CPU copies of some parameters."""

    def __init__(self, params, dtype=torch.float32, groups=lambda copies: copies, **options):
        self.params = list(params)
        self.copies = [nn.Parameter(p.detach().to("cpu", dtype, copy=True)) for p in self.params]
        self.optimizer = torch.optim.AdamW(groups(self.copies), **options)

    def step(self, max_norm=None):
        for param, twin in zip(self.params, self.copies, strict=True):
            twin.grad = None if param.grad is None else param.grad.to("cpu", twin.dtype, copy=True)
        if max_norm is not None:
            nn.utils.clip_grad_norm_(self.copies, max_norm)
        self.optimizer.step()

    def step_beside(self, optimizer, seeds):
        for seed in seeds:
            give_gradients(self.params, seed)
            self.step()
            optimizer.step()

    def check(self, optimizer):
        assert_matches(optimizer, self.params, self.optimizer, self.copies)


def master_value(param, entry):
    param = param.detach().cpu()
    remainder = entry.get("master_remainder")
    if remainder is None:
        return param
    if param.dtype == torch.bfloat16:
        return ((param.view(torch.int16).int() << 16) + remainder.int()).view(torch.float32)
    exponent = param.double().abs().log2().floor().clamp(min=-14)
    return param.double() + remainder.double() * 2 ** (exponent - 10 - 15)


def assert_matches(optimizer, params, reference, reference_params, atol=2e-6):
    """Weights, moments and step counts agree to fp32's rounding."""
    optimizer.wait()
    for param, expected in zip(params, reference_params, strict=True):
        ours, theirs = optimizer.state.get(param, {}), reference.state.get(expected, {})
        assert theirs.keys() == ours.keys() - {"master_remainder"}
        found = master_value(param, ours).double()
        torch.testing.assert_close(found, expected.detach().cpu().double(), rtol=1e-5, atol=atol)
        for key, value in theirs.items():
            scale = value.abs().max().item() if value.numel() and key != "step" else 0
            torch.testing.assert_close(
                ours[key].double(), value.cpu().double(), rtol=1e-5, atol=atol * scale
            )


def snapshot(optimizer):
    optimizer.wait()
    weights = [p.detach().cpu().clone() for g in optimizer.param_groups for p in g["params"]]
    return weights, copy.deepcopy(optimizer.state_dict()["state"])


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def late_steps():
    """Lets no update start until something waits for it, so that an unguarded read is stale."""
    call, held = Engine.call, []

    def delayed(engine, name, *arguments):
        if held and name != "set_stream":
            call(engine, "step", held.pop())
        if name == "step" and arguments[0].overlap and not arguments[0].gradient_count:
            held.append(arguments[0])
        else:
            call(engine, name, *arguments)

    return mock.patch.object(Engine, "call", delayed)


def is_in_a_kernel(frame):
    """The simulator's kernels are Python, where a real one could not be interrupted."""
    names = (x.f_globals.get("__name__", "") for x, _ in traceback.walk_stack(frame))
    return any(name.startswith("simgpu.") for name in names)


def interrupted(count, action):
    """Raises KeyboardInterrupt in the action, at the count-th point where Python could deliver a
    Ctrl-C. Returns False if the action ended before that."""
    tests = os.path.dirname(__file__)

    def profile(frame, event, _):
        nonlocal count
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # Python could be closing it
        if event in ("call", "c_return") and not is_generator:
            count -= not frame.f_code.co_filename.startswith(tests)
            if count < 0 and not is_in_a_kernel(frame):
                raise KeyboardInterrupt  # which also removes this function

    # torch's own contexts do not survive every interrupt, and a finalizer cannot raise one.
    with torch.enable_grad(), mock.patch.object(sys, "unraisablehook", lambda _: None):
        try:
            sys.setprofile(profile)
            action()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
    return count < 0


def python(script, **environment):
    """Runs a script in a process of its own, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
