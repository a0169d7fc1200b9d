"""Reducing during backward, and uneven numbers of batches."""

import contextlib
import math
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join
from torch.utils.checkpoint import checkpoint

from ranks import THREE, TWO, Net, Whole, batch, build, on_ranks, train_steps


@on_ranks()
def test_torchs_own_clipping_and_scaler_see_the_reduced_gradient(world):
    model, _, optimizer = build(world, "zero2")
    reference, scaler = Whole(world), torch.amp.GradScaler(world.device, init_scale=64)
    for step in range(3):
        spoiled = step == 1 and world.rank == 0
        loss = model(batch(step, world.rank).to(world.device)) * (math.inf if spoiled else 1)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.4)
        with pytest.warns(RuntimeWarning) if step == 1 else contextlib.nullcontext():
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=step == 0)
        if step != 1:
            assert norm.item() == reference.step(step, max_norm=0.4)
    assert scaler.get_scale() == 32
    reference.check(optimizer)


@on_ranks()
@pytest.mark.parametrize("between", ["steps", "micro-batches"])
def test_parameters_that_are_unfrozen_or_toggled_are_reduced_before_a_clip(world, between):
    model = Net().to(world.device)
    reference = Whole(world)

    def train_only(layer):
        for net in (model, reference.model):
            net.requires_grad_(False).layers[layer].requires_grad_()

    train_only(0)
    optimizer = world.sliced(model.parameters(), offload_gradients=True, eps=1e-5)
    for step, layers in enumerate([[0], [2], [4], [0]] if between == "steps" else [[0, 2], [4, 0]]):
        for layer in layers:
            train_only(layer)
            model(batch(step, world.rank, layer).to(world.device)).backward()
            for rank in range(world.size):
                (reference.model(batch(step, rank, layer)) / world.size).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        assert norm.item() == reference.finish(0.01)
    reference.check(optimizer)


@on_ranks(TWO)
def test_a_gradient_that_one_rank_keeps_is_reduced_and_an_edit_through_it_is_refused(world):
    model, _, optimizer = build(world, "zero2")
    reference, kept = Whole(world), []
    if world.rank == 0:
        model.layers[2].weight.register_post_accumulate_grad_hook(lambda p: kept.append(p.grad))
    for step in range(2):
        train_steps(world, model, optimizer, [step])
        reference.step(step)
    reference.check(optimizer)

    weight = model.layers[0].weight
    buffer = torch.zeros(weight.numel())
    weight.grad = buffer.view_as(weight)
    model(batch(2, world.rank)).backward()
    buffer.data.mul_(0.1)
    with pytest.raises(RuntimeError, match=r"parameter 0 .* edited through another tensor"):
        optimizer.step()
    optimizer.zero_grad()
    train_steps(world, model, optimizer, [2])
    reference.step(2)
    reference.check(optimizer)


@on_ranks(TWO)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_penalty_from_a_reduced_gradient_is_refused(world):
    model, _, _optimizer = build(world, "zero2")
    model(batch(0, world.rank)).backward(create_graph=True)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        model.layers[0].weight.grad.norm()
    with pytest.raises(RuntimeError, match="only a slice"):
        model.layers[0].weight.grad.square()


@on_ranks()
@pytest.mark.parametrize("stage", ["zero1", "zero2", "fsdp", "fsdp-offload"])
def test_a_limit_does_not_outlive_gradients_that_were_zeroed_in_place(world, stage):
    model, _, optimizer = build(world, stage)
    reference = Whole(world)
    model(batch(9, world.rank).to(world.device)).backward()
    optimizer.clip_grad_norm_(1e-4)
    model.zero_grad(set_to_none=False)
    train_steps(world, model, optimizer, [0])
    reference.step(0)
    reference.check(optimizer)


@on_ranks(TWO)
def test_gradients_are_freed_during_backward_whatever_the_order_of_the_groups(world):
    layers = nn.Sequential(*(nn.Linear(200, 200) for _ in range(40)))
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    unused = nn.Parameter(torch.ones(5))
    live, most = weakref.WeakSet(), []

    def note(param):  # runs before offstep's hook
        live.add(param.grad.untyped_storage())
        most.append(len(live))

    for weight in weights:
        weight.register_post_accumulate_grad_hook(note)
    groups = [{"params": weights[::-1]}, {"params": [*biases, unused]}]
    optimizer = world.sliced(groups, offload_gradients=True, bucket_bytes=100_000)
    for _ in range(3):
        layers(torch.ones(200)).sum().backward()
        assert not live
        optimizer.step()
        optimizer.zero_grad()
    assert len(most) == 120
    assert 1 < max(most) <= 7  # eight buckets hold five


@on_ranks(TWO, THREE)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_takes_one_round_for_each_backward(world, reentrant):
    model, _, optimizer = build(world, "zero2")
    reference, counts = Whole(world), []
    for step in range(4):
        x = batch(step, world.rank).requires_grad_()
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=reentrant) if step < 3 else layer(x)
        before = optimizer.stats()["collectives"]
        (x - 1).square().mean().backward()
        counts.append(optimizer.stats()["collectives"] - before)
        optimizer.step()
        optimizer.zero_grad()
        reference.step(step)
    assert counts[1] == counts[2] == counts[3]
    reference.check(optimizer)


@on_ranks(TWO)
def test_a_second_gradient_in_one_backward_is_added_or_refused(world):
    def twice(layer):
        x = torch.ones(300, requires_grad=True)
        for _ in range(2):
            x = checkpoint(layer, x, use_reentrant=True)
        x.sum().backward()

    layer = nn.Linear(300, 300)
    twice(layer)
    expected = nn.utils.clip_grad_norm_(layer.parameters(), math.inf)
    layer.zero_grad()
    optimizer = world.sliced(layer.parameters(), offload_gradients=True)
    twice(layer)
    torch.testing.assert_close(optimizer.clip_grad_norm_(math.inf), expected)
    optimizer.close()
    optimizer = world.sliced(layer.parameters(), offload_gradients=True, bucket_bytes=1)
    with pytest.raises(RuntimeError, match=r"second gradient.*use_reentrant=False"):
        twice(layer)


@on_ranks(TWO)
def test_an_edit_of_a_reduced_gradient_is_honoured_or_raises(world):
    model, _, optimizer = build(world, "zero2")
    reference = Whole(world)
    model(batch(0, world.rank)).backward()
    weight = model.layers[0].weight
    with pytest.raises(RuntimeError, match="only backward can add"):
        weight.grad.add_(torch.ones_like(weight))
    with pytest.raises(RuntimeError, match="only a slice"):
        weight.grad.clone()
    weight.grad *= 1 + world.rank
    with pytest.raises(ValueError, match="factor that has scaled the gradient of parameter 0"):
        optimizer.step()

    weight.grad = torch.full_like(weight, world.rank)
    model.layers[0].bias.grad = None
    optimizer.step()
    for rank in range(2):
        (reference.model(batch(0, rank)) / 2).backward()
    reference.model.layers[0].weight.grad.fill_(0.5)
    reference.model.layers[0].bias.grad = None
    reference.finish()
    reference.check(optimizer)


@on_ranks(TWO)
def test_training_goes_on_after_a_backward_that_raised_on_all_ranks(world):
    model, _, optimizer = build(world, "zero2")

    def out_of_memory(_):
        raise MemoryError

    hook = model.layers[0].weight.register_hook(out_of_memory)
    with pytest.raises(MemoryError):
        model(batch(9, world.rank)).backward()
    hook.remove()
    model.zero_grad()
    train_steps(world, model, optimizer, [0])
    reference = Whole(world)
    reference.step(0)
    reference.check(optimizer)


@on_ranks(TWO)
def test_two_optimizers_never_mix_their_gradients(world):
    params = [nn.Parameter(torch.ones(16)) for _ in range(2)]
    optimizers = [world.sliced([param], offload_gradients=True) for param in params]
    for count in (1, 2):
        sum((1 + 2 * i + world.rank) * params[i].sum() for i in (0, 1)).backward()
        norms = [optimizer.clip_grad_norm_(math.inf).item() for optimizer in optimizers]
        assert norms == [4 * 1.5 * count, 4 * 3.5 * count]
    with pytest.raises(RuntimeError, match="a call of another optimizer"):
        sum(params[i].sum() for i in (world.rank, 1 - world.rank)).backward()


@on_ranks(TWO)
def test_uneven_backwards_without_join_name_the_fix(world):
    model, _, optimizer = build(world, "zero2")
    with pytest.raises(RuntimeError, match=r"rank 0 is stepping, but rank 1 is running.*use Join"):
        train_steps(world, model, optimizer, [0], micro_batches=1 + world.rank)


@on_ranks()
@pytest.mark.parametrize("stage", ["zero1", "zero1-ddp", "zero2"])
@pytest.mark.parametrize("by_world_size", [True, False])
def test_a_rank_that_runs_out_of_batches_keeps_stepping_its_slice(world, stage, by_world_size):
    model, call, optimizer = build(world, stage)
    reference = Whole(world)
    joinables = [optimizer] if call is model else [call, optimizer]
    for lengths in ([1, 3, 0], [2, 0, 3]):  # two epochs
        with Join(joinables, divide_by_initial_world_size=by_world_size):
            for step in range(lengths[world.rank % 3]):
                optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
                with getattr(call, "no_sync", contextlib.nullcontext)():
                    call(batch(step, world.rank, 0).to(world.device)).backward()
                call(batch(step, world.rank, 1).to(world.device)).backward()
                optimizer.clip_grad_norm_(0.5)
                optimizer.step()
                model.zero_grad()
        for step in range(3):
            if active := [rank for rank in range(world.size) if lengths[rank % 3] > step]:
                reference.optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
                reference.step(step, 2, 0.5, active, None if by_world_size else len(active))
        reference.check(optimizer)


@on_ranks(TWO)
def test_micro_batches_left_over_from_a_join_go_into_the_next_step(world):
    model, _, optimizer = build(world, "zero2")
    with Join([optimizer]):
        if world.rank == 1:
            model(batch(7, 1)).backward()
    train_steps(world, model, optimizer, [0])
    reference = Whole(world)
    (reference.model(batch(7, 1)) / 2).backward()
    reference.step(0)
    reference.check(optimizer)


@on_ranks(TWO)
def test_join_refuses_what_it_cannot_follow(world):
    with pytest.raises(ValueError, match="process_group"):
        Join([world.adamw(Net().parameters())])
    model, _, optimizer = build(world, "zero1")
    with Join([optimizer]):
        for step in range(1 + world.rank):
            train_steps(world, model, optimizer, [step])
            optimizer.param_groups[0]["lr"] /= 2
            with pytest.raises(RuntimeError, match="after the Join"):
                optimizer.save("nowhere")
    assert optimizer.param_groups[0]["lr"] == 1e-3 / 4
    _, call, optimizer = build(world, "zero1-ddp")
    with pytest.raises(ValueError, match=r"Join\(\[model, optimizer\]\)"), Join([optimizer, call]):
        train_steps(world, call, optimizer, [0])
