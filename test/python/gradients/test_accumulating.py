"""step_in_backward with micro-batches."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import (
    PRECISIONS,
    Twin,
    accumulate,
    assert_same_bits,
    backward_with,
    loss_of,
    noise,
    noise_like,
    snapshot,
)

IN_BACKWARD, OFFLOAD = {"step_in_backward": True}, {"offload_gradients": True}
# With tiny buckets the model counts as large, and its gradients land in a ring.
every_size = pytest.mark.parametrize("bucket_bytes", [None, 1], ids=["small", "large"])


def after_random_micro_batches(route, dtype, overlaps, **options):
    """Their number varies, and each leaves some tensors out."""
    params, choose = nn.ParameterList(route.params(dtype)), random.Random(0)
    optimizer = route.adamw(params, **options)
    if overlaps:
        optimizer.overlap_forward(params)
    for step, count in enumerate([1, 3, 2, 1, 4]):
        micro_batches = [noise_like(params, 10 * step + i) for i in range(count)]
        for gradients in micro_batches:
            gradients[choose.randrange(len(params))] = None
        accumulate(optimizer, params, micro_batches)
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


@every_size
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_last_backward_gives_the_bits_of_offload_gradients(route, precision, bucket_bytes):
    dtype, options = PRECISIONS[precision]
    found, expected = (
        after_random_micro_batches(
            route, dtype, overlaps, bucket_bytes=bucket_bytes, **options, **x
        )
        for x, overlaps in [(IN_BACKWARD, bucket_bytes == 1), (OFFLOAD, False)]
    )
    assert_same_bits(found, expected)


@every_size
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_model_matches_torch(streamed, bucket_bytes, reentrant):
    def backward(model, seed):
        x = noise((8, 16), seed).to(model[0].weight.device).requires_grad_()
        for layer in model:
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        x.square().mean().backward()

    model, theirs = streamed.model(), streamed.model().cpu()
    optimizer = streamed.adamw(
        model.parameters(), eps=1e-4, bucket_bytes=bucket_bytes, **IN_BACKWARD
    )
    twin = Twin(model.parameters(), groups=lambda _: theirs.parameters(), eps=1e-4)
    twin.copies = list(theirs.parameters())
    for step in range(3):
        with optimizer.accumulating():
            backward(model, step)
        backward(model, 10 + step)
        optimizer.step()
        backward(theirs, step)
        backward(theirs, 10 + step)
        twin.optimizer.step()
        theirs.zero_grad()
    twin.check(optimizer)


def test_only_the_backward_outside_steps(route):
    params = route.params()
    before = [param.detach().clone() for param in params]
    optimizer = route.adamw(params, **IN_BACKWARD)
    with optimizer.accumulating():
        with optimizer.accumulating():
            backward_with(params, noise_like(params, 0))
        backward_with(params, noise_like(params, 1))
    assert all(map(torch.equal, params, before))
    backward_with(params, noise_like(params, 2))
    assert not any(map(torch.equal, params, before))
    optimizer.step()


@every_size
@pytest.mark.parametrize("ending", ["step", "exception", "edit", "new rate"])
def test_sums_are_ordinary_gradients_until_they_are_stepped(route, bucket_bytes, ending):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params, bucket_bytes=bucket_bytes, **IN_BACKWARD)
    with pytest.raises(KeyError), optimizer.accumulating():
        for seed in range(2):
            for side in (params, twin.copies):
                backward_with(side, noise_like(params, seed))
        raise KeyError
    for ours, theirs in zip(params, twin.copies, strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
    for side, stepper in [(params, optimizer), (twin.copies, twin.optimizer)]:
        if ending == "edit":
            nn.utils.clip_grad_norm_(side, 1.0)
            side[1].grad.clamp_(-0.001, 0.001)
            side[4].grad = None
        if ending == "new rate":
            stepper.param_groups[0]["lr"] = 0.1
        if ending != "step":
            backward_with(side, noise_like(params, 2, 0.01))
        stepper.step()
    twin.check(optimizer)


def test_a_backward_that_fails_inside_leaves_the_sums_that_it_made(route):
    def fail(_):
        raise MemoryError

    results = []
    for mode in (IN_BACKWARD, OFFLOAD):
        model = route.model()
        optimizer = route.adamw(model.parameters(), **mode)
        with pytest.raises(MemoryError), optimizer.accumulating():
            loss_of(model, 0).backward()
            with model[0].weight.register_hook(fail):
                loss_of(model, 1).backward()
        loss_of(model, 2).backward()
        optimizer.step()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


def test_measuring_a_gradient_that_has_replaced_a_sum_does_not_step_it(route):
    (param,) = route.params(shapes=[(4,)])
    optimizer, before = route.adamw([param], **IN_BACKWARD), param.clone()
    with optimizer.accumulating():
        param.sum().backward()
    param.grad = torch.full_like(param, 3)
    assert optimizer.clip_grad_norm_(torch.inf).item() == 6
    assert torch.equal(param, before)


def test_zero_grad_discards_the_sums(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params, **IN_BACKWARD)
    with optimizer.accumulating():
        backward_with(params, noise_like(params, 0))
    optimizer.zero_grad()
    for side, stepper in [(params, optimizer), (twin.copies, twin.optimizer)]:
        backward_with(side, noise_like(params, 1))
        stepper.step()
    twin.check(optimizer)


def test_a_second_backward_outside_names_the_remedy(route):
    params = route.params()
    optimizer = route.adamw(params, **IN_BACKWARD)
    backward_with(params, noise_like(params, 0))
    with pytest.raises(RuntimeError, match="accumulating"):
        backward_with(params, noise_like(params, 1))
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [1] * len(params)


def test_it_has_no_effect_in_the_default_mode(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params)
    with optimizer.accumulating():
        backward_with(params, noise_like(params, 0))
        twin.step()
        optimizer.step()
    twin.check(optimizer)


@pytest.mark.parametrize(("moments", "most"), [(None, 6.4), ("int8", 4.4)])
def test_host_memory_for_sums_is_taken_only_by_accumulating(streamed, moments, most):
    params = streamed.params(torch.bfloat16, [(1024, 1024)] * 8)
    optimizer = streamed.adamw(params, moments=moments, bucket_bytes=1 << 17, **IN_BACKWARD)
    sizes = []
    for count in (1, 1, 2):
        accumulate(optimizer, params, [[torch.ones(())] * 8] * count)
        optimizer.step()
        sizes.append(optimizer.stats()["host_bytes"] / (8 << 20))
    assert sizes[0] == sizes[1] == pytest.approx(sizes[2] - 2, abs=0.3)
    assert most - 0.5 < sizes[0] <= most + 0.3  # so small a model also pays for whole huge pages


def fail_in_the_last_backward(model, optimizer):
    def fail(_):
        raise MemoryError

    with optimizer.accumulating():
        loss_of(model, 0).backward()
    with model[2].weight.register_hook(fail), pytest.raises(MemoryError):
        loss_of(model, 1).backward()


@pytest.mark.parametrize("running", [{}, {"clipping": "running", "max_grad_norm": 1}], ids=str)
def test_loading_after_a_failed_backward_steps_nothing(route, running):
    model = route.model()
    optimizer = route.adamw(model.parameters(), **IN_BACKWARD, **running)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    fail_in_the_last_backward(model, optimizer)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert_same_bits((model.state_dict(), optimizer.state_dict()["state"]), (saved[0], {}))


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_step_after_a_failed_backward_steps_every_sum_once(route, overlaps):
    model = route.model()
    optimizer = route.adamw(model.parameters(), **IN_BACKWARD)
    if overlaps:
        optimizer.overlap_forward(model)
    for _ in range(2):
        before = model[0].weight.clone()
        fail_in_the_last_backward(model, optimizer)
        optimizer.step()
        assert not torch.equal(model[0].weight, before)
    assert [entry["step"] for entry in optimizer.state_dict()["state"].values()] == [2] * 6
