"""Models as they are."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offstep
from support import IN_PLACE, Twin, assert_matches, give_gradients, noise, private_zeros, run

MODES = [{}, {"offload_gradients": True}, {"step_in_backward": True}]


def test_every_size_from_0_to_130_and_scalars(route):
    params = route.params(shapes=[(), (0, 3), *((size,) for size in range(131))])
    twin, optimizer = Twin(params), route.adamw(params)
    twin.step_beside(optimizer, range(3))
    twin.check(optimizer)


def test_frozen_and_unused_parameters_cost_nothing_until_they_train(route):
    params = route.params(shapes=[(10,), (1000, 1000), (1000, 1000)])
    params[1].requires_grad_(False)
    twin = Twin(params)
    optimizer = route.adamw([{"params": []}, {"params": params}])
    give_gradients(params[:1], 0)
    twin.step()
    optimizer.step()
    assert optimizer.stats()["host_bytes"] < 100_000
    twin.check(optimizer)
    params[1].requires_grad_(True)
    twin.step_beside(optimizer, [1, 2])
    twin.check(optimizer)


def test_a_group_added_later_trains_and_counts_its_own_steps(route):
    params = route.params()
    twin = Twin(params, groups=lambda copies: copies[:2])
    optimizer = route.adamw(params[:2])
    twin.step_beside(optimizer, [0, 1])
    optimizer.add_param_group({"params": params[2:], "lr": 0.1})
    twin.optimizer.add_param_group({"params": twin.copies[2:], "lr": 0.1})
    twin.step_beside(optimizer, [2])
    twin.check(optimizer)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_parameter_given_twice_is_stepped_once(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw([params[1], *params])
    twin.step_beside(optimizer, [0, 1])
    twin.check(optimizer)


def test_types_and_devices_mix(route):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    params = [p for dtype in dtypes for home in (route, IN_PLACE) for p in home.params(dtype)]
    twin = Twin(params)
    optimizer = route.adamw(params, master_weights=True, moments="fp32", max_grad_norm=5.0)
    for step in range(3):
        give_gradients(params, step)
        twin.step(max_norm=5.0)
        optimizer.step()
    twin.check(optimizer)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("side", [3, 70])
def test_weights_and_gradients_may_have_any_strides(route, mode, side):
    image = noise((4, 5, side, side), 0).to(route.device, memory_format=torch.channels_last)
    matrix = noise((side, 400), 1).to(route.device)
    params = [nn.Parameter(x) for x in (image, matrix.clone().t(), matrix.clone(), matrix.clone())]
    twin, optimizer = Twin(params), route.adamw(params, **mode)
    for step in range(3):
        give_gradients(params, step)
        params[2].grad = params[2].grad.t().contiguous().t()
        params[3].grad = params[3].grad[:1].expand(side, -1)
        twin.step()
        optimizer.step()
    twin.check(optimizer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_views_at_odd_offsets_leave_their_neighbours_alone(route, dtype):
    flat = noise((50000,), 0).to(route.device, dtype)
    before, spans = flat.clone(), [(1, 8), (8, 9), (11, 20012), (20015, 49999)]
    params = [nn.Parameter(flat[start:end]) for start, end in spans]
    twin = Twin(params, lr=0.1)
    optimizer = route.adamw(params, lr=0.1, master_weights=True, moments="fp32")
    twin.step_beside(optimizer, range(3))
    twin.check(optimizer)
    gaps = [0, 9, 10, 20012, 20013, 20014, 49999]
    assert torch.equal(flat[gaps], before[gaps])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_of_both_kinds(route, mode, reentrant):
    model, other = route.model(), route.model()
    optimizer = route.adamw(model.parameters(), **mode)
    reference = torch.optim.AdamW(other.parameters())
    for step in range(3):
        for net, stepper in ((model, optimizer), (other, reference)):
            x = noise((8, 16), step).to(route.device).requires_grad_()
            for layer in net:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            x.square().mean().backward()
            stepper.step()
            stepper.zero_grad()
    assert_matches(optimizer, model.parameters(), reference, other.parameters(), atol=2e-5)


def test_thousands_of_tiny_tensors_go_in_few_copies(streamed):
    params = streamed.params(torch.bfloat16, [(1 + i % 97,) for i in range(3000)])
    optimizer = streamed.adamw(params)
    run(optimizer, params, [0])
    copies = optimizer.stats()["copies"]
    optimizer.step()
    assert optimizer.stats()["copies"] - copies == 2


def test_a_tensor_of_more_than_two_billion_elements():
    count = 2**31 + 1001
    marks = [0, 2**31 - 1, 2**31, count - 1]
    param = nn.Parameter(torch.ones(count, dtype=torch.bfloat16))
    # Untouched pages read as zero and take no memory, which lets this run in 14 GB.
    param.grad = torch.frombuffer(private_zeros(2 * count), dtype=torch.bfloat16)
    param.grad[marks] = 3.0
    optimizer = offstep.AdamW([param], lr=0.5, weight_decay=0, max_grad_norm=100)
    optimizer.step()
    assert optimizer.stats()["grad_norm"] == 6.0
    assert param[marks].tolist() == pytest.approx([0.5] * 4, abs=0.004)
    assert sum(int((part != 1).sum()) for part in param.detach().split(2**24)) == 4
    assert optimizer.state[param]["exp_avg"][-1].item() == pytest.approx(0.3, abs=0.004)
    optimizer.close()


@pytest.mark.parametrize("transfer", ["in_place", "stream"])
def test_weights_mapped_from_a_file_at_an_odd_byte_train(transfer):
    def mapped(values):
        memory = bytearray(values.nbytes + 1)
        return torch.frombuffer(memory, dtype=values.dtype, offset=1).copy_(values)

    params = [nn.Parameter(mapped(torch.randn(20_000)))]
    optimizer, twin = offstep.AdamW(params, transfer=transfer), Twin(params)
    twin.step_beside(optimizer, [0])
    params[0].data = mapped(params[0].data)
    twin.step_beside(optimizer, [1])
    twin.check(optimizer)


def test_an_optimizer_that_was_made_in_inference_mode_trains(route):
    params = route.params()
    with torch.inference_mode():
        optimizer = route.adamw(params)
    twin = Twin(params)
    twin.step_beside(optimizer, range(2))
    twin.check(optimizer)
