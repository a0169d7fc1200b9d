"""The average of the weights, when each rank holds a part of it."""

import gc

import pytest
import torch
from torch.distributed.algorithms.join import Join

from averages import Float64Average
from gpus import stall
from ranks import (
    EVERY_GPU,
    STAGES,
    TWO,
    Net,
    batch,
    build,
    on_ranks,
    train_steps,
    whole,
    whole_state,
)
from support import assert_same_bits


def averages_in(optimizer):
    return [entry["ema"] for _, entry in sorted(whole_state(optimizer)[1].items())]


@on_ranks()
def test_every_stage_matches_float64_and_loads_on_one_rank(world, tmp_path):
    for stage in STAGES:
        model, call, optimizer = build(world, stage, lr=0.1, ema_decay=0.5)
        expected, x = Float64Average(model.parameters(), 0.5, whole), batch(9, 0).to(world.device)
        for step in range(3):
            if step == 2 and stage != "zero1-ddp":
                expected.params[2].requires_grad_(False)
            train_steps(world, call, optimizer, [step])
            expected.update()
        before, twin = whole_state(optimizer), Net().to(world.device)
        with torch.no_grad():
            trained = model(x)  # after which FSDP keeps the root's weights
            with optimizer.averaged_weights():
                expected.check_weights()
                torch.nn.utils.vector_to_parameters(
                    torch.cat([v.flatten() for v in expected.values]).to(x), twin.parameters()
                )
                torch.testing.assert_close(model(x), twin(x))
            assert model(x) == trained
        assert_same_bits(whole_state(optimizer), before)
        expected.check(averages_in(optimizer))

        optimizer.save(tmp_path)
        alone = world.adamw(twin.parameters(), ema_decay=0.5)
        alone.load(tmp_path)
        expected.check([alone.state[param]["ema"] for param in twin.parameters()])
        optimizer.close()


@on_ranks(TWO)
def test_fsdps_root_gathers_its_weights_again(world):
    from torch.distributed.fsdp import fully_shard

    model, x = fully_shard(Net(), mesh=world.mesh()), batch(9, 0)
    optimizer = world.adamw(model.parameters(), lr=0.1, ema_decay=0.5)
    gc.freeze()
    train_steps(world, model, optimizer, [0])
    with torch.no_grad():
        trained = model(x)
        with optimizer.averaged_weights():
            assert model(x) != trained
        assert model(x) == trained


@on_ranks(EVERY_GPU)
def test_shards_on_the_host_are_not_changed_under_fsdps_copies(world):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    model = fully_shard(Net(), mesh=world.mesh(), offload_policy=CPUOffloadPolicy())
    optimizer, x = world.adamw(model.parameters(), lr=0.1, ema_decay=0.5), batch(9, 0).cuda()
    train_steps(world, model, optimizer, [0])

    def losses(read):
        with torch.no_grad():
            stall()
            trained = read(model(x))
            with optimizer.averaged_weights():
                stall()
                return trained, read(model(x))

    assert tuple(map(float, losses(lambda loss: loss))) == losses(float)


@on_ranks(TWO, EVERY_GPU)
def test_a_rank_that_has_run_out_of_batches_keeps_its_part_moving(world):
    model, call, optimizer = build(world, "zero1", lr=0.1, ema_decay=0.5)
    expected = Float64Average(model.parameters(), 0.5, whole)
    with Join([optimizer]):
        for step in range(3 if world.rank == 0 else 1):
            expected.params[2].requires_grad_(step == 0)
            train_steps(world, call, optimizer, [step])
            expected.update()
    found = averages_in(optimizer)
    if world.rank == 0:
        expected.check(found)


@on_ranks(TWO)
def test_ranks_must_agree_on_the_decay(world):
    with pytest.raises(ValueError, match=r"ema_decay=0\.9999999, where rank 1 has ema_decay=0\.5"):
        _, call, optimizer = build(world, "zero1", ema_decay=[0.9999999, 0.5][world.rank])
        train_steps(world, call, optimizer, [0])
