"""Gradients that other code also holds, and limits that wait for a step."""

import pytest
import torch
from torch import nn

from support import assert_matches, loss_of, noise, train

OFFLOADING = ["offload_gradients", "step_in_backward"]


def against_torch(route, mode, program):
    runs = []
    for make in (torch.optim.AdamW, lambda x, **more: route.adamw(x, **more, **{mode: True})):
        model = route.model()
        optimizer = make(model.parameters(), lr=0.01, eps=1e-3)
        program(model, optimizer)
        runs = [optimizer, list(model.parameters()), *runs]
    assert_matches(*runs, atol=1e-5)


def flat_buffer(model, optimizer):
    sizes = [param.numel() for param in model.parameters()]
    buffer = model[0].weight.new_zeros(sum(sizes))
    for param, part in zip(model.parameters(), buffer.split(sizes), strict=True):
        param.grad = part.view_as(param)
    for step in range(3):
        buffer.zero_()
        loss_of(model, step).backward()
        buffer.mul_(0.05 / buffer.norm())
        optimizer.step()


def kept_tensor(model, optimizer):
    kept = model[2].weight.grad = torch.zeros_like(model[2].weight)
    for step in range(3):
        loss_of(model, step).backward()
        kept.data.clamp_(-0.001, 0.001)
        optimizer.step()
        model.zero_grad(set_to_none=False)


def alias_from_a_hook(model, optimizer):
    """As when gradients are all-reduced by hand."""
    aliases = []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda p: aliases.append(p.grad.view(-1).data))
    for step in range(3):
        loss_of(model, step).backward()
        while aliases:
            aliases.pop().mul_(-2)
        optimizer.step()
        model.zero_grad()


def penalty(model, optimizer):
    for step in range(3):
        (loss := loss_of(model, step)).backward(create_graph=True)
        squares = sum(param.grad.norm() ** 2 for param in model.parameters())
        optimizer.zero_grad()
        (loss + 10 * squares).backward()
        optimizer.step()
        model.zero_grad()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("mode", OFFLOADING)
@pytest.mark.parametrize("program", [flat_buffer, kept_tensor, alias_from_a_hook, penalty])
def test_a_gradient_that_is_held_elsewhere_stays_the_gradient(route, mode, program):
    against_torch(route, mode, program)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_penalty_is_built_from_a_sum_whose_first_part_is_on_the_host(route):
    def program(model, optimizer):
        loss_of(model, 9).backward()
        penalty(model, optimizer)

    against_torch(route, "offload_gradients", program)


@pytest.mark.parametrize("mode", OFFLOADING)
def test_a_hook_that_lets_go_sees_a_real_gradient_which_is_then_offloaded(route, mode):
    def program(model, optimizer):
        model[2].weight.register_post_accumulate_grad_hook(
            lambda p: seen.append(type(p.grad.neg_()))
        )
        train(model, optimizer, 2, after_backward=lambda: seen.append(type(model[2].weight.grad)))

    seen = []
    against_torch(route, mode, program)
    assert [kind is torch.Tensor for kind in seen[4:]] == [True, False] * 2


def test_a_gradient_may_get_the_memory_that_a_weight_has_moved_from(route):
    first, second = params = route.params(shapes=[(20000,)] * 2)
    _optimizer = route.adamw(params, offload_gradients=True)
    (first + second).sum().backward()
    old, first.data = first.data, first.data.clone()
    second.grad = old.fill_(3)
    assert _optimizer.clip_grad_norm_(1e9).item() == pytest.approx(20000**0.5 * 10**0.5)
    old, first.data = first.data, first.data.clone()
    second.grad = None
    product = second * 1
    product.grad_fn.register_hook(lambda *_: (old.fill_(2).detach(), None))
    product.sum().backward()
    assert second.grad.unique().tolist() == [2]


def test_a_weight_that_moves_in_backward_and_back_is_stepped_where_it_is(route):
    first, second = params = route.params(shapes=[(20000,)] * 2)
    optimizer = route.adamw(params, lr=0.5, weight_decay=0, offload_gradients=True)
    (first + second).sum().backward()
    optimizer.clip_grad_norm_(1e9)
    home, first.data = first.data, first.data.clone()
    second.grad = None
    product = second * 1
    product.grad_fn.register_hook(lambda *_: (home.fill_(2).data, None))
    product.sum().backward()
    away, first.data = first.data, home.copy_(first.data)
    before = away.clone()
    optimizer.step()
    torch.testing.assert_close(first.data, before - 0.5)
    assert torch.equal(away, before)


def test_a_group_is_removed_while_it_has_sums(route):
    model = route.model()
    groups = [{"params": list(layer.parameters())} for layer in model[::2]]
    optimizer = route.adamw(groups, offload_gradients=True)
    loss_of(model, 0).backward()
    optimizer.param_groups.pop(0)
    with pytest.raises(RuntimeError, match=r"such as that of parameter .* zero_grad"):
        optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer, 1)
    assert [entry["step"] for entry in optimizer.state.values()] == [1] * 4


def give_by_hand(model):
    for index, param in enumerate(model.parameters()):
        param.grad = noise(param.shape, index).to(param.device)


def backward(model):
    loss_of(model, 1).backward()


def halve(model):
    for param in model.parameters():
        param.grad = param.grad / 2


AFTER_A_CLIP = {
    "dropped": lambda model: (model.zero_grad(), backward(model)),
    "zeroed": lambda model: (model.zero_grad(set_to_none=False), backward(model)),
    "partly dropped": lambda model: (model[0].zero_grad(), backward(model)),
    "dropped and given by hand": lambda model: (model.zero_grad(), give_by_hand(model)),
    "dropped but for a loop's variable": lambda model: (
        model[4].bias.grad,
        model.zero_grad(),
        give_by_hand(model),
    ),
    "halved and added to": lambda model: (halve(model), backward(model)),
    "added to": backward,
    "partly added to": lambda model: model[2].weight.sum().backward(),
}


@pytest.mark.parametrize("mode", ["maximize", "offload_gradients"])
@pytest.mark.parametrize("then", AFTER_A_CLIP)
def test_a_limit_is_only_for_the_gradients_that_it_measured(route, mode, then):
    def program(model, optimizer):
        optimizer.param_groups[0]["maximize"] = mode == "maximize"
        for step in range(2):
            loss_of(model, step).backward()
            if hasattr(optimizer, "clip_grad_norm_"):
                optimizer.clip_grad_norm_(0.01)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            _held = AFTER_A_CLIP[then](model)
            optimizer.step()
            model.zero_grad()
            del _held
            for param in model.parameters():  # which disconnects its hooks
                torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone()))

    against_torch(route, mode, program)


def test_a_limit_holds_for_gradients_that_are_edited_out_of_place(route):
    def program(model, optimizer):
        backward(model)
        is_ours = hasattr(optimizer, "clip_grad_norm_")
        if is_ours:
            optimizer.clip_grad_norm_(0.01)
        for param in model.parameters():
            param.grad = param.grad + 0.001
        if not is_ours:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

    against_torch(route, "offload_gradients", program)


@pytest.mark.parametrize("mode", OFFLOADING)
@pytest.mark.parametrize("how", ["load", "move", "unfreeze"])
def test_offloading_goes_on_after_tensors_are_swapped_or_unfrozen(route, mode, how):
    def program(model, optimizer):
        model[2].requires_grad_(how != "unfreeze")
        for _ in range(3):
            train(
                model, optimizer, 1, after_backward=lambda: seen.append(type(model[2].weight.grad))
            )
            if how == "load":
                model.load_state_dict({k: v * 0.9 for k, v in model.state_dict().items()})
            model.to(route.device).requires_grad_()

    seen = []
    torch.__future__.set_swap_module_params_on_conversion(how != "unfreeze")
    try:
        against_torch(route, mode, program)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert torch.Tensor not in seen[3:]


def test_a_model_can_be_converted_by_swapping_while_a_limit_waits(route):
    def program(model, optimizer):
        backward(model)
        if hasattr(optimizer, "clip_grad_norm_"):
            optimizer.clip_grad_norm_(0.01)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        model.float()
        optimizer.step()

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        against_torch(route, "foreach", program)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("hooks", ["none", "the clip's", "one that looks", "one that keeps"])
def test_gradients_of_concatenated_weights_leave_unless_one_is_kept(route, hooks):
    params = route.params(shapes=[(130, 130)] * 3)
    optimizer = route.adamw(params, offload_gradients=True)
    kept = []

    def keep(param):
        kept.append(param.grad.detach())

    if hooks.startswith("one"):
        for param in params:
            param.register_post_accumulate_grad_hook(keep if "keeps" in hooks else lambda _: None)
    for _ in range(2):
        torch.cat([torch.cat(params)] * 2).square().sum().backward()
        for param in params:
            torch.testing.assert_close(param.grad.clone(), 4 * param.detach())
        has_left = [type(param.grad) is not torch.Tensor for param in params]
        assert has_left == [hooks != "one that keeps"] * 3
        if hooks == "the clip's":
            optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
