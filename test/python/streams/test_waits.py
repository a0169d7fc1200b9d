"""Each wait and each hold on a gradient, in a program that goes wrong without it.

test/cuda/test_mutants.py removes them one by one, and runs these.
"""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join

import offstep
from gpus import GPU, by_address, collective_in_flight, needs_gpus, simulating, stall
from offstep._gradients.at_step import AtStep
from offstep._native import engine
from offstep._torch.dtensor import sharded_like
from ranks import EVERY_GPU, Net, Whole, batch, on_ranks, shard
from support import IN_PLACE, OverwritesItsGradient, late_steps

pytestmark = needs_gpus()
on_gpus = on_ranks(EVERY_GPU)
COUNT = 20_000  # too many elements to be packed
# A first step then moves each weight by one, against the sign of its gradient.
UNIT_STEP = {"lr": 1.0, "weight_decay": 0, "eps": 1e-12}
OFFLOAD = {"offload_gradients": True}


def slow_link():
    """A tensor takes 40 ms."""
    return simulating(link_gbps=0.002)


def zeros(count=1, size=COUNT, device="cuda"):
    return nn.ParameterList(torch.zeros(size, device=device) for _ in range(count))


def pull(params, *gradients):
    sum((param * x).sum() for param, x in zip(params, gradients, strict=True)).backward()


def values(tensor):
    """As they are now, and not when a slow copy ends."""
    return {round(value, 3) for value in tensor.detach().clone().cpu().flatten().tolist()}


class Holder(nn.Module):
    """Reads its weights by their address, which only a hook on the module can guard."""

    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(COUNT, device=device))
        self.view = by_address(self.weight)

    def forward(self):
        return self.view.clone()


READS = {
    "module": lambda model, optimizer: model(),
    "parameter": lambda model, optimizer: model.weight.clone(),
    "wait": lambda model, optimizer: (optimizer.wait(), model.view)[1],
    "exit": lambda model, optimizer: (engine._let_steps_end(), model.view)[1],
}


@pytest.mark.parametrize(
    ("read", "device"), [*((read, "cuda") for read in READS), ("module", "cpu")]
)
def test_a_read_waits_for_an_overlapped_step(read, device):
    route = GPU if device == "cuda" else IN_PLACE
    model = Holder(route.device)
    optimizer = route.adamw(model.parameters(), **UNIT_STEP, **OFFLOAD)
    optimizer.overlap_forward(model)
    pull([model.weight], 1)
    with slow_link(), late_steps() if route is IN_PLACE else contextlib.nullcontext():
        optimizer.step()
        assert values(READS[read](model, optimizer)) == {-1}


def test_a_compiled_module_waits_for_all_its_weights():
    model = nn.Sequential(Holder("cuda"))
    model[0].forward = lambda _: model[0].view.clone()
    compiled = torch.compile(model, backend="eager")
    optimizer = GPU.adamw(model.parameters(), **UNIT_STEP, **OFFLOAD)
    optimizer.overlap_forward(compiled)
    compiled(None)
    pull(list(model.parameters()), 1)
    with slow_link():
        optimizer.step()
        assert values(compiled(None)) == {-1}


@pytest.mark.parametrize("how", ["module", "parameter"])
def test_a_step_waits_once_a_graph_has_captured_the_model(how):
    model, graph = Holder("cuda"), torch.cuda.CUDAGraph()
    optimizer = GPU.adamw(model.parameters(), **UNIT_STEP)
    optimizer.overlap_forward(model)
    pull([model.weight], 1)
    optimizer.step()
    with torch.cuda.graph(graph):
        read = READS[how](model, optimizer)
    with slow_link(), pytest.warns(RuntimeWarning, match="step.. now waits"):
        optimizer.step()
        graph.replay()
    assert values(read) == {-2}


def test_a_graph_that_was_captured_before_overlap_forward_waits_at_each_replay():
    model, graph = Holder("cuda"), torch.cuda.CUDAGraph()
    optimizer = GPU.adamw(model.parameters(), **UNIT_STEP)
    with torch.cuda.graph(graph):
        read = model()
    optimizer.overlap_forward(model)
    pull([model.weight], 1)
    with slow_link():
        optimizer.step()
        graph.replay()
    assert values(read) == {-1}


@pytest.mark.parametrize("kept", ["view", "state"])
def test_a_step_waits_for_what_someone_else_holds(kept):
    model = Holder("cuda")
    optimizer = GPU.adamw(model.parameters(), **UNIT_STEP)
    optimizer.overlap_forward(model)
    held = model.weight.detach() if kept == "view" else optimizer.state
    pull([model.weight], 1)
    with slow_link():
        optimizer.step()
        assert values(held) == {-1} if kept == "view" else held[model.weight]["step"] == 1


def test_a_weight_that_backward_has_stepped_is_not_taken_for_an_edited_one():
    model = Holder("cuda")
    optimizer = GPU.adamw(model.parameters(), **UNIT_STEP, step_in_backward=True)
    optimizer.overlap_forward(model)
    with slow_link():
        pull([model.weight], 1)
        assert values(model.weight) == {-1}
        optimizer.step()


def test_a_weight_that_was_read_between_two_backwards_is_compared_at_the_step():
    params = zeros(2)
    optimizer = GPU.adamw(params, **UNIT_STEP, step_in_backward=True)
    optimizer.overlap_forward(params)
    pull([params[0]], 1)
    assert values(params[0]) == {-1}
    pull([params[1]], 1)
    optimizer.step()
    assert values(params[1]) == {-1}


ALIASES = {
    "wait": READS["wait"],
    "data": lambda model, optimizer: model.weight.data,
    "state_dict": lambda model, optimizer: model.state_dict()["weight"],
}


@pytest.mark.parametrize("how", ALIASES)
def test_an_edit_through_an_alias_counts_on_any_stream_that_follows_the_step(how):
    model, side = Holder("cuda"), torch.cuda.Stream()
    optimizer = GPU.adamw(model.parameters(), **UNIT_STEP)
    optimizer.overlap_forward(model)
    pull([model.weight], 1)
    optimizer.step()
    side.wait_stream(torch.cuda.current_stream())
    stall()
    alias = ALIASES[how](model, optimizer)
    with torch.cuda.stream(side):
        alias.fill_(5)
    torch.cuda.synchronize()
    optimizer.step()
    assert values(model.weight) == {4}


def test_a_backward_that_steps_waits_at_its_end():
    params = zeros()
    optimizer = GPU.adamw(params, **UNIT_STEP, step_in_backward=True)
    weights = by_address(params[0])
    with slow_link():
        pull(params, 1)
        assert values(weights) == {-1}
    optimizer.step()


def test_a_second_overlapped_step_waits_for_the_first_to_see_edits():
    params = zeros()
    optimizer = GPU.adamw(params, **UNIT_STEP)
    optimizer.overlap_forward(params)
    pull(params, 1)
    with slow_link():
        for _ in range(3):
            optimizer.step()
        assert values(params[0]) == {-3}
    # Weights that were compared before they arrived would be fetched again.
    assert optimizer.stats()["bytes_to_host"] == (1 + 3) * params[0].nbytes


def test_the_state_waits_for_an_overlapped_step():
    params = zeros()
    optimizer = GPU.adamw(params, **UNIT_STEP, **OFFLOAD)
    optimizer.overlap_forward(params)
    pull(params, 1)
    weights = by_address(params[0])
    with slow_link():
        optimizer.step()
        assert optimizer.state[params[0]]["step"] == 1
        assert type(params[0]) is nn.Parameter
        assert values(weights) == {-1}


def test_a_step_that_is_interrupted_twice_waits_so_that_an_edit_is_kept():
    params = [torch.zeros(3, requires_grad=True, device="cuda") for _ in range(2)]
    optimizer = GPU.adamw(params, **UNIT_STEP)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    interrupted_calls, call = ["step", "wait"], engine.Engine.call

    def interrupting(self, name, *arguments):
        call(self, name, *arguments)
        if interrupted_calls[:1] == [name]:
            del interrupted_calls[0]
            raise KeyboardInterrupt

    with mock.patch.object(engine.Engine, "call", interrupting), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert not interrupted_calls
    for param in params:
        param.data.fill_(100)
    optimizer.step()
    torch.testing.assert_close(torch.stack(params).cpu(), torch.full((2, 3), 99.0))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_closing_completes_an_overlapped_step(device):
    params = zeros(2, COUNT // 2, device) if device == "cpu" else zeros(2)
    optimizer = offstep.AdamW(params, transfer="stream", **UNIT_STEP)
    optimizer.overlap_forward(params)
    pull(params, 1, 1)
    optimizer.step()
    with slow_link():
        optimizer.step()
        optimizer.close()
        assert values(params[0]) == {-2}


def test_packed_weights_are_back_for_every_stream_that_follows_the_step():
    params, side = zeros(2, COUNT // 2), torch.cuda.Stream()
    optimizer = GPU.adamw(params, **UNIT_STEP, **OFFLOAD)
    optimizer.overlap_forward(params)
    pull(params, 1, 1)
    with slow_link():
        optimizer.step()
    side.wait_stream(torch.cuda.current_stream())
    stall()
    stall()
    first = params[0].clone()
    with torch.cuda.stream(side):
        assert values(params[1].clone()) == {-1}
    assert values(first) == {-1}


def test_a_step_waits_for_gradients_on_a_side_stream():
    (param,) = zeros(size=5)  # it has no checksum, whose comparison would wait for the stream
    optimizer = GPU.adamw([param], **UNIT_STEP)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        param.grad.fill_(2)
        optimizer.step()
    assert values(optimizer.state[param]["exp_avg"]) == {0.2}


def test_gradients_that_had_to_be_laid_out_anew_are_held():
    params = zeros(3)
    optimizer = GPU.adamw(params, **UNIT_STEP)
    for param, sign in zip(params, (1, -1, -1), strict=True):
        param.grad = torch.full((2 * COUNT,), float(sign), device="cuda")[::2]
    collect = AtStep.collect

    def collect_and_reuse_memory(*arguments):
        found = collect(*arguments)
        _ = [torch.zeros(COUNT, device="cuda") for _ in range(9)]
        return found

    with mock.patch.object(AtStep, "collect", collect_and_reuse_memory):
        optimizer.step()
    assert [values(param) for param in params] == [{-1}, {1}, {1}]


def sums_of_a_chain(make, bucket_bytes, order=list):
    """Each gradient can take the memory of the one before."""
    params = zeros(12)
    optimizer = make(params, **OFFLOAD, bucket_bytes=bucket_bytes)
    pull(params, *range(12))
    optimizer.zero_grad()
    with simulating(link_gbps=0.01):
        pull(order(params), *order(range(12)))
        optimizer.step()
    optimizer.consolidate_state_dict()
    if dist.is_initialized() and dist.get_rank():
        return
    found = [values(entry["exp_avg"]) for entry in optimizer.state_dict()["state"].values()]
    assert found == [{round(0.1 * i, 3)} for i in range(12)]


@pytest.mark.parametrize("bucket_bytes", [1 << 24, 2 * COUNT])
def test_a_gradient_is_held_until_it_has_been_copied(bucket_bytes):
    sums_of_a_chain(GPU.adamw, bucket_bytes)


@on_gpus
def test_a_gradient_is_held_until_it_has_been_reduced(world):
    """These come in the opposite order to the last backward's, and so wait for their turn."""
    sums_of_a_chain(world.sliced, COUNT, lambda items: list(items)[::-1])


def add_to_a_gradient_that_is_then_overwritten(make):
    x, param = zeros(2)
    optimizer = make([param], **OFFLOAD)
    with slow_link():
        for _ in range(2):
            ((OverwritesItsGradient.apply(x) + param) * torch.ones_like(x)).sum().backward()
    assert optimizer.clip_grad_norm_(1e9).item() == pytest.approx(2 * COUNT**0.5)


def test_an_addend_is_copied_before_another_branch_overwrites_it():
    add_to_a_gradient_that_is_then_overwritten(GPU.adamw)


@on_gpus
def test_an_addend_is_copied_before_it_is_reduced(world):
    add_to_a_gradient_that_is_then_overwritten(world.sliced)


@pytest.mark.parametrize("given", ["by backward", "by hand"])
def test_a_gradient_is_the_callers_again_once_it_has_been_handed_over(given):
    (param,), kept = zeros(), []
    optimizer = GPU.adamw([param], **OFFLOAD)
    with slow_link():
        if given == "by backward":  # which returns a workspace, as a graphed module does
            product = param * 1
            product.grad_fn.register_hook(lambda gradients, _: kept.append(gradients[0].detach()))
            product.sum().backward()
            kept[0].zero_()
        else:
            pull([param], 0)
            addend = torch.ones_like(param)
            before = torch.cuda.memory_allocated()
            param.grad.add_(addend)
            assert torch.cuda.memory_allocated() == before
    assert values(param.grad.clone()) == {1}
    optimizer.close()


@on_gpus
def test_a_gradient_given_by_hand_is_let_go_when_it_has_been_reduced(world):
    (param,) = zeros()
    optimizer = world.sliced([param], **OFFLOAD)
    param.grad = torch.ones_like(param)
    given = weakref.ref(param.grad)
    optimizer.clip_grad_norm_(1e9)
    assert given() is None


@on_gpus
def test_no_sums_are_pinned_while_a_collective_is_in_flight(world):
    params = zeros(size=10 * COUNT)
    optimizer = GPU.adamw(params, **UNIT_STEP, step_in_backward=True, bucket_bytes=1)
    pull(params, 1)
    optimizer.step()
    collective_in_flight()
    with optimizer.accumulating():
        pull(params, 1)
    optimizer.step()
    assert values(params[0]) == {-2}


@on_gpus
def test_nothing_is_pinned_while_a_collective_is_in_flight(world):
    first, second = zeros(2)
    optimizer = world.sliced([first], **UNIT_STEP)
    pull([first, second], 1, 1)
    collective_in_flight()
    optimizer.step()
    optimizer.add_param_group({"params": [second]})
    collective_in_flight()
    optimizer.step()
    assert [values(first), values(second)] == [{-2}, {-1}]


@on_gpus
def test_nor_is_it_by_an_optimizer_that_has_no_ranks_as_under_ddp(world):
    (param,) = zeros()
    optimizer = world.adamw([param], **UNIT_STEP)
    pull([param], 1)
    collective_in_flight()
    optimizer.step()
    assert optimizer.stats()["pinned_bytes"] >= 2 * param.nbytes


@on_gpus
def test_the_weights_of_rank_0_have_arrived_when_the_optimizer_has_been_made(world):
    for params in (zeros(1), zeros(2)):  # one tensor goes as it is, and two through a buffer
        for param in params:
            param.data.fill_(5 + world.rank)
        with simulating(delay_us=20_000, seed=world.rank):
            world.sliced(params)
            assert {value for param in params for value in values(param)} == {5}


@on_gpus
def test_collectives_keep_their_place_among_the_engines_copies(world):
    params = zeros(3)
    optimizer = world.sliced(params, **UNIT_STEP, bucket_bytes=COUNT)
    params[0].data.fill_(world.rank)
    with simulating(delay_us=2000, seed=world.rank):
        pull(params, *[1 + world.rank] * 3)
        optimizer.step()
    assert [values(param) for param in params] == [{-1}] * 3
    mean = (1 + world.size) / 2
    assert [values(optimizer.state[p]["exp_avg"]) for p in params] == [{round(mean / 10, 3)}] * 3


@on_gpus
def test_a_rank_that_has_joined_reads_its_weights_before_they_are_overwritten(world):
    (param,) = zeros()
    optimizer = world.sliced([param], **UNIT_STEP)
    with torch.cuda.stream(torch.cuda.Stream()), Join([optimizer]):
        if world.rank == 0:
            pull([param], 1)
            optimizer.step()
        else:
            real = optimizer._session.gradients.begin_update
            copies = []

            def read_late(*arguments):
                real(*arguments)
                stall()
                copies.append(param.detach().clone())

            optimizer._session.gradients.begin_update = read_late
    torch.cuda.synchronize()
    assert values(param) == {-1}
    assert world.rank == 0 or values(copies[0]) == {0}


@on_gpus
def test_fsdp_gathers_shards_only_once_they_are_back(world):
    model, reference = shard(Net().cuda(), world.mesh()), Whole(world, lr=0.1)
    model.layers[0].set_modules_to_forward_prefetch([model.layers[2], model.layers[4]])
    optimizer = world.adamw(model.parameters(), lr=0.1, eps=1e-5, bucket_bytes=1, **OFFLOAD)
    optimizer.overlap_forward(model)
    model(batch(0, world.rank).cuda()).backward()
    reference.step(0)
    with slow_link():
        optimizer.step()
        loss = model(batch(1, 0).cuda()).item()
    assert loss == pytest.approx(reference.model(batch(1, 0)).item(), rel=1e-3)


@on_gpus
def test_a_gradient_that_fsdp_is_still_copying_to_the_host_is_awaited(world):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    model = fully_shard(
        nn.Linear(8, 8, False), mesh=world.mesh(), offload_policy=CPUOffloadPolicy()
    )
    optimizer = world.adamw(model.parameters(), betas=(0.0, 0.0), **OFFLOAD)
    model(torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
    landing = torch.zeros_like(model.weight.to_local()).pin_memory()
    model.weight.grad = sharded_like(model.weight, landing)
    new = torch.full(landing.shape, 7.0, device="cuda")
    stall()
    landing.copy_(new, non_blocking=True)
    optimizer.step()
    assert values(optimizer.state[model.weight]["exp_avg"].to_local()) == {7}
