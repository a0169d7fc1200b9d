"""With step_in_backward, weights change earlier than torch's. Nothing may depend on that unseen."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from support import Twin, assert_matches, loss_of, needs_locks, noise, train


class KeepsItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, holder):
        (ctx.weight,) = holder
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.t(), None


def recomputed(x, weight):
    return checkpoint(lambda x: (x @ weight.detach()).tanh(), x, use_reentrant=False)


EARLY_USES = {
    "detach": lambda x, weight: x @ weight.detach(),
    "data": lambda x, weight: x @ weight.data.t(),
    "recomputed": recomputed,
    "kept on ctx": lambda x, weight: KeepsItsWeight.apply(x, [weight]),
}


def backward(params, use):
    """Backward reaches the use of `late` with no gradient after it has had its gradient."""
    early, late = params
    x = noise((4, 130), 0).to(early.device) / 10 @ early
    (EARLY_USES[use](x, late) / 10 @ late).square().mean().backward()


@pytest.mark.parametrize("use", ["detach", "data"])
def test_a_weight_that_backward_has_a_view_of_is_stepped_after_its_last_read(route, use):
    params = route.params(shapes=[(130, 130)] * 2)
    twin = Twin(params, lr=0.1, eps=1e-3)
    optimizer = route.adamw(params, lr=0.1, eps=1e-3, step_in_backward=True)
    for _ in range(2):
        for tensors, stepper in [(params, optimizer), (twin.copies, twin.optimizer)]:
            backward(tensors, use)
            stepper.step()
            stepper.zero_grad()
    torch.testing.assert_close([p.cpu() for p in params], twin.copies, atol=1e-3, rtol=0)
    found, expected = optimizer.state[params[0]], twin.optimizer.state[twin.copies[0]]
    torch.testing.assert_close(found["exp_avg"], expected["exp_avg"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("use", ["recomputed", "kept on ctx"])
def test_any_other_read_of_a_stepped_weight_is_refused_before_its_result_is_used(route, use):
    params = route.params(shapes=[(130, 130)] * 2)
    optimizer = route.adamw(params, step_in_backward=True)
    with pytest.raises(
        RuntimeError, match=r"parameter 1 .* was read before backward .* offload_gradients"
    ):
        backward(params, use)
    optimizer.step()
    sum(param.sum() for param in params).backward()
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [1, 2]


@needs_locks
def test_kept_views_hold_back_few_gradients_and_cannot_be_read_too_late(route):
    params = route.params(shapes=[(20000,)] * 6)
    _optimizer = route.adamw(params, step_in_backward=True, bucket_bytes=16000)
    views, kinds = [param.detach() for param in params], []

    def read(_):
        kinds.extend(type(param.grad) is torch.Tensor for param in params[1:])
        views[1].sum()

    x = params[0] * 1
    x.register_hook(read)
    for param in params[1:]:
        x = x + param
    with pytest.raises(RuntimeError, match=r"parameter 1 .* was read before backward"):
        x.sum().backward()
    assert 1 <= sum(kinds) < 5
    _optimizer.step()
    assert views[1].equal(params[1])


RESTORES = {
    "data": lambda param, view, clean: param.data.copy_(clean),
    "assignment": lambda param, view, clean: setattr(param, "data", clean),
    "kept view": lambda param, view, clean: view.copy_(clean),
}


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("restore", RESTORES)
def test_restoring_a_weight_after_backward_is_refused_at_the_first_step(route, restore, overlaps):
    model = route.model()
    optimizer = route.adamw(model.parameters(), step_in_backward=True)
    if overlaps:
        optimizer.overlap_forward(model)
    weight = model[2].weight
    clean, view = weight.detach().clone(), weight.data if restore == "kept view" else None
    weight.data.mul_(1.01)
    loss_of(model, 0).backward()
    RESTORES[restore](weight, view, clean)
    with pytest.raises(RuntimeError, match=r"parameter 2 .* was edited between backward and step"):
        optimizer.step()
    assert weight.equal(clean)
    train(model, optimizer, 1)
    assert [optimizer.state[param]["step"] for param in model.parameters()] == [2] * 6
    assert (weight - clean).abs().max() < 0.002


def replace_gradient(model, optimizer):
    model.kept = model[2].weight.grad = torch.ones_like(model[2].weight)


TOO_LATE = {
    "gradient": (replace_gradient, r"parameter 2 .* cannot be discarded or replaced"),
    "moment": (lambda m, o: o.state[m[0].bias]["exp_avg"].zero_(), "state was edited"),
    "entry": (
        lambda m, o: o.state[m[0].bias].update(copy.deepcopy(o.state[m[0].bias])),
        "state was",
    ),
}


@pytest.mark.parametrize("edit", TOO_LATE)
def test_an_edit_that_comes_too_late_for_the_step_is_refused(route, edit):
    model = route.model()
    optimizer = route.adamw(model.parameters(), step_in_backward=True)
    train(
        model, optimizer, 2, after_backward=lambda: optimizer.state[model[0].bias]["exp_avg"].sum()
    )
    with pytest.raises(RuntimeError, match=TOO_LATE[edit][1]):
        train(model, optimizer, 1, after_backward=lambda: TOO_LATE[edit][0](model, optimizer))
    model.zero_grad()
    train(model, optimizer, 1)
    assert [optimizer.state[param]["step"] for param in model.parameters()] == [4] * 6


def test_dropping_the_gradients_of_a_backward_that_has_trained_warns(route):
    model = route.model()
    optimizer = route.adamw(model.parameters(), step_in_backward=True)
    loss_of(model, 0).backward()
    with pytest.warns(RuntimeWarning, match="already trained"):
        optimizer.zero_grad()


def test_the_norm_does_not_step_a_gradient_that_was_given_by_hand(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params, step_in_backward=True)
    params[1].grad = torch.full_like(params[1], 2)
    assert optimizer.clip_grad_norm_(torch.inf).item() == pytest.approx(
        params[1].grad.norm().item()
    )
    nn.utils.clip_grad_value_(params, 1e-8)
    twin.step()
    optimizer.step()
    twin.check(optimizer)


def three_steps(route, program):
    """Compares step_in_backward with torch. Only torch's loop calls zero_grad()."""
    params = route.params(shapes=[(130, 130), (130,), (130, 130), (130,)])
    twin = Twin(params, lr=0.01, eps=1e-3)
    optimizer = route.adamw(params, lr=0.01, eps=1e-3, step_in_backward=True)
    for _ in range(3):
        for tensors, stepper in [(params, optimizer), (twin.copies, twin.optimizer)]:
            program(tensors, noise((2, 130, 130), 0).to(tensors[0].device))
            stepper.step()
        twin.optimizer.zero_grad()
    assert_matches(optimizer, params, twin.optimizer, twin.copies, atol=1e-4)


@pytest.mark.parametrize("stops_early", [True, False])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, weight, bias: x.tanh() @ weight / 10 + bias,
        lambda x, weight, bias: nn.functional.linear(x.tanh().transpose(1, 2) / 10, weight, bias),
        lambda x, weight, bias: bias.view(1, -1) + x.tanh() @ weight / 10,
    ],
)
def test_a_bias_may_get_its_gradient_before_its_checkpoint_is_recomputed(route, layer, stops_early):
    def program(params, x):
        with set_checkpoint_early_stop(stops_early):
            for weight, bias in (params[:2], params[2:]):
                x = checkpoint(lambda x, w=weight, b=bias: layer(x, w, b), x, use_reentrant=False)
        x.square().mean().backward()

    three_steps(route, program)


def test_a_summed_gradient_that_a_hook_keeps_is_dropped_by_its_step(route):
    kept = {}

    def program(params, x):
        hook = params[0].register_post_accumulate_grad_hook
        if id(params[0]) not in kept:
            hook(lambda param: kept.update({id(param): param.grad}))
        ((x @ params[0]).square().mean() + sum(p.square().mean() for p in params)).backward()

    three_steps(route, program)


def test_an_edit_is_noticed_though_backward_ended_with_a_look_at_the_state(route):
    (param,) = route.params(shapes=[(130, 130)])
    optimizer = route.adamw([param], step_in_backward=True)
    x = torch.ones(130, device=route.device, requires_grad=True)
    x.register_hook(lambda _: optimizer.state.get(None))
    (x * 1 @ param).sum().backward()
    param.data.add_(1)
    with pytest.raises(RuntimeError, match="was edited between backward and step"):
        optimizer.step()
