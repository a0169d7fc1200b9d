"""A small real architecture, its data, and the ways in which each framework is run."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers

from gpus import needs_gpus
from ranks import World, on_ranks

ONE = World("cpu", "stream", 1)
TWO = World("cpu", "in_place", 2, launched=True)
ONE_GPU = World("cuda", "auto", 1)
TWO_GPUS = World("cuda", "auto", 2, launched=True)


def case(world, *more, name=""):
    on_gpus = world.device == "cuda"
    marks = needs_gpus(world.size) if on_gpus else ()
    return pytest.param(world, *more, id=f"{name or world.size}{'-cuda' * on_gpus}", marks=marks)


on_one, on_two = on_ranks(case(ONE)), on_ranks(case(TWO))
on_one_gpu, on_two_gpus = on_ranks(case(ONE_GPU)), on_ranks(case(TWO_GPUS))
every_way = pytest.mark.parametrize(
    ("world", "options"),
    [
        case(ONE, {}, name="plain"),
        case(ONE_GPU, {"offload_gradients": True, "overlap_forward": True}, name="offload"),
        case(TWO, {}, name="ddp"),
        case(TWO_GPUS, {"shard": True}, name="zero2"),
    ],
)
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # read, but the group is made already


def llama(width=32, vocabulary=64):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def examples(count=48):
    """Each with its own number of tokens that count."""
    tokens = torch.randint(8, (count, 12), generator=torch.Generator().manual_seed(1))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < i % 7, -100)}
        for i, row in enumerate(tokens)
    ]


def assert_same_run(found, expected):
    """Each is a list of losses, norms and so on, with a row for each step."""
    assert len(expected) == 6
    assert min(row[1] for row in expected) > 0.3  # so clipping was at work
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=2e-4, atol=0)


def has_gpus():
    """Whether this test's world is on them."""
    return dist.get_backend() == "nccl"
