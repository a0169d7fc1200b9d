"""Other classes among ranks: each tensor has an owner, or else FSDP2 has sharded it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join

import offstep
from classes import Nested, Whitening, assert_close, comparable, everything_in, params_on
from offstep import compat
from ranks import (
    EVERY_GPU,
    STAGES,
    THREE,
    TWO,
    Net,
    Whole,
    World,
    assert_same_on_all_ranks,
    batch,
    on_ranks,
    run_on_ranks,
    shard,
    train_steps,
    whole,
)
from support import assert_same_bits, give_gradients

OWNED = ["zero1", "zero1-ddp", "zero2"]


def groups_of(model):
    params = list(model.parameters())
    adamw = {"params": params[1:2], "optimizer_class": torch.optim.AdamW, "eps": 1e-5}
    return [{"params": params[:1] + params[2:]}, adamw]


def build(world, stage, kind, dtype=torch.float32, **options):
    call = model = Net().to(world.device, dtype)
    options = {
        "bucket_bytes": 50_000,
        "transfer": world.transfer,
        **STAGES.get(stage, {}),
        **options,
    }
    if stage.startswith("fsdp"):
        shard(model, world.mesh())
    else:
        call = nn.parallel.DistributedDataParallel(model) if stage == "zero1-ddp" else model
        options["process_group"] = dist.group.WORLD
    return model, call, offstep.Offloaded(groups_of(model), kind, **options)


class Reference(Whole):
    """One process, in which each class runs by itself."""

    def __init__(self, world, kind, **options):
        super().__init__(world)
        theirs, adamws = groups_of(self.model)
        self.own = kind(theirs["params"], **options)
        self.optimizer = torch.optim.AdamW(adamws["params"], eps=1e-5)
        self.optimizer.register_step_post_hook(lambda *_: (self.own.step(), self.own.zero_grad()))

    def check(self, optimizer):
        weights, state = gathered(optimizer)
        assert_same_on_all_ranks(weights)
        (first, own), (last, adamws) = map(everything_in, (self.own, self.optimizer))
        assert_close([weights, state], [first + last, own | {len(first): adamws[0]}], 1e-4)


def gathered(optimizer):
    weights = [whole(x) for group in optimizer.param_groups for x in group["params"]]
    last = dist.get_world_size() - 1
    optimizer.consolidate_state_dict(to=last)
    state = [comparable(optimizer.state_dict()["state"]) if dist.get_rank() == last else None]
    dist.broadcast_object_list(state, last)
    return [weights, state[0]]


@on_ranks()
def test_each_stage_gives_one_processs_result(world):
    for stage in STAGES:
        kind, options = (Nested, {}) if stage in OWNED else (torch.optim.NAdam, {"eps": 1e-4})
        for max_norm in (0.5, float("inf")):
            clipping = {"max_grad_norm": max_norm} if max_norm < 1 else {}
            _, call, optimizer = build(world, stage, kind, **clipping, **options)
            reference = Reference(world, kind, **options)
            for step in range(3):
                train_steps(world, call, optimizer, [step], micro_batches=1 + step % 2)
                norm = reference.step(step, 1 + step % 2, max_norm)
                assert not clipping or optimizer.stats()["grad_norm"] == norm
            reference.check(optimizer)
            optimizer.close()


@on_ranks(TWO, EVERY_GPU)
def test_fsdp_steps_a_class_in_backward_with_overlap(world):
    options = {"lr": 0.01, "momentum": 0.9}
    model, call, optimizer = build(world, "fsdp", torch.optim.SGD, step_in_backward=True, **options)
    optimizer.overlap_forward(model)
    reference = Reference(world, torch.optim.SGD, **options)
    train_steps(world, call, optimizer, range(3))
    for step in range(3):
        reference.step(step)
    reference.check(optimizer)


@on_ranks(THREE)
def test_each_tensor_has_one_owner_and_the_owners_are_balanced(world):
    params = params_on("cpu", shapes=[(size, 2) for size in [9, 7, 5, 3] * 3])
    optimizer = offstep.Offloaded(params, Whitening, process_group=dist.group.WORLD)
    give_gradients(params, world.rank)
    optimizer.step()
    assert sorted(len(param) for param in optimizer.state) == [3, 5, 7, 9]
    owners = torch.tensor([param in optimizer.state for param in params]).int()
    dist.all_reduce(owners)
    assert owners.tolist() == [1] * 12
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()


@on_ranks(THREE, EVERY_GPU)
def test_a_tensor_of_one_rank_a_nan_on_another_and_ranks_that_own_nothing(world):
    for stage in ("zero1", "zero2"):
        used, once = params = params_on(world.device, shapes=[(3, 3), (1,)])
        expected = [used.detach() - 1, once.detach() - 6 / world.size]
        optimizer = offstep.Offloaded(
            params,
            torch.optim.SGD,
            lr=1.0,
            momentum=0.5,
            skip_nonfinite=True,
            process_group=dist.group.WORLD,
            **STAGES[stage],
        )
        (used.sum() + (6 * once.sum() if world.rank == world.size - 1 else 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        (used.sum() * (torch.nan if world.rank == 0 else 1)).backward()
        with pytest.warns(RuntimeWarning, match="skipped"):
            optimizer.step()
        torch.testing.assert_close([x.detach() for x in params], expected)
        assert len(gathered(optimizer)[1]) == 2


@on_ranks(TWO, EVERY_GPU)
def test_a_class_that_needs_whole_matrices_is_refused_under_fsdp(world):
    if world.size == 1:
        return
    for kind in (Whitening, torch.optim.Adafactor, getattr(torch.optim, "Muon", Whitening)):
        model = shard(Net().to(world.device), world.mesh())
        optimizer = offstep.Offloaded([model.layers[2].weight], kind)
        before = whole(model.layers[2].weight)
        with pytest.raises(ValueError, match=f"{kind.__name__} needs whole tensors.*process_group"):
            train_steps(world, model, optimizer, [0])
        assert_same_bits(whole(model.layers[2].weight), before)


@on_ranks(TWO)
def test_ranks_that_disagree_on_an_option_are_told_before_anything_changes(world):
    model, call, optimizer = build(world, "zero1", Whitening, lr=0.1 * (1 + world.rank))
    with pytest.raises(ValueError, match=r"lr=0\.1 in group 0"):
        train_steps(world, call, optimizer, [0])
    assert_same_bits(*(comparable(list(x.parameters())) for x in (model, Net())))


@on_ranks(TWO, EVERY_GPU)
def test_uneven_batches_with_a_scheduler(world):
    for stage in OWNED:
        _, call, optimizer = build(world, stage, Whitening, lr=0.1)
        reference = Reference(world, Whitening, lr=0.1)
        with Join([call, optimizer] if stage == "zero1-ddp" else [optimizer]):
            for step in range(1 + 2 * world.rank):
                call(batch(step, world.rank).to(world.device)).backward()
                optimizer.step()
                optimizer.zero_grad()
                optimizer.param_groups[0]["lr"] *= 0.5
        for step in range(2 * world.size - 1):
            reference.step(step, ranks=[x for x in range(world.size) if step < 1 + 2 * x])
            reference.own.param_groups[0]["lr"] *= 0.5
        reference.check(optimizer)
        assert optimizer.param_groups[0]["lr"] == reference.own.param_groups[0]["lr"]


@on_ranks(THREE, EVERY_GPU)
def test_the_average_is_the_same_on_every_rank(world):
    for stage in ("zero2", "fsdp"):
        model, call, optimizer = build(world, stage, torch.optim.SGD, lr=0.1, ema_decay=0.5)
        averages = [whole(x).double() for x in model.parameters()]
        for step in range(3):
            train_steps(world, call, optimizer, [step])
            trained = list(map(whole, model.parameters()))
            averages = [(old + new) / 2 for old, new in zip(averages, trained, strict=True)]
        with optimizer.averaged_weights():
            assert_close([whole(x).double() for x in model.parameters()], averages, 3e-7)
        assert_same_bits(list(map(whole, model.parameters())), trained)


def train_and_save(world, stage, kind, folder):
    _, call, optimizer = build(world, stage, kind, torch.bfloat16, ema_decay=0.5)
    train_steps(world, call, optimizer, range(2))
    optimizer.save(folder / "saved")
    optimizer.consolidate_state_dict()
    if world.rank == 0:
        torch.save(optimizer.state_dict(), folder / "whole.pt")


def load_and_compare(world, stage, kind, folder):
    saved = torch.load(folder / "whole.pt", weights_only=True)
    results = []
    for is_folder in (True, False):
        _, call, optimizer = build(world, stage, kind, torch.bfloat16, ema_decay=0.5)
        optimizer.load(folder / "saved") if is_folder else optimizer.load_state_dict(saved)
        assert_same_bits(gathered(optimizer)[1], comparable(saved["state"]))
        train_steps(world, call, optimizer, [2])
        results.append(gathered(optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("saver", "loaders", "kind"),
    [
        ("zero2", [(1, "zero1"), (2, "zero1-ddp"), (4, "zero2")], Nested),
        ("fsdp", [(2, "fsdp"), (2, "zero1")], torch.optim.NAdam),
        ("zero1", [(2, "fsdp")], torch.optim.NAdam),
    ],
)
def test_saved_by_three_ranks_and_loaded_by_any_number(saver, loaders, kind, tmp_path):
    run_on_ranks(
        train_and_save, world=World("cpu", "auto", 3), stage=saver, kind=kind, folder=tmp_path
    )
    for size, stage in loaders:
        run_on_ranks(
            load_and_compare,
            world=World("cpu", "auto", size),
            stage=stage,
            kind=kind,
            folder=tmp_path,
        )


@on_ranks(TWO, EVERY_GPU)
def test_torchs_distributed_checkpoint_resumes_a_class_under_fsdp(world, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    results = []
    for resumes in (False, True):
        model, call, optimizer = build(world, "fsdp", torch.optim.NAdam)
        if not resumes:
            train_steps(world, call, optimizer, range(2))
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        (dcp.load if resumes else dcp.save)(state, checkpoint_id=tmp_path)
        if resumes:
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        train_steps(world, call, optimizer, [2])
        results.append(gathered(optimizer))
    assert_same_bits(*results)


@on_ranks(TWO, EVERY_GPU)
def test_zero_redundancy_optimizer_with_sgd_matches_the_original(world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    results = []
    for kind in (compat.ZeroRedundancyOptimizer, ZeroRedundancyOptimizer):
        model = Net().to(world.device)
        optimizer = kind(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        train_steps(world, nn.parallel.DistributedDataParallel(model), optimizer, range(3))
        optimizer.consolidate_state_dict()
        saved = optimizer.state_dict() if world.rank == 0 else None
        results.append(
            comparable([list(model.parameters()), saved, len(optimizer.optim.state) > 0])
        )
    assert_same_bits(*results)
