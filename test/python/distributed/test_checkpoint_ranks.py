"""Checkpoints and state dicts that move between numbers of ranks, and to torch and back."""

import contextlib
import copy
import os
import threading

import pytest
import torch

import offstep
from ranks import (
    STAGES,
    THREE,
    TWO,
    Net,
    Whole,
    World,
    batch,
    build,
    on_ranks,
    run_on_ranks,
    shard,
    train_steps,
    whole_state,
)
from support import PRECISIONS, assert_same_bits, snapshot


def load_weights(model, weights):
    for param, values in zip(model.parameters(), weights, strict=True):
        if hasattr(param, "placements"):
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(values, param.device_mesh, param.placements)
        with torch.no_grad():
            param.copy_(values)


@on_ranks()
@pytest.mark.parametrize("stage", STAGES)
def test_a_resumed_run_is_bit_identical(world, stage, tmp_path):
    for precision in ("bf16", "bf16-master"):
        dtype, options = PRECISIONS[precision]
        _, call, optimizer = build(world, stage, dtype, max_grad_norm=0.5, **options)
        train_steps(world, call, optimizer, range(2), micro_batches=2)
        optimizer.save(tmp_path)
        weights = whole_state(optimizer)[0]
        train_steps(world, call, optimizer, range(2, 4), micro_batches=2)

        model, call, resumed = build(world, stage, dtype, seed=1, max_grad_norm=0.5, **options)
        resumed.load(tmp_path)
        load_weights(model, weights)
        if (
            stage == "zero1-ddp"
        ):  # DDP packs its first backward differently, and so sums differently
            call(batch(0, 0).to(world.device)).backward()
            resumed.zero_grad()
        train_steps(world, call, resumed, range(2, 4), micro_batches=2)
        assert_same_bits(whole_state(resumed), whole_state(optimizer))


def save_from(world, folder):
    _, call, optimizer = build(world, "zero2", torch.bfloat16, master_weights=True, amsgrad=True)
    train_steps(world, call, optimizer, range(2))
    optimizer.save(folder / "saved")
    optimizer.consolidate_state_dict(to=world.size - 1)
    if world.rank == world.size - 1:
        torch.save(optimizer.state_dict(), folder / "whole.pt")


def load_into(world, folder):
    expected = torch.load(folder / "whole.pt", weights_only=True)
    options = {"master_weights": True, "amsgrad": True}

    def hsdp():
        model = shard(Net().bfloat16(), world.mesh(2, world.size // 2))
        return world.adamw(model.parameters(), **options)

    makers = [lambda s=s: build(world, s, torch.bfloat16, **options)[2] for s in ("zero1", "fsdp")]
    for make in [*makers, hsdp]:
        loaded, from_dict = make(), make()
        loaded.load(folder / "saved")
        from_dict.load_state_dict(expected)
        for optimizer in (loaded, from_dict):
            assert_same_bits(whole_state(optimizer)[1], expected["state"])
    loaded.save(folder / "from hsdp")


def test_what_three_ranks_saved_one_two_or_four_load_at_any_stage(tmp_path):
    run_on_ranks(save_from, world=World("cpu", "stream", 3), folder=tmp_path)
    for size in (2, 4):
        run_on_ranks(load_into, world=World("cpu", "in_place", size), folder=tmp_path)
    assert len(list((tmp_path / "from hsdp").glob("*.safetensors"))) == 2  # replicas write nothing
    expected = torch.load(tmp_path / "whole.pt", weights_only=True)["state"]
    for name in ("saved", "from hsdp"):
        alone = offstep.AdamW(Net().bfloat16().parameters(), master_weights=True, amsgrad=True)
        alone.load(tmp_path / name)
        assert_same_bits(snapshot(alone)[1], expected)


@on_ranks()
@pytest.mark.parametrize("stage", ["zero1", "fsdp"])
def test_a_run_moves_from_torch_to_the_ranks_and_back(world, stage):
    reference = Whole(world)
    reference.step(0)
    model, call, optimizer = build(world, stage)
    load_weights(model, [p.detach().to(world.device) for p in reference.model.parameters()])
    optimizer.load_state_dict(reference.optimizer.state_dict())
    train_steps(world, call, optimizer, [1])
    reference.step(1)
    reference.check(optimizer)

    optimizer.consolidate_state_dict()
    if world.rank == 0:
        back = Whole(world, copy.deepcopy(reference.model))
        back.optimizer.load_state_dict(optimizer.state_dict())
        assert back.step(2) == reference.step(2).expected
        torch.testing.assert_close(*(list(x.model.parameters()) for x in (back, reference)))


@on_ranks(TWO)
def test_a_stale_gather_raises(world):
    _, call, optimizer = build(world, "zero1")
    train_steps(world, call, optimizer, [0])
    with pytest.raises(ValueError, match="from 0 to 1"):
        optimizer.consolidate_state_dict(to=2)
    with pytest.raises(ValueError, match=r"where rank 1 has consolidate_state_dict\(to=1\)"):
        optimizer.consolidate_state_dict(to=world.rank)
    optimizer.consolidate_state_dict(to=1)
    if world.rank == 1:
        assert optimizer.state_dict()["state"][2]["exp_avg"].shape == (301, 211)
        train_steps(world, call, optimizer, [1])
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()
    if world.rank == 0:
        train_steps(world, call, optimizer, [1])


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(next(counters).split()[1])


@on_ranks(THREE)
def test_a_rank_reads_only_what_it_needs(world, tmp_path):
    param = torch.nn.Parameter(torch.ones(6_000_000))
    if world.rank == 0:
        param.grad = torch.ones_like(param)
        alone = offstep.AdamW([param])
        alone.step()
        alone.save(tmp_path)
    optimizer = world.sliced([param])
    before = bytes_read()
    optimizer.load(tmp_path)
    assert 16e6 < bytes_read() - before < 16e6 + 6 * 2**20


@on_ranks(TWO)
def test_ranks_that_do_not_share_the_folder_are_refused(world, tmp_path):
    _, call, optimizer = build(world, "zero1")
    train_steps(world, call, optimizer, [0])
    own = tmp_path / str(world.rank)
    own.mkdir()
    with pytest.raises(ValueError, match=r"rank 1 does not see .* shared filesystem"):
        optimizer.save(own)
    assert not list(own.iterdir())
    optimizer.save(tmp_path / "0")
    with pytest.raises(FileNotFoundError, match=r"1/manifest\.json"):
        optimizer.load(own)
    optimizer.save(tmp_path / "1")
    with pytest.raises(ValueError, match="rank 0 has the checkpoint of generation"):
        optimizer.load(own)
    train_steps(world, call, optimizer, [1])


def die_in_a_save(world, folder, victim):
    param = torch.nn.Parameter(torch.ones(8_000_000))
    param.grad = torch.ones_like(param)
    optimizer = world.sliced([param])
    optimizer.step()
    optimizer.save(folder)
    optimizer.step()

    def leave_once_writing():
        while len(list(folder.glob(f"*-{victim}.safetensors"))) < 2:
            pass
        os._exit(0)

    if world.rank == victim:
        threading.Thread(target=leave_once_writing).start()
    with contextlib.suppress(RuntimeError):
        optimizer.save(folder)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_in_a_save_leaves_a_whole_checkpoint(victim, tmp_path):
    run_on_ranks(die_in_a_save, world=World("cpu", "in_place", 2), folder=tmp_path, victim=victim)
    optimizer = offstep.AdamW([torch.nn.Parameter(torch.ones(8_000_000))])
    optimizer.load(tmp_path)
    entry = optimizer.state_dict()["state"][0]
    expected = 1 - 0.9 ** entry["step"].item()
    torch.testing.assert_close(entry["exp_avg"], torch.full((8_000_000,), expected))


def through_dcp(world, folder, saves):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def states():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    options = {"master_weights": True, "lr": 0.01 if saves else 0.5, "offload_gradients": not saves}
    model, _, optimizer = build(world, "fsdp", torch.bfloat16, seed=int(saves), **options)
    loaded = states()  # which steps once, unseen, on an optimizer with no state
    assert all(entry["step"] == 0 for entry in optimizer.state.values())
    if saves:
        train_steps(world, model, optimizer, range(2))
        dcp.save(states(), checkpoint_id=folder / "dcp")
        expected = whole_state(optimizer)
        assert expected[1][0]["step"] == 2
        if world.rank == 0:
            torch.save(expected, folder / "expected.pt")
        return
    dcp.load(loaded, checkpoint_id=folder / "dcp")
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    assert_same_bits(whole_state(optimizer), torch.load(folder / "expected.pt", weights_only=True))
    assert optimizer.param_groups[0]["lr"] == 0.01
    train_steps(world, model, optimizer, [2])
    assert whole_state(optimizer)[1][0]["step"] == 3


def test_torch_distributed_checkpoint_reshards_the_state(tmp_path):
    run_on_ranks(through_dcp, world=World("cpu", "stream", 3), folder=tmp_path, saves=True)
    run_on_ranks(through_dcp, world=World("cpu", "in_place", 2), folder=tmp_path, saves=False)


@on_ranks()
def test_a_full_state_dict_goes_through_torchs_helpers(world):
    from torch.distributed.checkpoint import state_dict as helpers

    full = helpers.StateDictOptions(full_state_dict=True)
    model, _, optimizer = build(world, "fsdp", torch.bfloat16, master_weights=True)
    train_steps(world, model, optimizer, [0])
    expected = whole_state(optimizer)[1]  # which leaves a gathered state on rank 0
    state = helpers.get_optimizer_state_dict(model, optimizer, options=full)
    other_model, _, other = build(world, "fsdp", torch.bfloat16, master_weights=True)
    helpers.set_optimizer_state_dict(other_model, other, state, options=full)
    assert_same_bits(whole_state(other)[1], expected)

    model, _, optimizer = build(world, "fsdp")
    train_steps(world, model, optimizer, [0])
    other_model, _, back = build(world, "fsdp")
    torchs = torch.optim.AdamW(other_model.parameters())
    for source, target in [((model, optimizer), torchs), ((other_model, torchs), back)]:
        state = helpers.get_optimizer_state_dict(*source, options=full)
        helpers.set_optimizer_state_dict(other_model, target, state, options=full)
    assert_same_bits(whole_state(back)[1], whole_state(optimizer)[1])
