"""Runs a test in real processes, one for each rank, and the models that such tests train."""

import datetime
import gc
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gpus import needs_gpus, require_no_violations
from support import Route, assert_same_bits, noise

# Importing PyTorch takes seconds, so ranks are forked from a process that has done only that.
_PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = ["pytest", "offstep", "torch._dynamo", "torch.distributed.checkpoint"]
_PROCESSES.set_forkserver_preload(PRELOADED)


def preload(*modules):
    _PROCESSES.set_forkserver_preload([*PRELOADED, *modules])


@dataclass(frozen=True)
class World(Route):
    size: int
    timeout_seconds: float = 60
    launched: bool = False  # with torchrun's variables

    @property
    def rank(self):
        return dist.get_rank()

    def sliced(self, params, **options):
        return self.adamw(params, process_group=dist.group.WORLD, **options)

    def mesh(self, *shape):
        from torch.distributed.device_mesh import init_device_mesh

        names = ("replicate", "shard")[-len(shape) :] if shape else None
        return init_device_mesh(self.device, shape or (self.size,), mesh_dim_names=names)


TWO = pytest.param(World("cpu", "in_place", 2), id="2-in_place")
THREE = pytest.param(World("cpu", "stream", 3), id="3-stream")
EVERY_GPU = pytest.param(
    World("cuda", "auto", torch.cuda.device_count()), id="nccl", marks=needs_gpus()
)


def on_ranks(*worlds):
    """The test takes `world`, and its body runs on every rank."""
    return pytest.mark.parametrize("world", worlds or [TWO, THREE, EVERY_GPU])


def _rank_main(module, name, arguments, rank, folder):
    world = arguments["world"]
    try:
        gc.freeze()  # or a collection would copy every page of the parent
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        for names, value in [
            ("RANK LOCAL_RANK", rank),
            ("WORLD_SIZE LOCAL_WORLD_SIZE", world.size),
        ]:
            os.environ.update(dict.fromkeys(names.split() if world.launched else (), str(value)))
        torch.set_num_threads(1)
        torch.manual_seed(0)
        if world.device == "cuda":
            torch.cuda.set_device(rank)
        dist.init_process_group(
            "nccl" if world.device == "cuda" else "gloo",
            store=dist.FileStore(f"{folder}/store", world.size),
            rank=rank,
            world_size=world.size,
            timeout=datetime.timedelta(seconds=world.timeout_seconds),
        )
        getattr(importlib.import_module(module), name)(**arguments)
        require_no_violations()
        Path(folder, f"{rank}.passed").touch()
    except BaseException:
        Path(folder, f"{rank}.failed").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    time.sleep(3600)  # leaving would cut off the ranks that are still receiving


def run_on_ranks(function, **arguments):
    """Fails unless every rank gets to the end, or ends its own process with status 0."""
    with tempfile.TemporaryDirectory() as folder:
        where = (function.__module__, function.__name__, arguments)
        ranks = [
            _PROCESSES.Process(target=_rank_main, args=(*where, rank, folder))
            for rank in range(arguments["world"].size)
        ]

        def passed(rank):
            return Path(folder, f"{rank}.passed").exists() or ranks[rank].exitcode == 0

        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + 150
            while not all(map(passed, range(len(ranks)))):
                if any(process.exitcode for process in ranks) or time.monotonic() > deadline:
                    reports = [path.read_text() for path in sorted(Path(folder).glob("*.failed"))]
                    codes = [process.exitcode for process in ranks]
                    pytest.fail("\n".join([f"exit codes {codes}", *reports]), pytrace=False)
                time.sleep(0.01)
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    if "world" not in names:
        return None
    run_on_ranks(pyfuncitem.function, **{name: pyfuncitem.funcargs[name] for name in names})
    return True


class Net(nn.Module):
    """Has sizes that 2 and 3 do not divide, and tensors with fewer elements or rows than ranks."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(
            nn.Linear(16, 211), nn.Tanh(), nn.Linear(211, 301), nn.Tanh(), nn.Linear(301, 1)
        )

    def forward(self, x):
        first = next(self.parameters())
        return (self.layers(x.to(first.dtype)).float() - 1).square().mean()


def batch(step, rank, micro_batch=0):
    return noise((4, 16), 1000 * step + 10 * rank + micro_batch)


STAGES = {
    "zero1": {},
    "zero1-ddp": {"reduce_gradients": False},
    "zero2": {"offload_gradients": True},
    "fsdp": {},
    "fsdp-offload": {"offload_gradients": True},
}


def shard(model, mesh, **options):
    from torch.distributed.fsdp import fully_shard

    for layer in model.layers[::2]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def build(world, stage, dtype=torch.float32, seed=0, **options):
    """Returns the model, what to call for a loss, and the optimizer."""
    model = Net(seed).to(world.device, dtype)
    options = {"bucket_bytes": 50_000, "eps": 1e-5, **STAGES[stage], **options}
    if stage.startswith("fsdp"):
        return shard(model, world.mesh()), model, world.adamw(model.parameters(), **options)
    wrapped = nn.parallel.DistributedDataParallel(model) if stage == "zero1-ddp" else model
    return model, wrapped, world.sliced(model.parameters(), **options)


def train_steps(world, call, optimizer, steps, micro_batches=1):
    for step in steps:
        for micro_batch in range(micro_batches):
            call(batch(step, world.rank, micro_batch).to(world.device)).backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(tensor):
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.cpu().clone()


def whole_state(optimizer):
    """Every weight and all the state, on every rank."""
    optimizer.wait()
    weights = [whole(p) for group in optimizer.param_groups for p in group["params"]]
    optimizer.consolidate_state_dict(to=0)
    state = [optimizer.state_dict()["state"] if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(state)
    return weights, {i: {k: v.clone() for k, v in entry.items()} for i, entry in state[0].items()}


def assert_same_on_all_ranks(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    for other in found:
        assert_same_bits(other, found[0])


class Whole:
    """One process that runs torch.optim.AdamW on every rank's batches."""

    def __init__(self, world, model=None, **options):
        self.world, self.model = world, model or Net()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), eps=1e-5, **options)

    def step(self, step, micro_batches=1, max_norm=float("inf"), ranks=None, divisor=None):
        for rank in range(self.world.size) if ranks is None else ranks:
            for micro_batch in range(micro_batches):
                loss = self.model(batch(step, rank, micro_batch))
                (loss / (divisor or self.world.size)).backward()
        return self.finish(max_norm)

    def finish(self, max_norm=float("inf")):
        gradients = [
            p.grad.double().flatten() for p in self.model.parameters() if p.grad is not None
        ]
        norm = torch.cat(gradients).norm().item()
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return pytest.approx(norm, rel=1e-5)

    def check(self, optimizer):
        weights, state = whole_state(optimizer)
        assert_same_on_all_ranks(weights)
        expected = [param.detach() for param in self.model.parameters()]
        torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-5)
        theirs = self.optimizer.state_dict()["state"]
        assert state.keys() == theirs.keys()
        for index, entry in theirs.items():
            for key, value in entry.items():
                margin = (
                    0 if key == "step" or not value.numel() else 1e-4 * value.abs().max().item()
                )
                torch.testing.assert_close(state[index][key], value, rtol=0, atol=margin)
