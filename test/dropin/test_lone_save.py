"""A sharded run in which only some ranks ask the framework to save."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

import offstep
from plain import Plain, quiet_trainer
from ranks import Net, Whole, World, batch, on_ranks
from tiny import TWO, TWO_GPUS, case, on_two

THREE = World("cpu", "in_place", 3, launched=True)


def prepared(world):
    accelerator = offstep.attach(Accelerator(cpu=world.device == "cpu"), shard=True)
    model = Net()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), eps=1e-5))

    def train(step):
        accelerator.backward(model(batch(step, world.rank).to(world.device)))
        optimizer.step()
        optimizer.zero_grad()

    return accelerator, optimizer.optimizer, train


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@on_ranks(case(TWO), case(THREE), case(TWO_GPUS))
def test_it_raises_and_changes_nothing_so_that_training_can_go_on(world, tmp_path):
    reference, (accelerator, optimizer, train) = Whole(world), prepared(world)
    train(0)
    accelerator.save_state(tmp_path)
    dist.barrier()
    before = contents(tmp_path)
    for saver, go_on in [(0, lambda: train(1)), (1, dist.barrier)]:
        if world.rank == saver:
            with pytest.raises(RuntimeError, match=r"save_state\(\), but rank . has gone on"):
                accelerator.save_state(tmp_path)
            assert contents(tmp_path) == before
        go_on()
    accelerator.save_state(tmp_path)
    reference.step(0)
    reference.step(1)
    reference.check(optimizer)


@on_two
@pytest.mark.parametrize("way", ["exits", "destroys the group"])
def test_it_raises_if_the_other_rank_leaves(world, way, tmp_path):
    accelerator, _, train = prepared(world)
    train(0)
    if world.rank == 1:
        return os._exit(0) if way == "exits" else dist.destroy_process_group()
    with pytest.raises(RuntimeError, match=r"rank 1 has ended .* call it on every rank"):
        accelerator.save_state(tmp_path)


@on_ranks(case(THREE))
def test_a_rank_that_is_slow_and_has_sent_more_messages_is_waited_for(world, tmp_path):
    accelerator, _, train = prepared(world)
    train(0)
    if world.rank:
        (dist.send if world.rank == 1 else dist.recv)(torch.ones(1), 3 - world.rank)
        time.sleep(world.rank)
    accelerator.save_state(tmp_path)
    assert (tmp_path / "optimizer-offstep/manifest.json").exists()


@on_two
def test_lightnings_save_raises_too(world, tmp_path):
    def after_batch(trainer):
        if trainer.is_global_zero:
            with pytest.raises(RuntimeError, match=r"save_checkpoint\(\), but rank 1 has gone on"):
                trainer.save_checkpoint(tmp_path / "lone.ckpt")

    offstep.attach(quiet_trainer(world, 2), shard=True).fit(Plain(after_batch=after_batch))
    dist.barrier()
    assert not list(tmp_path.iterdir())
