"""ZeRO-3: parameters that FSDP2 has sharded."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ranks import (
    EVERY_GPU,
    THREE,
    TWO,
    Net,
    Whole,
    World,
    assert_same_on_all_ranks,
    batch,
    build,
    on_ranks,
    shard,
    train_steps,
    whole,
    whole_state,
)
from support import PRECISIONS, assert_same_bits

FOUR = pytest.param(World("cpu", "stream", 4), id="4")
MODES = {
    "plain": {"max_grad_norm": 0.5},
    "offload": {"max_grad_norm": 0.5, "offload_gradients": True},
    "in_backward": {"step_in_backward": True},
}


def follows_one_process(world, model, optimizer, limit):
    reference = Whole(world)
    for step in range(3):
        train_steps(world, model, optimizer, [step])
        norm = reference.step(step, max_norm=limit or math.inf)
        assert optimizer.stats()["grad_norm"] == (norm if limit else None)
    reference.check(optimizer)


@on_ranks()
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_overlaps_forward_with_and_without_cpu_offload(world, mode):
    from torch.distributed.fsdp import CPUOffloadPolicy

    for policy in ({}, {"offload_policy": CPUOffloadPolicy(pin_memory=world.device == "cuda")}):
        model = shard(Net().to(world.device), world.mesh(), **policy)
        optimizer = world.adamw(model.parameters(), eps=1e-5, **MODES[mode])
        optimizer.overlap_forward(model)
        follows_one_process(world, model, optimizer, MODES[mode].get("max_grad_norm"))


@on_ranks(THREE)
def test_a_prefetch_waits_for_the_shards_that_it_gathers(world):
    from offstep._weights.updates import Updates

    model, _, optimizer = build(world, "fsdp-offload")
    model.layers[0].set_modules_to_forward_prefetch([model.layers[2], model.layers[4]])
    optimizer.overlap_forward(model)
    train_steps(world, model, optimizer, [0])

    awaited, seen, original = [], [], Updates.wait_for
    Updates.wait_for = lambda self, bound: (awaited.append(bound.index), original(self, bound))
    gathers = model.layers[0].weight.device_mesh.get_group()._get_sequence_number_for_group
    start = gathers()
    model.layers[0].register_forward_hook(
        lambda *_: seen.append((sorted(awaited), gathers() - start))
    )
    model(batch(1, world.rank))
    assert seen == [([0, 1, 2, 3, 4, 5], 3)]


@on_ranks(FOUR)
@pytest.mark.parametrize("mode", MODES)
def test_hsdp_counts_each_shard_once_and_keeps_replicas_identical(world, mode):
    mesh = world.mesh(2, 2)
    model = shard(Net(), mesh)
    optimizer = world.adamw(model.parameters(), eps=1e-5, **MODES[mode])
    follows_one_process(world, model, optimizer, MODES[mode].get("max_grad_norm"))
    for dtype, options in PRECISIONS.values():
        model = shard(Net().to(dtype), mesh)
        optimizer = world.adamw(model.parameters(), **MODES[mode], **options)
        train_steps(world, model, optimizer, range(2))
        assert_same_on_all_ranks([whole(param) for param in model.parameters()])


@on_ranks(THREE, EVERY_GPU)
def test_shards_are_rounded_as_the_whole_tensor_is(world):
    from torch.distributed.tensor import distribute_tensor

    model, _, optimizer = build(world, "fsdp", torch.bfloat16)
    alone = Net().to(world.device, torch.bfloat16)
    single = world.adamw(alone.parameters(), eps=1e-5)
    for step in range(2):
        alone(batch(step, 0).to(world.device)).backward()
        for param, twin in zip(model.parameters(), alone.parameters(), strict=True):
            param.grad = distribute_tensor(twin.grad, param.device_mesh, param.placements)
        optimizer.step()
        single.step()
    expected = [whole(p) for p in alone.parameters()], single.state_dict()["state"]
    assert_same_bits(whole_state(optimizer), expected)


@on_ranks()
def test_torchs_own_clipping_works_on_offloaded_shards(world):
    model, _, optimizer = build(world, "fsdp-offload")
    reference = Whole(world)
    for step in range(2):
        for micro_batch in range(2):
            model.set_requires_gradient_sync(step == 0 or micro_batch == 1)
            model(batch(step, world.rank, micro_batch).to(world.device)).backward()
        norm = whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        model.zero_grad()
        assert norm.item() == reference.step(step, 2, 0.5)
    reference.check(optimizer)


def partly_sharded(world):
    from torch.distributed.fsdp import fully_shard

    model = Net().to(world.device)
    fully_shard(model.layers[2], mesh=world.mesh())
    return model, [*model.layers[0].parameters(), *model.layers[4].parameters()]


@on_ranks()
def test_replicated_tensors_beside_shards_count_once(world):
    model, plain = partly_sharded(world)
    for param in plain:
        param.register_hook(lambda g: (dist.all_reduce(mean := g / world.size), mean)[1])
    optimizer = world.adamw(model.parameters(), eps=1e-5, max_grad_norm=0.5)
    follows_one_process(world, model, optimizer, 0.5)


@on_ranks()
@pytest.mark.parametrize("mode", ["plain", "offload"])
def test_with_a_process_group_they_are_reduced_and_sliced(world, mode):
    model, _ = partly_sharded(world)
    optimizer = world.sliced(model.parameters(), eps=1e-5, **MODES[mode])
    follows_one_process(world, model, optimizer, 0.5)


@on_ranks(TWO)
def test_one_that_backward_has_stepped_unreduced_is_named_at_the_first_step(world):
    model, _ = partly_sharded(world)
    optimizer = world.adamw(model.parameters(), step_in_backward=True)
    with pytest.raises(ValueError, match=r"gradient of parameter 0 .* nothing has averaged it"):
        train_steps(world, model, optimizer, [0])


@on_ranks(TWO)
def test_a_replicated_tensor_whose_gradient_was_not_reduced_is_named(world):
    model, _ = partly_sharded(world)
    optimizer = world.adamw(model.parameters(), max_grad_norm=1)
    with pytest.raises(ValueError, match=r"gradient of parameter 0 .* nothing has averaged it"):
        train_steps(world, model, optimizer, [0])
    model.zero_grad()
    model(batch(0, 0)).backward()
    optimizer.step()
    with pytest.raises(ValueError, match=r"same elements of parameter 0 .* different gradients"):
        train_steps(world, model, optimizer, [1])


@on_ranks(TWO)
def test_a_parameter_that_is_each_ranks_own_is_not_overwritten(world):
    model, plain = partly_sharded(world)
    plain[0].data.fill_(world.rank)
    with pytest.raises(ValueError, match="give it another optimizer"):
        train_steps(world, model, world.adamw(model.parameters()), [0])
    assert (plain[0] == world.rank).all()


@on_ranks(TWO)
def test_a_plain_tensor_that_one_rank_leaves_unused_does_not_disturb_fsdps_collectives(world):
    model, _ = partly_sharded(world)
    extra = nn.Parameter(torch.ones(3))
    optimizer = world.sliced([*model.parameters(), extra], offload_gradients=True, bucket_bytes=1)
    for step in range(2):
        loss = model(batch(step, world.rank))
        (loss + extra.sum() if world.rank else loss).backward()
    assert extra.grad.norm().item() == pytest.approx(3**0.5)
    optimizer.step()


@on_ranks(TWO)
def test_an_optimizer_made_before_sharding_says_that_it_trains_nothing(world):
    model = Net()
    optimizer = world.adamw(model.parameters())
    with pytest.warns(RuntimeWarning, match="as fully_shard does"):
        train_steps(world, shard(model, world.mesh()), optimizer, [0])


@on_ranks(TWO)
def test_the_model_may_be_sharded_after_the_optimizer_is_made(world):
    model = Net()
    optimizer = world.adamw(model.parameters(), eps=1e-5, **MODES["offload"])
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = list(shard(model, world.mesh()).parameters())
    follows_one_process(world, model, optimizer, 0.5)


@on_ranks(TWO)
def test_shards_along_another_dimension_train_too(world):
    from torch.distributed.tensor import Partial, Shard, distribute_tensor

    mesh, start = world.mesh(), torch.randn(3, 10)
    param, twin = nn.Parameter(distribute_tensor(start, mesh, [Shard(1)])), nn.Parameter(start)
    optimizer = world.adamw([param], max_grad_norm=1)
    twin.grad = torch.randn(3, 10)
    param.grad = distribute_tensor(twin.grad, mesh, [Shard(1)])
    optimizer.step()
    assert optimizer.stats()["grad_norm"] == pytest.approx(nn.utils.clip_grad_norm_(twin, 1))
    torch.optim.AdamW([twin]).step()
    torch.testing.assert_close(whole(param), twin.detach())
    param.grad = type(param.grad).from_local(torch.ones(3, 10), mesh, [Partial()])
    with pytest.raises(TypeError, match="Redistribute"):
        optimizer.step()
