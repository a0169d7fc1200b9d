import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gpus import GPU, needs_gpus
from offstep._native.engine import Engine
from support import assert_same_bits, loss_of, noise, snapshot, train

MODES = [{}, {"offload_gradients": True, "max_grad_norm": 0.5}, {"step_in_backward": True}]


class Awkward(nn.Module):
    """Reads weights in every way but through their own module, and not in their order."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(160, 160, bias=False)
        self.attention = nn.MultiheadAttention(160, 2)
        self.tied = nn.Linear(160, 160)
        self.tied.weight = self.head.weight
        self.unused = nn.Linear(3, 3)
        self.listed = nn.ParameterList([torch.randn(16, 160) / 4, torch.randn(160, 160) / 12])
        self.hidden = [self.listed[1]]

    def forward(self, x):
        x = x @ self.listed[0] @ self.hidden[0] + self.tied.bias
        return self.head(self.attention(x, x, self.tied(x))[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_overlap_gives_the_same_bits(route, mode, dtype, late):
    results = []
    for overlap in (False, True):
        model = Awkward().to(route.device, dtype)
        optimizer = route.adamw(model.parameters(), lr=0.01, bucket_bytes=1, **mode)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if overlap:
            optimizer.overlap_forward(model)
        for step in range(4):
            loss_of(model, step).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


def evaluate(model):
    with torch.inference_mode():
        return loss_of(model, 50).clone()


READS = {
    "evaluate": lambda model, optimizer: evaluate(model),
    "save": lambda model, optimizer: copy.deepcopy(model.state_dict()),
    "save the optimizer": lambda model, optimizer: copy.deepcopy(optimizer.state_dict()["state"]),
    "log": lambda model, optimizer: [param.data.norm() for param in model.parameters()],
    "copy": lambda model, optimizer: evaluate(copy.deepcopy(model)),
    "edit": lambda model, optimizer: [
        param.detach().mul_(0.5).clone() for param in model.parameters()
    ],
}


@pytest.mark.parametrize("read", READS)
def test_a_read_right_after_step_sees_the_new_weights(route, read, late):
    results = []
    for overlap in (False, True):
        model = route.model()
        optimizer = route.adamw(model.parameters(), offload_gradients=True)
        if overlap:
            optimizer.overlap_forward(model)
        train(model, optimizer, 2)
        seen = READS[read](model, optimizer)
        train(model, optimizer, 1)
        results.append((seen, snapshot(optimizer)))
    assert_same_bits(*results)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpus())])
def test_the_small_tensors_that_step_waits_for_are_always_sent_first(device, monkeypatch):
    model, call, orders = GPU.model(), Engine.call, []
    optimizer = GPU.adamw(model.parameters(), offload_gradients=True)
    optimizer.overlap_forward(model)
    monkeypatch.setattr(
        Engine, "call", lambda *a: (a[1] == "set_order" and orders.append([*a[2]]), call(*a))[1]
    )
    train(model, optimizer, 3)
    assert orders == [[0, 1, 3, 4, 5, 2]]


def test_each_module_waits_for_its_own_weights_and_they_are_sent_in_order_of_use(
    route, monkeypatch
):
    layers = nn.ModuleList(nn.Linear(130, 130, bias=False) for _ in range(3)).to(route.device)
    optimizer = route.adamw(layers.parameters(), offload_gradients=True)
    optimizer.overlap_forward(layers)
    call, log = Engine.call, []

    def logged(engine, name, *arguments):
        if name == "before_use":
            log.append(arguments[0])
        elif name == "set_order":
            log.append(list(arguments[0]))
        call(engine, name, *arguments)

    monkeypatch.setattr(Engine, "call", logged)
    for _ in range(3):
        log.append("iteration")
        x = noise((130,), 0).to(route.device)
        for index in (2, 0, 1):
            x = layers[index](x)
            log.append("ran")
        x.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    forward = ["iteration", 2, "ran", 0, "ran", 1, "ran"]
    assert log[4:] == [*forward, [2, 0, 1], *forward]


@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_compiled_model_overlaps_safely(route, compiled_first, late):
    results = []
    for overlap in (False, True):
        torch.compiler.reset()
        model = Awkward().to(route.device)
        optimizer = route.adamw(model.parameters(), lr=0.01, eps=1e-3, offload_gradients=True)
        compiled = torch.compile(model, backend="eager")
        if overlap:
            optimizer.overlap_forward(compiled if compiled_first else model)
        train(compiled, optimizer, 3)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


def test_weights_are_guarded_between_a_stepping_backward_and_step(route):
    results = []
    for overlap in (False, True):
        model = route.model()
        optimizer = route.adamw(model.parameters(), step_in_backward=True)
        if overlap:
            optimizer.overlap_forward(model)
        loss_of(model, 0).backward()
        seen = evaluate(model)
        optimizer.step()
        train(model, optimizer, 1)
        results.append((seen, snapshot(optimizer)))
    assert_same_bits(*results)


def test_waiting_is_hidden_from_the_models_dispatch_modes(route):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket)
            return func(*args, **(kwargs or {}))

    model, seen = route.model(), set()
    optimizer = route.adamw(model.parameters(), offload_gradients=True)
    optimizer.overlap_forward(model)
    train(model, optimizer, 1)
    with Spy():
        loss_of(model, 0)
    assert torch.ops.aten.addmm in seen
    assert torch.ops.aten.cat not in seen


def test_another_model_is_refused(route):
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        route.adamw(route.model().parameters()).overlap_forward(route.model())
