"""What holds at every stage of sharding."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ranks import (
    STAGES,
    THREE,
    TWO,
    Net,
    Whole,
    World,
    assert_same_on_all_ranks,
    batch,
    build,
    on_ranks,
    train_steps,
    whole_state,
)
from support import PRECISIONS, Twin, assert_same_bits, give_gradients, noise

every_stage = pytest.mark.parametrize("stage", STAGES)


@on_ranks()
@every_stage
def test_a_stage_matches_one_process_on_the_whole_batch(world, stage):
    for options, limit in [({"amsgrad": True}, None), ({"weight_decay": 0.1}, 0.5)]:
        _, call, optimizer = build(world, stage, max_grad_norm=limit, **options)
        reference = Whole(world, **options)
        for step, micro_batches in enumerate([1, 3, 2]):
            train_steps(world, call, optimizer, [step], micro_batches)
            norm = reference.step(step, micro_batches, limit or math.inf)
            assert optimizer.stats()["grad_norm"] == (norm if limit else None)
        reference.check(optimizer)


@on_ranks()
@every_stage
def test_clip_grad_norm_is_global_and_later_scaling_counts(world, stage):
    model, call, optimizer = build(world, stage)
    reference = Whole(world)
    for step in range(2):
        call(batch(step, world.rank).to(world.device)).backward()
        norm = optimizer.clip_grad_norm_(0.3).item()
        for param in model.parameters():
            param.grad *= 0.5
        optimizer.step()
        model.zero_grad()
        assert norm / 2 == reference.step(step, max_norm=0.3, divisor=2 * world.size)
    reference.check(optimizer)


@on_ranks()
@pytest.mark.parametrize("stage", ["zero1", "zero1-ddp", "zero2"])
def test_replicas_start_from_rank_0_and_keep_the_same_bits_in_every_precision(world, stage):
    for dtype, options in PRECISIONS.values():
        model, call, optimizer = build(world, stage, dtype, world.rank, max_grad_norm=1, **options)
        start = [p.detach().to(dtype) for p in Net(seed=0).parameters()]
        assert_same_bits([p.detach().cpu() for p in model.parameters()], start)
        train_steps(world, call, optimizer, range(2), micro_batches=2)
        weights = [p.detach().cpu() for p in model.parameters()]
        assert_same_on_all_ranks(weights)
        assert not torch.equal(weights[2], start[2])


@on_ranks()
def test_slices_are_rounded_as_the_whole_tensor_is(world):
    for dtype, options in PRECISIONS.values():
        alone, params = world.params(dtype), world.params(dtype)
        single = world.adamw(alone, **options)
        optimizer = world.sliced(params, reduce_gradients=False, bucket_bytes=1, **options)
        for step in range(3):
            for tensors, stepper in ((alone, single), (params, optimizer)):
                give_gradients(tensors, step)
                stepper.step()
        expected = [p.detach().cpu() for p in alone], single.state_dict()["state"]
        assert_same_bits(whole_state(optimizer), expected)


@on_ranks()
def test_tensors_of_many_buckets_are_reduced_and_gathered(world):
    params = world.params(shapes=[(1500, 2001), (3,), (700_001,)])
    optimizer, twin = world.sliced(params, bucket_bytes=4 << 20), Twin(params)
    give_gradients(params, 0)
    twin.step()
    for param in params:
        param.grad *= world.size * (world.rank == world.size - 1)
    optimizer.step()
    torch.testing.assert_close([p.cpu() for p in params], twin.copies)


@on_ranks()
@every_stage
def test_one_nan_on_one_rank_skips_the_step_on_all(world, stage):
    model, call, optimizer = build(world, stage, torch.bfloat16, skip_nonfinite=True)
    train_steps(world, call, optimizer, [0])
    before = whole_state(optimizer)

    def spoil(module, *_):
        if world.rank == world.size - 1:
            hooks.append(module.bias.register_hook(lambda gradient: gradient * math.nan))

    hooks = [model.layers[4].register_forward_pre_hook(spoil)]
    with pytest.warns(RuntimeWarning, match="parameter 5 of group 0"):
        train_steps(world, call, optimizer, [1])
    assert optimizer.stats()["skipped_steps"] == 1
    assert_same_bits(whole_state(optimizer), before)
    for hook in hooks:
        hook.remove()
    train_steps(world, call, optimizer, [2])
    assert whole_state(optimizer)[1][0]["step"] == 2


class Branches(nn.Module):
    """Ranks use its parts in different orders; one part is for rank 0, and one for nobody."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.parts = nn.ModuleList(nn.Linear(16, 1500) for _ in range(5))
        self.image = nn.Parameter(torch.randn(5, 3, 7, 7).to(memory_format=torch.channels_last))
        self.scalar, self.empty = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.zeros(0, 3))
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, step, rank):
        x = batch(step, rank).to(self.scalar.device)
        used = [(rank + step + i) % 3 for i in range(3)] + [3] * (rank == 0 and step != 2)
        loss = sum(self.parts[i](x).tanh().square().mean() for i in used)
        return loss * self.scalar + self.image.sin().mean() * x.mean() + self.empty.sum()


@on_ranks()
@pytest.mark.parametrize("stage", ["zero1", "zero2"])
def test_tensors_that_only_some_ranks_use_or_none(world, stage):
    model, reference = Branches().to(world.device), Whole(world, Branches())
    options = {"eps": 1e-5, "bucket_bytes": 1, "max_grad_norm": 0.1, **STAGES[stage]}
    optimizer = world.sliced(model.parameters(), **options)
    for step in range(5):
        model(step, world.rank).backward()
        optimizer.step()
        model.zero_grad()
        for rank in range(world.size):
            (reference.model(step, rank) / world.size).backward()
        assert optimizer.stats()["grad_norm"] == reference.finish(0.1)
    reference.check(optimizer)
    assert not optimizer.state.get(model.parts[4].weight)


@on_ranks(THREE)
@pytest.mark.parametrize("stage", ["zero1", "zero2", "fsdp"])
def test_edited_weights_and_new_groups_are_followed(world, stage):
    model, call, unused = build(world, stage)
    unused.close()
    first, reference = list(model.parameters()), Whole(world)
    make = world.adamw if stage == "fsdp" else world.sliced
    optimizer = make(first[:4], eps=1e-5, **STAGES[stage])
    expected = list(reference.model.parameters())
    reference.optimizer = torch.optim.AdamW(expected[:4], eps=1e-5)
    for step in range(3):
        train_steps(world, call, optimizer, [step])
        reference.step(step)
        for net in (model, reference.model):
            net.zero_grad()
            net.layers[2].weight.data.clamp_(-0.05, 0.05)
        if step == 0:
            optimizer.add_param_group({"params": first[4:], "lr": 0.01})
            reference.optimizer.add_param_group({"params": expected[4:], "lr": 0.01})
    reference.check(optimizer)


@on_ranks(TWO)
@pytest.mark.parametrize("stage", ["zero1", "zero2"])
def test_collectives_grow_with_buckets_and_not_tensors(world, stage):
    def count(tensors, elements):
        kinds = [torch.bfloat16, torch.float32]
        params = [nn.Parameter(torch.ones(elements, dtype=kinds[i % 2])) for i in range(tensors)]
        optimizer = world.sliced(params, bucket_bytes=1 << 20, **STAGES[stage])
        for _ in range(2):
            before = optimizer.stats()["collectives"]
            sum(param.sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.stats()["collectives"] - before

    assert count(2, 50_000) == count(1000, 100) <= 8
    assert count(2, 50_000) < count(2, 2_000_000) <= 60


def resident_bytes(key):
    with open("/proc/self/status") as status:
        return 1024 * int(next(line for line in status if line.startswith(key)).split()[1])


@on_ranks(TWO, THREE)
def test_a_rank_takes_its_share_of_the_memory_though_one_tensor_is_most_of_the_model(world):
    def stepped(sizes):
        params = [nn.Parameter(torch.ones(size, dtype=torch.bfloat16)) for size in sizes]
        for param in params:
            param.grad = torch.ones_like(param)
        before = resident_bytes("VmRSS")
        optimizer = world.sliced(params, bucket_bytes=1 << 20, max_grad_norm=1)
        optimizer.step()
        return resident_bytes("VmHWM") - before, optimizer.stats()["host_bytes"]

    stepped([100_000])
    peak, reported = stepped([60_000_000, 1000, 7])
    share = 60e6 * (8 if world.transfer == "stream" else 4) / world.size
    assert share < reported < share + 6 * 2**20
    assert peak < 1.05 * share + 8 * 2**20


@on_ranks(TWO)
def test_ranks_on_one_machine_get_disjoint_cores(world):
    _, call, optimizer = build(world, "zero1")
    train_steps(world, call, optimizer, [0])
    cpus = set()
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/comm") as name:
            if name.read().strip() == "offstep-step":
                cpus |= os.sched_getaffinity(int(thread))
    found = [None, None]
    dist.all_gather_object(found, (cpus, optimizer.stats()["threads"]))
    (first, first_threads), (second, second_threads) = found
    assert first | second == os.sched_getaffinity(0)
    alone = world.adamw(world.params()).stats()["threads"]
    if alone > 1:
        assert first.isdisjoint(second)
        assert first_threads + second_threads <= alone


@on_ranks(TWO)
def test_ranks_that_disagree_are_told_the_first_difference(world):
    def linear(*sizes):
        return nn.Linear(*sizes).parameters()

    with pytest.raises(ValueError, match=r"rank 0 has parameter 0 .*\[3, 2\].* rank 1 .*\[2, 3\]"):
        world.sliced(linear(3, 2) if world.rank else linear(2, 3))
    with pytest.raises(ValueError, match="where rank 1 has no more parameters"):
        world.sliced(linear(2, 2, world.rank == 0))
    for options, message in [
        ({"master_weights": world.rank == 1}, "master_weights=False, where rank 1 has master_w"),
        (
            {"bucket_bytes": 1000 + world.rank},
            "bucket_bytes=1000, where rank 1 has bucket_bytes=1001",
        ),
        ({"amsgrad": world.rank == 1}, "where rank 1 has parameter 0 .* with amsgrad"),
        ({"max_grad_norm": 1 + world.rank}, "clipping limit: rank 0 has 1, and rank 1 has 2"),
        ({"betas": (0.9, 0.5 / (1 + world.rank))}, r"betas\[1\] of group 0"),
    ]:
        _, call, optimizer = build(world, "zero1", **options)
        with pytest.raises(ValueError, match=message):
            train_steps(world, call, optimizer, [0])

    # Nothing has changed, and the ranks can go on once they agree.
    _, call, optimizer = build(world, "zero1", lr=1e-3 * (1 + world.rank))
    with pytest.raises(
        ValueError, match=r"lr of group 0: rank 0 has 0\.001, and rank 1 has 0\.002"
    ):
        train_steps(world, call, optimizer, [0])
    with pytest.raises(RuntimeError, match="rank 0 is stepping, but rank 1 is taking the norm"):
        optimizer.clip_grad_norm_(math.inf) if world.rank else optimizer.step()
    optimizer.param_groups[0]["lr"] = 1e-3
    optimizer.step()
    reference = Whole(world)
    reference.step(0)
    reference.check(optimizer)


@on_ranks(TWO)
@pytest.mark.parametrize("stage", ["zero1", "zero2"])
def test_weights_loaded_on_one_rank_only_are_noticed(world, stage, tmp_path):
    def load_on_rank_0(seed):
        if world.rank == 0:
            model.load_state_dict(Net(seed).state_dict())

    model, _, optimizer = build(world, stage)
    load_on_rank_0(1)
    with pytest.warns(RuntimeWarning, match="differs between ranks 0 and 1.* now get rank 0's"):
        train_steps(world, model, optimizer, [0])
    assert_same_on_all_ranks(whole_state(optimizer)[0])
    optimizer.save(tmp_path)
    optimizer.load(tmp_path)
    load_on_rank_0(2)
    with pytest.raises(ValueError, match="Load the model's weights on every rank"):
        train_steps(world, model, optimizer, [1])


@on_ranks(TWO)
def test_one_rank_that_consolidates_alone_gets_an_error(world):
    model, _, optimizer = build(world, "zero2")
    train_steps(world, model, optimizer, [0])
    with pytest.raises(RuntimeError, match="but rank 1 is running backward"):
        train_steps(
            world, model, optimizer, [1]
        ) if world.rank else optimizer.consolidate_state_dict()


@on_ranks(TWO)
def test_what_cannot_be_safe_is_refused_at_the_start(world):
    model = Net()
    with pytest.raises(ValueError, match="step_in_backward cannot"):
        world.sliced(model.parameters(), step_in_backward=True)
    with pytest.raises(ValueError, match="reduce_gradients=True"):
        world.sliced(model.parameters(), offload_gradients=True, reduce_gradients=False)
    optimizer = world.sliced(model.parameters())
    with pytest.raises(ValueError, match="FSDP2"):
        optimizer.overlap_forward(model)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(batch(0, 0))).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)

    optimizer = world.sliced(model.parameters(), reduce_gradients=False)
    if world.rank == 1:
        model.layers[0].bias.grad = None
    with pytest.raises(
        ValueError, match=r"gradient of parameter 1 .* differs .* Wrap the model in DDP"
    ):
        optimizer.step()
    model.zero_grad()
    model(batch(0, 0)).backward()
    optimizer.step()
    if world.rank == 1:
        model.layers[0].bias.grad = None
    with pytest.raises(ValueError, match=r"parameter 1 .* gradient on rank 0 but none on rank 1"):
        optimizer.step()
    optimizer = world.sliced(model.parameters(), offload_gradients=True)
    wrapped = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="leave out DDP"):
        wrapped(batch(0, 0)).backward()


@on_ranks(pytest.param(World("cpu", "stream", 2, timeout_seconds=4), id="2"))
@pytest.mark.parametrize(
    ("stage", "fate"), [("zero1", "dies"), ("zero2", "dies"), ("zero1", "late")]
)
def test_a_dead_or_late_rank_is_an_error_and_no_hang(world, stage, fate):
    _, call, optimizer = build(world, stage)
    train_steps(world, call, optimizer, [0])
    dist.barrier()
    if world.rank == 1:
        return os._exit(0) if fate == "dies" else None
    with pytest.raises(RuntimeError, match="dead or late"):
        train_steps(world, call, optimizer, [1])
    with pytest.raises(RuntimeError, match="dead or late"):
        optimizer.step()
    optimizer.close()


@on_ranks(TWO)
def test_ctrl_c_inside_a_collective_is_not_swallowed(world):
    _, call, optimizer = build(world, "zero1")
    train_steps(world, call, optimizer, [0])
    dist.barrier()
    if world.rank == 0:

        def interrupted(*_, **__):
            raise KeyboardInterrupt

        dist.all_gather = interrupted
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()


@on_ranks(TWO)
def test_one_rank_alone_may_wait_look_and_close(world):
    model, call, optimizer = build(world, "zero2")
    if world.rank == 0:  # as Accelerate does
        optimizer.load_state_dict(optimizer.state_dict())
    train_steps(world, call, optimizer, [0])
    call(batch(1, world.rank)).backward()
    dist.barrier()
    if world.rank == 0:
        before = optimizer.stats()["collectives"]
        optimizer.wait()
        assert model.layers[0].weight.grad.norm() > 0
        with pytest.raises(RuntimeError, match="consolidate_state_dict"):
            optimizer.state_dict()
        assert optimizer.stats()["collectives"] == before
        optimizer.close()


@on_ranks(pytest.param(World("cpu", "in_place", 3), id="3"))
def test_a_subgroup_shards_by_itself(world):
    group = dist.new_group([1, 2])
    if world.rank == 0:
        return
    param = nn.Parameter(noise((5,), world.rank))
    optimizer = world.adamw([param], process_group=group, lr=0.5, weight_decay=0)
    param.grad = torch.full((5,), [0, 3.0, -1.0][world.rank])
    optimizer.step()
    torch.testing.assert_close(param.detach(), noise((5,), 1) - 0.5)
    optimizer.consolidate_state_dict(to=1)
    if world.rank == 2:
        torch.testing.assert_close(
            optimizer.state_dict()["state"][0]["exp_avg"], torch.full((5,), 0.1)
        )


@on_ranks()
def test_a_new_memory_format_is_refused_once_the_state_is_sliced(world):
    layer = nn.Conv2d(3, 4, 3).to(world.device)
    optimizer = world.sliced(layer.parameters())
    layer(torch.ones(1, 3, 5, 5, device=world.device)).sum().backward()
    optimizer.step()
    layer.to(memory_format=torch.channels_last)
    if world.size > 1:
        with pytest.raises(RuntimeError, match="memory format of parameter 0"):
            optimizer.step()
    layer.to(memory_format=torch.contiguous_format)
    optimizer.step()
    assert optimizer.state[layer.weight]["step"] == 2
