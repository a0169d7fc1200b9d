"""What cannot be paged is refused by name, and the model stays usable."""

import pytest
import torch
from torch import nn

import offstep
from gpus import needs_gpus
from paged import MATRIX_BYTES, WIDTH, assert_same_backward, on_each_device, pair, stack, stack_loss
from ranks import EVERY_GPU, World, on_ranks
from support import assert_same_bits


class Quantized(nn.Parameter):
    """Stands for bitsandbytes' parameters."""


def replaced(make):
    return lambda model: setattr(model[4][0], "weight", make(model))


SPOILERS = {
    "meta device": replaced(lambda _: nn.Parameter(torch.empty(WIDTH, WIDTH, device="meta"))),
    "Quantized": replaced(lambda _: Quantized(torch.zeros(WIDTH, WIDTH))),
    "sparse": replaced(lambda _: nn.Parameter(torch.eye(WIDTH).to_sparse())),
    "no shape yet": replaced(lambda _: nn.UninitializedParameter()),
    "an autograd graph": lambda model: model[4](torch.ones(WIDTH)),
}


@on_each_device
@pytest.mark.parametrize("cause", SPOILERS)
def test_a_weight_that_cannot_be_paged_leaves_the_model_as_it_was(device, cause):
    model = stack()
    kept = SPOILERS[cause](model)
    with pytest.raises((TypeError, ValueError), match=rf"4\.0\.weight .*{cause}"):
        offstep.page(model, device)
    assert type(model[0][0].weight) is nn.Parameter and model[0][0].bias.is_cpu, kept


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "meta"}, ValueError, "CUDA GPU or"),
        ({"device": "gpu"}, ValueError, "CUDA GPU or"),
        ({"device": "cuda:99"}, ValueError, "PyTorch sees"),
        ({"gpu_bytes": "2GB"}, TypeError, "gpu_bytes"),
        ({"gpu_bytes": -1}, ValueError, "gpu_bytes"),
        ({"gpu_bytes": 1000}, ValueError, rf"needs {MATRIX_BYTES} bytes for 0\.0\.weight"),
        ({"activations": "yes"}, TypeError, "activations"),
    ],
)
def test_bad_arguments(arguments, error, message):
    model = stack()
    with pytest.raises(error, match=message):
        offstep.page(model, **{"device": "cpu"} | arguments)
    offstep.page(model, "cpu")
    assert_same_backward(model, stack())


@on_each_device
def test_paging_twice(device):
    model, resident, pager = pair(stack(), device)
    for again in (model, model[2], nn.Sequential(model)):
        with pytest.raises(ValueError, match="paged already"):
            offstep.page(again, device)
    pager.close()
    offstep.page(model, device)
    assert_same_backward(model, resident)


@on_each_device
def test_weights_on_one_memory_stay_tied_and_a_partial_overlap_is_refused(device):
    model, flat = stack(), torch.zeros(2 * WIDTH * WIDTH)
    model[0][0].weight.data = flat[: WIDTH * WIDTH].view(WIDTH, WIDTH)
    model[1][0].weight.data = flat[9 : 9 + WIDTH * WIDTH].view(WIDTH, WIDTH)
    with pytest.raises(ValueError, match=r"0\.0\.weight and 1\.0\.weight overlap"):
        offstep.page(model, device)
    model[1][0].weight.data = model[0][0].weight.data
    pager = offstep.page(model, device)
    model[0][0].weight.data.add_(1)
    assert model[1][0].weight.all()
    pager.close()
    assert model[1][0].weight.all()


@on_each_device
@pytest.mark.parametrize("matrices", [None, 2])
def test_an_operator_that_needs_more_raises_a_given_budget_and_grows_the_default(device, matrices):
    def loss_of(model):
        weights = [block[0].weight for block in model]
        return torch.block_diag(*weights).sum() + torch.addcmul(*weights[:3]).sum()

    model, resident, _ = pair(stack(), device, gpu_bytes=matrices and matrices * MATRIX_BYTES)
    if matrices:
        with pytest.raises(ValueError, match=r"gpu_bytes is \d+, but one operator needs"):
            loss_of(model)
    assert_same_backward(model, resident, stack_loss if matrices else loss_of)


@on_each_device
def test_no_address_is_handed_out(device):
    offstep.page(model := stack(), device)
    weight = model[0][0].weight.detach()
    for ask in (weight.data_ptr, weight.t().untyped_storage, lambda: torch.Tensor.data_ptr(weight)):
        with pytest.raises(RuntimeError, match=r"0\.0\.weight is paged.*clone"):
            ask()
    for ask in (lambda: torch.from_dlpack(weight), lambda: weight.__cuda_array_interface__):
        with pytest.raises((RuntimeError, AttributeError, BufferError)):
            ask()


@on_each_device
@pytest.mark.parametrize("how", ["method", "wrapper"])
def test_compiling_the_whole_model(device, how):
    torch.compiler.reset()
    model, resident, _ = pair(stack(), device)
    compiled = torch.compile(model, backend="aot_eager") if how == "wrapper" else model
    if how == "method":
        model.compile(backend="aot_eager")
    with pytest.raises(RuntimeError, match="cannot be compiled as a whole"):
        stack_loss(compiled)
    model._compiled_call_impl = None
    assert_same_backward(model, resident)


@pytest.mark.parametrize("released", [pytest.param(x, marks=needs_gpus()) for x in (False, True)])
def test_capturing_a_graph(released):
    model, resident, pager = pair(stack(), "cuda")
    x = torch.ones(WIDTH, device="cuda")
    if released:
        pager.release()
    with (
        pytest.raises(RuntimeError, match=r"graph cannot capture a use of 0\.0\.weight"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model(x)
    assert_same_backward(model, resident)


@on_ranks(World("cpu", "in_place", 2), EVERY_GPU)
def test_among_ranks_only_frozen_weights_can_be_paged(world):
    group, results = torch.distributed.group.WORLD, []
    offstep.page(model := stack(), world.device)
    with pytest.raises(ValueError, match="CPUOffloadPolicy"):
        offstep.AdamW(model.parameters(), process_group=group)
    for pages, way in [(False, "zero"), (True, "zero"), (False, "ddp"), (True, "ddp")]:
        model = stack()
        for block in model:
            block[0].weight.requires_grad_(False).data += world.rank
        offstep.page(model, world.device) if pages else model.to(world.device)
        options = {"process_group": group, "offload_gradients": True} if way == "zero" else {}
        wrapped = nn.parallel.DistributedDataParallel(model) if way == "ddp" else model
        optimizer = offstep.AdamW(model.parameters(), 0.1, **options)
        for step in range(2):
            stack_loss(wrapped, 10 * step + world.rank).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append([param.detach().cpu() for param in model.parameters()])
        optimizer.close()
    assert_same_bits(results[1::2], results[::2])


@on_each_device
def test_sharing_a_paged_weights_memory(device):
    offstep.page(model := stack(), device)
    weight, plain = model[0][0].weight, torch.zeros(WIDTH, WIDTH, device=device)
    plain.data = weight.data
    with pytest.raises(RuntimeError, match=r"is paged.*clone"):
        plain.sum()
    weight.data = weight.repeat(2, 1).detach()
    whole, optimizer = weight.data, offstep.AdamW(model.parameters())
    weight.data = whole[:WIDTH]
    stack_loss(model).backward()
    optimizer.step()
    weight.data = whole[WIDTH:]
    with pytest.raises(ValueError, match="a part of the paged weight"):
        stack_loss(model).backward()
