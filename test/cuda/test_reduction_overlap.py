"""ZeRO-2 reduces gradients while backward goes on, and the host stays ahead of the GPU."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gpus import simulating
from ranks import EVERY_GPU, assert_same_on_all_ranks, on_ranks
from simgpu import streams

on_gpus = on_ranks(EVERY_GPU)
LAYERS = 16
# On two ranks a matrix takes three collectives, and eight buckets are as large as four matrices.
BUCKET_BYTES, MATRIX_ELEMENTS = 3 << 18, 3 << 18


class Chain:
    """Layers of a bf16 matrix and a small fp32 gain. `before` runs in backward, ahead of each."""

    def __init__(self, world, **options):
        kinds = [(MATRIX_ELEMENTS, torch.bfloat16), (8, torch.float32)]
        self.layers = [
            [nn.Parameter(torch.zeros(size, dtype=dtype, device="cuda")) for size, dtype in kinds]
            for _ in range(LAYERS)
        ]
        params = [param for layer in self.layers for param in layer]
        options |= {"offload_gradients": True, "bucket_bytes": BUCKET_BYTES}
        self.optimizer, self.world = world.sliced(params, **options), world
        self.backward()  # in which the ranks agree on the order
        self.optimizer.zero_grad()

    def backward(self, before=lambda layer: None):
        loss = torch.zeros((), device="cuda")
        for number, layer in reversed(list(enumerate(self.layers))):
            loss = loss + sum((x * (number + 2 * self.world.rank)).sum() for x in layer)
            loss.register_hook(lambda _, number=number: before(number))
        loss.backward()

    def check(self):
        for number, layer in enumerate(self.layers):
            for param in layer:
                expected = (number + self.world.size - 1) * param.numel() ** 0.5
                found = torch.linalg.vector_norm(param.grad, dtype=torch.float32).item()
                assert found == pytest.approx(expected, rel=1e-4)


@on_gpus
@pytest.mark.parametrize("first", [0, 9])
def test_hooks_return_while_the_gpu_has_yet_to_compute_their_gradients(world, first):
    chain, gate, was_opened = Chain(world), threading.Event(), []

    def before(layer):
        if layer == first:
            stream = torch.cuda.current_stream().cuda_stream
            streams.enqueue(stream, lambda: was_opened.append(gate.wait(20)), False, 0)
        elif layer == first + 2:
            gate.set()

    chain.backward(before)
    assert was_opened == [True]
    chain.check()


@on_gpus
def test_most_is_reduced_in_backward_and_in_one_order_with_the_models_collectives(world):
    chain, counts = Chain(world), []

    def before(_):
        counts.append(chain.optimizer.stats()["collectives"])
        dist.all_reduce(torch.ones(1, device="cuda"))

    with simulating(delay_us=3000 * world.rank, seed=world.rank):
        chain.backward(before)
    assert_same_on_all_ranks(counts)
    assert counts[-1] - counts[0] >= 3 * (LAYERS - 6)
    chain.check()
