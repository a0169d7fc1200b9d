"""CUDA graphs, which can capture a model but not a step on the host."""

import pytest
import torch

from gpus import GPU, needs_gpus
from support import assert_same_bits, loss_of, noise, snapshot, train

pytestmark = [*needs_gpus(), pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]
OFFLOAD = {"offload_gradients": True}
CALLS = {
    "step": lambda model, optimizer: optimizer.step(),
    "clip": lambda model, optimizer: optimizer.clip_grad_norm_(1e-3),
    "load": lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "scale": lambda model, optimizer: model[2].weight.grad.mul_(3),
    "scale by a tensor": lambda model, optimizer: model[2].weight.grad.mul_(model[2].bias.data[0]),
    "norm": lambda model, optimizer: model[2].weight.grad.norm(),
}


@pytest.fixture(autouse=True)
def on_a_side_stream():
    """Graphs are captured on one, and autograd keeps to the stream that it first saw."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def capture(graph=None):
    return torch.cuda.graph(graph or torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream())


@pytest.mark.parametrize("warm_up_steps", [0, 1])
@pytest.mark.parametrize(
    ("call", "mode"),
    [*((call, {}) for call in ("step", "clip", "load")), *((call, OFFLOAD) for call in CALLS)],
    ids=str,
)
def test_a_call_under_capture_is_refused_and_changes_nothing(call, mode, warm_up_steps):
    results = []
    for tries in (False, True):
        model = GPU.model()
        optimizer = GPU.adamw(model.parameters(), **mode)
        train(model, optimizer, warm_up_steps)
        loss_of(model, 7).backward()
        if tries:
            with capture(), pytest.raises(RuntimeError, match="CUDA graph cannot capture"):
                CALLS[call](model, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        train(model, optimizer, 1)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_an_offloading_backward_under_capture_is_refused_and_changes_nothing(mode):
    results = []
    for tries in (False, True):
        model, x = GPU.model(), noise((8, 16), 0).cuda()
        optimizer = GPU.adamw(model.parameters(), **{mode: True})
        train(model, optimizer, 1)
        if tries:
            with capture(), pytest.raises(RuntimeError, match=f"{mode}=True.*cannot capture"):
                model(x).sum().backward()
            assert all(param.grad is None for param in model.parameters())
        train(model, optimizer, 2)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_captured_forward_and_backward_train_as_they_do_uncaptured(overlap, recwarn):
    results = []
    for graphed in (False, True):
        model, x, graph = GPU.model(), noise((8, 16), 0).cuda(), torch.cuda.CUDAGraph()
        optimizer = GPU.adamw(model.parameters(), lr=0.01)
        if overlap:
            optimizer.overlap_forward(model)
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if graphed:
            with capture(graph):
                model(x).square().mean().backward()
        for step in range(3):
            x.copy_(noise((8, 16), step))
            if graphed:
                graph.replay()
            else:
                optimizer.zero_grad()
                model(x).square().mean().backward()
            optimizer.step()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
    assert sum("step() now waits" in str(warning.message) for warning in recwarn) == overlap


def test_a_refused_step_leaves_nothing_of_the_scalers_behind():
    model, scaler = GPU.model(), torch.amp.GradScaler()
    optimizer = GPU.adamw(model.parameters())
    scaler.scale(loss_of(model, 0)).backward()
    with capture(), pytest.raises(RuntimeError, match="cannot capture"):
        scaler.step(optimizer)
    assert {"grad_scale", "found_inf"}.isdisjoint(vars(optimizer))


def test_a_graphed_callable_waits_for_its_weights_and_is_said_to_keep_gradients(late, recwarn):
    results = []
    for graphed in (False, True):
        model = GPU.model()
        if graphed:
            model = torch.cuda.make_graphed_callables(model, (noise((8, 16), 0).cuda(),))
        optimizer = GPU.adamw(model.parameters(), lr=0.01, offload_gradients=True)
        optimizer.overlap_forward(model)
        train(model, optimizer, 3)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
    assert sum("CUDA graphs keep 100%" in str(warning.message) for warning in recwarn) == 1
