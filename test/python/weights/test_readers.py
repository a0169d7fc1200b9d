"""However a weight or the state is reached during an overlapped step, it is the new one."""

import concurrent.futures
import copy
import os
import pickle
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils import dlpack

from offstep._native.engine import Engine
from offstep._torch.dtensor import local_of
from ranks import EVERY_GPU, TWO, Whole, batch, build, on_ranks, train_steps
from support import (
    IN_PLACE,
    assert_same_bits,
    late_steps,
    needs_locks,
    noise,
    python,
    snapshot,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*torch.jit")


def with_and_without_overlap(route, program, **options):
    results = []
    for overlaps in (False, True):
        model = route.model()
        optimizer = route.adamw(model.parameters(), lr=0.01, offload_gradients=True, **options)
        if overlaps:
            optimizer.overlap_forward(model)
        seen = program(model, optimizer)
        train(model, optimizer, 1)
        results.append((seen, snapshot(optimizer)))
    assert_same_bits(*results)


def is_pending(param):
    return type(param) is not nn.Parameter


def functional_gradient(model):
    x = noise((8, 16), 0).to(model[0].weight.device)
    loss = torch.func.grad(lambda given: torch.func.functional_call(model, given, x).square().sum())
    return loss(dict(model.named_parameters()))


def in_a_thread(weight):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        return list(threads.map(torch.tensor, [weight] * 4))


def differentiated(weight):
    torch.vmap(torch.square)(weight).sum().backward()
    return weight.grad.clone()


READS = {
    "torch.tensor": torch.tensor,
    "as_tensor": lambda weight: torch.as_tensor(weight, dtype=torch.float64),
    "asarray": lambda weight: torch.asarray(weight, copy=True, requires_grad=False),
    "Parameter": lambda weight: nn.Parameter(weight).clone(),
    "vmap": torch.vmap(torch.sin),
    "vmap and backward": differentiated,
    "jacrev": torch.func.jacrev(lambda weight: weight.square().sum()),
    "TorchScript": lambda weight: torch._C.CompilationUnit("def f(w):\n  return w + 0\n").f(weight),
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "threads": in_a_thread,
    "compiled": lambda weight: torch.compile(lambda x: x * 2, backend="aot_eager")(weight),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_that_goes_round_torch_functions_waits(route, read, late):
    def program(model, optimizer):
        train(model, optimizer, 2)
        return [READS[read](param) for param in model[2].parameters()]

    with_and_without_overlap(route, program)


def test_a_functional_call_waits(route, late):
    def program(model, optimizer):
        train(model, optimizer, 2)
        return functional_gradient(model)

    with_and_without_overlap(route, program)


@needs_locks
@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_compiled_code_that_asks_for_a_weights_memory_is_refused(route, mode, late):
    model = route.model()
    optimizer = route.adamw(model.parameters(), **{mode: True})
    optimizer.overlap_forward(model)
    train(model, optimizer, 1)
    with pytest.raises(RuntimeError, match=r"memory of parameter 2 .*detach"):
        dlpack.to_dlpack(model[2].weight)
    assert dlpack.from_dlpack(dlpack.to_dlpack(model[2].weight.detach())).equal(model[2].weight)


KEPT = {
    "state_dict": lambda model: model.state_dict()["2.weight"],
    "data": lambda model: model[2].weight.data,
    "a row": lambda model: model[2].weight[3].detach(),
    "a bias": lambda model: model[2].bias.detach(),
}


@pytest.mark.parametrize("kept", KEPT)
def test_a_kept_view_is_new_after_step_and_the_other_weights_still_overlap(route, kept, late):
    def program(model, optimizer):
        view, seen = KEPT[kept](model), []
        for _ in range(3):
            train(model, optimizer, 1)
            seen.append(view.clone())
            view.mul_(0.5)
        return seen

    with_and_without_overlap(route, program)


def test_only_weights_that_are_held_lose_their_overlap_and_a_long_loss_is_reported(route):
    layers = nn.Sequential(nn.Linear(16, 1100), nn.Linear(1100, 20)).to(route.device)
    optimizer = route.adamw(layers.parameters(), offload_gradients=True)
    optimizer.overlap_forward(layers)
    train(layers, optimizer, 1)
    saved = (layers.state_dict(), optimizer.state_dict())
    for expected in ([False, False], [True, False], [True, True]):
        train(layers, optimizer, 1)
        assert [is_pending(layer.weight) for layer in layers] == expected
        saved = saved[0]["1.weight"] if isinstance(saved, tuple) else None
    saved = layers[1].weight.data
    with pytest.warns(RuntimeWarning, match="holds a view of parameter 2 of") as warned:
        train(layers, optimizer, 45)
    assert len(warned) == 1


def first(optimizer):
    return optimizer.state[optimizer.param_groups[0]["params"][2]]


KEPT_STATE = {
    "nothing": (lambda optimizer: optimizer, lambda optimizer: first(optimizer)["exp_avg"]),
    "state": (lambda optimizer: optimizer.state, lambda state: [*state.values()][2]["exp_avg"]),
    "entry": (first, lambda entry: entry["exp_avg"]),
    "moment": (lambda optimizer: first(optimizer)["exp_avg"], lambda moment: moment),
    "view": (lambda optimizer: first(optimizer)["exp_avg_sq"][1], lambda row: row),
    "step": (lambda optimizer: first(optimizer)["step"].detach(), lambda step: step),
    "state_dict": (lambda optimizer: optimizer.state_dict(), lambda x: x["state"][2]["step"]),
}


@pytest.mark.parametrize("moments", [None, "int8"])
@pytest.mark.parametrize("kept", KEPT_STATE)
def test_the_state_is_new_after_step(route, kept, moments, late):
    keep, read = KEPT_STATE[kept]

    def program(model, optimizer):
        train(model, optimizer, 1)
        held = keep(optimizer)
        train(model, optimizer, 2)
        return read(held).clone()

    with_and_without_overlap(route, program, moments=moments)


@pytest.mark.parametrize("options", [{"moments": "int8"}, {"master_weights": True}])
def test_state_that_has_been_read_and_let_go_costs_no_overlap(route, options):
    model = route.model(torch.bfloat16)
    optimizer = route.adamw(model.parameters(), offload_gradients=True, **options)
    optimizer.overlap_forward(model)
    for _ in range(3):
        train(model, optimizer, 1)
        assert is_pending(model[2].weight)
        optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("how", ["values", "whole"])
def test_state_that_is_replaced_right_after_step_is_that_steps(route, how, late):
    def program(model, optimizer):
        for _ in range(3):
            train(model, optimizer, 1)
            if how == "whole":
                optimizer.state = {p: copy.deepcopy(x) for p, x in optimizer.state.items()}
            else:
                for entry in optimizer.state.values():
                    entry.update({key: value.clone() for key, value in entry.items()})
                del entry

    with_and_without_overlap(route, program)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_new_weights(late):
    def program(model, optimizer):
        train(model, optimizer, 1)
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                os.write(writer, pickle.dumps(model[2].weight[0].tolist()))
            finally:
                os._exit(0)
        os.close(writer)
        os.waitpid(child, 0)
        with os.fdopen(reader, "rb") as pipe:
            return pickle.load(pipe)

    with_and_without_overlap(IN_PLACE, program)


@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_a_program_may_end_in_mid_step_and_read_its_weights_as_it_does(mode):
    printed = python(f"""
        import atexit, os, sys
        os.dup2(1, 2)
        atexit.register(lambda: print(round(model.weight[0, 0].item(), 3)))
        import torch, offstep
        model = torch.nn.Linear(200, 200)
        torch.nn.init.zeros_(model.weight)
        optimizer = offstep.AdamW(model.parameters(), lr=1, transfer="stream", {mode}=True)
        optimizer.overlap_forward(model)
        model(torch.ones(200)).sum().backward()
        optimizer.step()
    """)
    assert printed == "-1.0\n"


@on_ranks(TWO, EVERY_GPU)
def test_any_use_of_a_shard_waits_and_fsdp_still_overlaps(world):
    model, _, optimizer = build(world, "fsdp-offload")
    reference, weight = Whole(world), model.layers[2].weight
    optimizer.overlap_forward(model)
    reads = [
        lambda: weight.full_tensor(),
        lambda: (weight * 1).full_tensor(),
        lambda: kept.full_tensor(),
    ]
    for step, read in enumerate(reads):
        with late_steps():
            train_steps(world, model, optimizer, [step])
            assert (type(local_of(weight)) is torch.Tensor) == (step == 2)
            reference.step(step)
            found = read().detach().cpu()
            optimizer.wait()
        torch.testing.assert_close(
            found, reference.model.layers[2].weight.detach(), atol=1e-5, rtol=0
        )
        kept = model.state_dict()["layers.2.weight"] if step == 1 else None
    assert model(batch(0, 0).to(world.device)).isfinite()


@pytest.mark.parametrize("mode", ["maximize", "offload_gradients", "step_in_backward"])
@pytest.mark.parametrize("reader", ["a thread", "a signal handler"])
def test_a_reader_that_comes_as_an_update_starts_loses_none_of_it(route, mode, reader):
    def trained(is_read):
        model = route.model()
        optimizer = route.adamw(model.parameters(), lr=0.01, **{mode: True})
        optimizer.overlap_forward(model)
        call, threads = Engine.call, []

        def read_first(engine, name, *arguments):
            if is_read and reader == "a thread" and name in ("step", "gradient_ready"):
                threads.append(threading.Thread(target=lambda: len(optimizer.state)))
                threads[-1].start()
                threads[-1].join(0.02)
            elif is_read and name == "step":
                len(optimizer.state)
            call(engine, name, *arguments)

        with mock.patch.object(Engine, "call", read_first):
            train(model, optimizer, 3)
        for thread in threads:
            thread.join()
        return snapshot(optimizer)

    assert_same_bits(trained(True), trained(False))


def test_a_weight_on_its_way_can_be_taken_as_a_subclass(route):
    class Labelled(torch.Tensor):
        pass

    def program(model, optimizer):
        with late_steps():
            train(model, optimizer, 1)
            return model[2].weight.as_subclass(Labelled).tolist()

    with_and_without_overlap(route, program)
