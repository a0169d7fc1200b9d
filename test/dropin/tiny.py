"""A small real architecture, its data, and the ways in which each framework is run."""

import os

import pytest
import torch
import transformers

from ranks import World, on_ranks

ONE = World("cpu", "stream", 1)
TWO = World("cpu", "in_place", 2, launched=True)
on_one, on_two = on_ranks(pytest.param(ONE, id="1")), on_ranks(pytest.param(TWO, id="2"))
every_way = pytest.mark.parametrize(
    ("world", "options"),
    [
        pytest.param(ONE, {}, id="plain"),
        pytest.param(ONE, {"offload_gradients": True, "overlap_forward": True}, id="offload"),
        pytest.param(TWO, {}, id="ddp"),
        pytest.param(TWO, {"shard": True}, id="zero2"),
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


def force_fsdp2(accelerator):
    """Accelerate offers FSDP2 only on GPUs, though it runs on the CPU too."""
    from accelerate import PartialState
    from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

    state = accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
    )
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
