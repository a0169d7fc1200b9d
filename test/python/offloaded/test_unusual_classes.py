"""Classes that do more in a constructor, or keep more between steps, than torch's own."""

import copy
import math
import types

import pytest
import torch
import torch.distributed as dist

import offstep
from classes import (
    Nested,
    assert_close,
    assert_same_result,
    comparable,
    copies_of,
    everything_in,
    params_on,
    saved_copy,
)
from offstep._classes import trial
from offstep._classes.nested import are_alike
from paged import on_each_device
from ranks import EVERY_GPU, TWO, on_ranks
from support import assert_same_bits, backward_with, give_gradients, noise_like, run


class Descent(torch.optim.Optimizer):
    """Each subclass has its own factor on the step."""

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    def factor(self, group, param):
        return 1

    @torch.no_grad()
    def step(self, closure=None, scale=1):
        for group in self.param_groups:
            for param in (x for x in group["params"] if x.grad is not None):
                param.sub_(param.grad, alpha=group["lr"] * scale * self.factor(group, param))


class TakesOnlyGroups(Descent):
    def __init__(self, groups):
        for group in groups:
            assert group.keys() == {"params", "is_fast"}
            group["lr"] = 0.1 if group["is_fast"] else 0.01
        torch.optim.Optimizer.__init__(self, groups, {})


class TakesOnlyTensors(Descent):
    def __init__(self, params):
        super().__init__(sorted(params, key=torch.numel))


class KeepsFirstRates(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.rates = [group["lr"] for group in self.param_groups]

    def factor(self, group, param):
        return 0.1 / self.rates[[x is group for x in self.param_groups].index(True)]


class CompletesGroups(Descent):
    def add_param_group(self, group):
        super().add_param_group({**group, "lr": 10 * group.get("lr", 1e-3)})


def two_groups(params, first, second):
    return [{"params": params[:2], **first}, {"params": params[2:], **second}]


@pytest.mark.parametrize(
    ("kind", "groups_of"),
    [
        (TakesOnlyGroups, lambda x: two_groups(x, {"is_fast": True}, {"is_fast": False})),
        (KeepsFirstRates, lambda x: [{"params": x, "lr": 1e-5}]),
        (CompletesGroups, lambda x: two_groups(x, {"lr": 1e-2}, {})),
    ],
)
@on_each_device
def test_the_constructor_sees_each_groups_own_keys(kind, groups_of, device):
    params = params_on(device)
    optimizer, own = offstep.Offloaded(groups_of(params), kind), kind(groups_of(copies_of(params)))
    for one in (optimizer, own):
        if kind is CompletesGroups:
            one.add_param_group({"params": params_on(device), "lr": 0.5})
        run(one, [x for group in one.param_groups for x in group["params"]], [0, 1])
    assert_same_result(optimizer, own)


def test_a_class_that_takes_no_groups_can_have_them_here():
    groups = two_groups(params_on("cpu"), {"lr": 0.5}, {"name": "rest"})
    assert [x["lr"] for x in offstep.Offloaded(groups, TakesOnlyTensors).param_groups] == [
        0.5,
        1e-3,
    ]


class ReadsShapes(Descent):
    def __init__(self, params):
        super().__init__(params)
        for group in self.param_groups:
            group["lr"] /= max(x.shape[1] for x in group["params"])


class HasHook(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.register_step_post_hook(lambda *_: None)


class ReadsOtherRates(Descent):
    def factor(self, group, param):
        return group["lr"] / max(x["lr"] for x in self.param_groups)


class CountsInObject(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.clock = types.SimpleNamespace(steps=0)

    def step(self, closure=None):
        self.clock.steps += 1
        super().step(scale=1 if self.clock.steps < 100 else 0.1)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (KeepsFirstRates, "keeps rates for all its groups"),
        (ReadsShapes, "derives options from .* shapes"),
        (HasHook, "registers hooks"),
        (ReadsOtherRates, "needs all its tensors"),
        (CountsInObject, "needs all its tensors"),
    ],
)
@on_each_device
def test_a_class_that_would_be_stepped_wrongly_is_refused(kind, cause, device):
    with pytest.raises(ValueError, match=f"{kind.__name__} {cause}"):
        offstep.Offloaded(two_groups(params_on(device), {"lr": 1e-3}, {"lr": 1e-5}), kind)


def test_a_second_group_is_tried_beside_the_first():
    optimizer = offstep.Offloaded(params_on("cpu"), ReadsOtherRates)
    with pytest.raises(ValueError, match="needs all its tensors"):
        optimizer.add_param_group({"params": params_on("cpu")})


def test_options_for_a_groups_class_go_in_the_group():
    with pytest.raises(TypeError, match="a group has no optimizer_kwargs"):
        offstep.Offloaded([{"params": params_on("cpu"), "optimizer_kwargs": {"lr": 1}}], Descent)


class Projecting(Descent):
    """As AdamP, acts on a sum over the whole tensor, but only if it is nearly zero."""

    def factor(self, group, param):
        return 1 if (param * param.grad).sum().abs() > 1e-12 else 0.5


class RowWise(Descent):
    def factor(self, group, param):
        param.grad /= param.grad.norm(dim=1, keepdim=True) + param.new_ones(())
        return 1


@pytest.mark.parametrize(
    ("kind", "dim", "fits"), [(Projecting, 0, False), (RowWise, 0, True), (RowWise, 1, False)]
)
@on_each_device
def test_a_sum_across_shards_is_seen_even_where_it_changes_nothing(kind, dim, fits, device):
    optimizer = offstep.Offloaded(params_on(device)[:1], kind)
    (group,) = optimizer.param_groups
    wrapped = optimizer._classes.of(group)
    assert trial.can_step_shards(wrapped, group, [dim], group["params"][0].device, {}) is fits


class Scaled(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.scale, self.calls = 1.0, 0

    def step(self, closure=None):
        self.calls += 1
        super().step(scale=self.scale)


@pytest.mark.parametrize("in_backward", [False, True])
@on_each_device
def test_the_classs_attributes_can_be_read_and_set(in_backward, device):
    params = params_on(device)
    optimizer = offstep.Offloaded(params, Scaled, step_in_backward=in_backward)
    own = Scaled(copies := copies_of(params))
    for one, some in ((optimizer, params), (own, copies)):
        for scale in (0.0, 50.0, 2.0):
            one.scale = scale
            run(one, some, [0])
        one.load_state_dict(saved_copy(one))
        assert (one.calls, one.scale) == (3, 2.0)
        assert not hasattr(one, "other")
    assert_same_result(optimizer, own)


@on_each_device
def test_keywords_of_step_are_refused_where_backward_has_stepped(device):
    optimizer = offstep.Offloaded(params := params_on(device), Descent, step_in_backward=True)
    backward_with(params, noise_like(params, 0))
    with pytest.raises(TypeError, match=r"stepped before step\(\) is given scale"):
        optimizer.step(scale=2)


class CountsByTens(Descent):
    def step(self, closure=None):
        self.state["rounds"] = self.state.get("rounds", 0) + 10
        super().step(scale=self.state["rounds"])


def saved_state(optimizer, folder):
    """Returns what loads it."""
    if folder is None:
        state = saved_copy(optimizer)
        return lambda other: other.load_state_dict(copy.deepcopy(state))
    optimizer.save(folder)
    return lambda other: other.load(folder)


@pytest.mark.parametrize("to_folder", [False, True])
@pytest.mark.parametrize("other", [Descent, CountsByTens])
@on_each_device
def test_each_class_keeps_its_own_count_through_many_resumes(other, to_folder, tmp_path, device):
    def make(params):
        return offstep.Offloaded(two_groups(params, {}, {"optimizer_class": other}), Nested)

    params = params_on(device)
    run(unbroken := make(copies := copies_of(params)), copies, range(6))
    optimizer = make(params)
    for seeds in ([0, 1], [], [2, 3], [4, 5]):
        run(optimizer, params, seeds)
        saved_state(optimizer, tmp_path if to_folder else None)(optimizer := make(params))
    assert_same_bits(everything_in(optimizer), everything_in(unbroken))


@pytest.mark.parametrize("to_folder", [False, True])
@on_each_device
def test_going_back_to_before_the_first_step_forgets_the_counts(to_folder, tmp_path, device):
    optimizer = offstep.Offloaded(params := params_on(device), Nested)
    load = saved_state(optimizer, tmp_path if to_folder else None)
    run(optimizer, params, range(3))
    load(optimizer)
    run(own := Nested(copies := copies_of(params)), copies, [3])
    run(optimizer, params, [3])
    assert optimizer.param_groups[0]["count"] == 1
    assert_same_result(optimizer, own)


@pytest.mark.parametrize("saver", [torch.optim.AdamW, torch.optim.NAdam])
@on_each_device
def test_state_with_more_options_than_the_class_has_is_another_classs(saver, device):
    run(other := saver(params := params_on(device)), params, [0])
    with pytest.raises(ValueError, match=r"not saved by .*RAdam"):
        offstep.Offloaded(params, torch.optim.RAdam).load_state_dict(other.state_dict())


@on_each_device
def test_a_scheduler_that_cycles_momentum_cycles_adamws_beta1(device):
    params = params_on(device)
    groups = two_groups(params, {}, {"optimizer_class": torch.optim.AdamW})
    copies = copies_of(params)
    every = [
        offstep.Offloaded(groups, torch.optim.SGD, momentum=0.9),
        torch.optim.SGD(copies[:2], momentum=0.9),
        torch.optim.AdamW(copies[2:]),
    ]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(x, 0.1, total_steps=10) for x in every]
    for seed in range(5):
        for some in (params, copies):
            give_gradients(some, seed)
        for one in (*every, *schedulers):
            one.step()
    assert_close(comparable(params), comparable(copies))


def test_numbers_that_are_not_finite_are_alike_only_to_themselves():
    values = (1.0, math.inf, -math.inf, math.nan)
    for margin in (0, 1e-4):
        found = [[are_alike(x, y + 0, margin) for y in values] for x in values]
        assert found == torch.eye(4, dtype=torch.bool).tolist()


class RunsOutOfMemory(Descent):
    is_short = False

    def step(self, closure=None):
        if self.is_short:
            raise MemoryError("no room")
        super().step()


@on_ranks(TWO, EVERY_GPU)
def test_a_class_that_raises_on_one_rank_raises_on_all_and_leaves_them_equal(world):
    params = params_on(world.device, shapes=[(9, 9)] * 4 * world.size)
    optimizer = offstep.Offloaded(
        params, RunsOutOfMemory, process_group=dist.group.WORLD, bucket_bytes=100
    )
    run(optimizer, params, [0])
    RunsOutOfMemory.is_short = is_short = world.rank == 0
    try:
        with pytest.raises(MemoryError if is_short else RuntimeError, match="no room"):
            run(optimizer, params, [1])
    finally:
        RunsOutOfMemory.is_short = False
    before = comparable(params)
    run(optimizer, params, [2])
    assert not any(map(torch.equal, before, comparable(params)))
    dist.all_gather_object(every := [None] * world.size, comparable(params))
    assert_same_bits(every[0], every[-1])
