"""What a user of a GPU pays for an iteration, as counts: bytes, launches and waits."""

import functools
import gc
import math

import pytest
import torch
from torch import nn

from gpus import GPU
from offstep._native.engine import Engine
from simgpu import control
from support import noise

WIDTH = 128  # so each matrix is just too large to be packed
MATRIX_BYTES = 4 * WIDTH * WIDTH
OFFLOAD, IN_BACKWARD = {"offload_gradients": True}, {"step_in_backward": True}
CLIP = {"max_grad_norm": 0.1}
UNSTACKED = {"bucket_bytes": MATRIX_BYTES}  # as if the matrices were a large model's


def layers(count):
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(count))
    return nn.Sequential(*blocks).cuda()


def added_cost(model, options, overlap=False, clip=lambda params: None):
    """What the optimizer adds to a steady iteration: launches, and waits of the host."""
    x = noise((2, WIDTH), 0).cuda()
    with control.counting() as alone:
        model(x).square().sum().backward()
    model.zero_grad()
    optimizer = GPU.adamw(model.parameters(), **options)
    if overlap:
        optimizer.overlap_forward(model)
    for _ in range(3):
        with control.counting() as cost:
            model(x).square().sum().backward()
            clip(model.parameters())
            optimizer.step()
            optimizer.zero_grad()
    optimizer.close()
    return cost.launches - alone.launches, cost.host_waits - alone.host_waits


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("options", "waits"),
    [({}, 1), (CLIP, 2), (OFFLOAD, 1), (OFFLOAD | CLIP, 1), (IN_BACKWARD, 1)],
    ids=str,
)
def test_waits_are_constant_and_only_a_large_tensors_checksums_add_launches(
    options, waits, overlap
):
    few, many = (added_cost(layers(count), options | UNSTACKED, overlap) for count in (2, 8))
    assert few[1] == many[1] == waits
    # A layer has one large tensor, which gets two checksums of two kernels, and three small ones.
    assert many[0] - few[0] == 4 * (8 - 2)
    assert few[0] - 4 * 2 <= 18


@pytest.mark.parametrize("options", [{}, OFFLOAD, IN_BACKWARD], ids=str)
def test_tensors_of_one_shape_that_fit_in_a_bucket_share_their_checksums_kernels(options):
    few, many = (added_cost(layers(count), options) for count in (4, 12))
    assert many == few


@pytest.mark.parametrize("options", [{}, CLIP, OFFLOAD, IN_BACKWARD], ids=str)
def test_small_tensors_add_no_launch_and_no_wait(options):
    few, many = (
        added_cost(nn.Sequential(*(nn.LayerNorm(WIDTH) for _ in range(count))).cuda(), options)
        for count in (2, 20)
    )
    assert many == few


class Block(nn.Module):
    """Has the seven matrices and two norms of a Llama's layer, in two types."""

    def __init__(self):
        super().__init__()
        linear = (nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16) for _ in range(7))
        self.matrices = nn.Sequential(*linear)
        self.gains = nn.ParameterList(torch.ones(WIDTH) for _ in range(2))

    def forward(self, x):
        return x + self.matrices((x * self.gains[0]).bfloat16()) * self.gains[1]


def blocks(count):
    return nn.Sequential(*(Block() for _ in range(count))).cuda()


def clip_by(way, limit):
    if way == "accelerate":  # and so Transformers' Trainer
        from accelerate import Accelerator

        return functools.partial(Accelerator().clip_grad_norm_, max_norm=limit)
    return functools.partial(nn.utils.clip_grad_norm_, max_norm=limit, foreach=way)


@pytest.mark.parametrize("way", [None, True, False, "accelerate"])
@pytest.mark.parametrize(
    ("options", "limit"), [({}, 0.1), (OFFLOAD, 0.1), (IN_BACKWARD, math.inf)], ids=str
)
def test_torchs_clip_and_the_step_wait_four_times_and_launch_little(options, limit, way):
    few, many = (added_cost(blocks(x), options, clip=clip_by(way, limit)) for x in (3, 6))
    assert few[1] == many[1] <= 4
    assert few[0] <= 3.5 * 9 * 3
    assert many[0] <= 3.5 * 9 * 6


@pytest.mark.parametrize("way", [None, False, "accelerate"])
@pytest.mark.parametrize("options", [{}, OFFLOAD], ids=str)
def test_so_do_they_with_tensors_that_are_too_large_to_stack(options, way):
    clip = clip_by(way, 0.1)
    few, many = (added_cost(blocks(x), options | UNSTACKED, True, clip) for x in (1, 3))
    assert few[1] == many[1] <= 4
    # Without foreach, torch asks for each gradient's norm, and scales each that is on the GPU.
    asked = 0 if way is not False else 1 if options else 2
    assert (many[0] - few[0]) / (9 * 2) - asked <= 3.5


def test_finding_out_which_weights_were_edited_takes_one_more_wait():
    def edit(params):
        for param in params:
            param.data.add_(1)

    assert [added_cost(layers(count), {}, clip=edit)[1] for count in (2, 8)] == [2, 2]


@pytest.mark.parametrize("options", [OFFLOAD, IN_BACKWARD], ids=str)
def test_backward_does_not_wait_for_copies_while_the_gradients_held_are_few(options, monkeypatch):
    model, x, calls, call = layers(8), noise((2, WIDTH), 0).cuda(), [], Engine.call
    optimizer = GPU.adamw(model.parameters(), **options)
    monkeypatch.setattr(Engine, "call", lambda *args: (calls.append(args[1]), call(*args))[1])
    for _ in range(2):
        calls.clear()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    sent = [place for place, name in enumerate(calls) if name == "gradient_ready"]
    assert len(sent) == 4 * 8
    assert {"wait", "before_use", "before_gradient_write"}.isdisjoint(calls[sent[0] : sent[-1]])


def peak_beyond_weights(make_model, x, options, micro_batches=1):
    gc.collect()
    model = make_model()
    weights = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optimizer = GPU.adamw(model.parameters(), **options)
    optimizer.overlap_forward(model)
    for _ in range(2):
        with optimizer.accumulating():
            for _ in range(micro_batches - 1):
                model(x).sum().backward()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.close()
    return torch.cuda.max_memory_allocated() - weights


@pytest.mark.parametrize(
    ("options", "micro_batches", "matrices"),
    [
        ({}, 1, None),
        (OFFLOAD, 1, 4),
        (OFFLOAD | CLIP, 3, 4),
        (IN_BACKWARD, 1, 4),
        (IN_BACKWARD, 3, 4),
    ],
    ids=str,
)
def test_the_peak_is_the_documented_bound(options, micro_batches, matrices):
    """The default budget is two matrices and eight buckets, which hold two more."""
    width, x = 4 * WIDTH, noise((1, 4 * WIDTH), 0).cuda()
    size = 16 * MATRIX_BYTES
    for count in (6, 12):
        peak = peak_beyond_weights(
            lambda n=count: nn.Sequential(
                *(nn.Linear(width, width, False) for _ in range(n))
            ).cuda(),
            x,
            {"bucket_bytes": size // 4, **options},
            micro_batches,
        )
        # The rest is activations and checksums.
        assert 0 <= peak - (matrices or count) * size < count * size // 25


@pytest.mark.parametrize("options", [{}, OFFLOAD, IN_BACKWARD], ids=str)
def test_a_tied_embedding_takes_three_times_its_size_and_no_more(options):
    def tied():
        model = nn.Sequential(nn.Embedding(2000, WIDTH), nn.Linear(WIDTH, 2000, bias=False))
        model[1].weight = model[0].weight
        return model.cuda()

    peak = peak_beyond_weights(tied, torch.tensor([7], device="cuda"), options)
    assert 3 <= peak / (4 * 2000 * WIDTH) < 3.05
