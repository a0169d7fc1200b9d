"""Every use of a paged weight gives a resident model's bits, or raises."""

import copy
import functools
import io
import multiprocessing
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import offstep
from gpus import needs_gpus
from offstep._torch.autograd import current_saved_tensor_hooks
from paged import (
    MATRIX_BYTES,
    WIDTH,
    assert_same_backward,
    assert_same_weights,
    on_cpu,
    on_each_device,
    pair,
    poisoned,
    stack,
    stack_loss,
)
from support import assert_same_bits, interrupted, noise

gpu = needs_gpus()


class KeepsItsWeight(torch.autograd.Function):
    """As bitsandbytes does, outside save_for_backward."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight.data.t()
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.t(), gradient.t() @ ctx.x


def each_block(call):
    def loss_of(model):
        x = noise((4, WIDTH), 0).to(model[0][0].weight.device).requires_grad_()
        for block in model:
            x = call(block, x, model)
        return x.float().square().mean()

    return loss_of


def with_a_penalty(model):
    gradients = torch.autograd.grad(stack_loss(model), model.parameters(), create_graph=True)
    return sum(x.square().sum() for x in gradients)


def under_autocast(model):
    with torch.autocast(model[0][0].weight.device.type, torch.bfloat16):
        return stack_loss(model) + stack_loss(model, 1)


def quantized_in_place(block, x, _):
    x = x.relu()
    x.data.mul_(4).round_().div_(4)
    return block(x)


def wide(call):
    """With enough rows for activations to be paged."""
    return each_block(lambda block, x, model: call(block, x.repeat(128 // len(x), 1), model))


USES = {
    "filled after saving": wide(lambda block, x, _: functional.rrelu(block(x), training=True)),
    "edited after saving": wide(quantized_in_place),
    "modules": stack_loss,
    "autocast": under_autocast,
    "second order": with_a_penalty,
    "checkpoint": each_block(lambda block, x, _: checkpoint(block, x, use_reentrant=False)),
    "reentrant": each_block(lambda block, x, _: checkpoint(block, x, use_reentrant=True)),
    "function": each_block(lambda block, x, _: KeepsItsWeight.apply(x, block[0].weight).tanh()),
    "tied": each_block(lambda block, x, model: block(x) @ model[0][0].weight),
    "views": each_block(lambda block, x, _: x[:, 3:] @ block[0].weight[3:].unsqueeze(0)[0]),
    "chunks": each_block(lambda b, x, _: torch.cat([x @ w.T for w in b[0].weight.chunk(2)], 1)),
    "joined": lambda model: torch.cat([block[0].weight for block in model]).square().sum(),
    "strided": lambda model: model[1][0].weight.as_strided((9, 9), (2, 3), 5).square().sum(),
    "embedding": lambda m: m[2][0].weight[torch.tensor([1, 1, 5])].square().sum(),
    "lists": lambda model: sum(torch._foreach_norm(list(model.parameters()))),
}


@on_each_device
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("activations", [False, True])
def test_gradients_have_a_resident_models_bits(device, use, activations):
    model, resident, _ = pair(stack(), device, gpu_bytes=2 * MATRIX_BYTES, activations=activations)
    for _ in range(2):
        assert_same_backward(model, resident, USES[use])
    with poisoned():
        assert_same_backward(model, resident, USES[use])


@on_each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_result_is_a_view_of_the_buffer(device, mode):
    model, resident, _ = pair(stack(), device, gpu_bytes=MATRIX_BYTES)
    results = []
    for one in (model, resident):
        weight = one[0][0].weight
        with mode():
            kept = [
                functional.dropout(weight, training=False),
                weight.contiguous(),
                weight.to(device),
                weight.reshape(-1),
                torch.ops.aten._unsafe_view(weight, [-1]),
                *weight.unsafe_split(50),
                torch.as_strided_copy(weight, (4,), (1,), 7),
                stack_loss(one),
            ]
        results.append(on_cpu(kept))
    assert_same_bits(*results)


def swap_and_restore(weight):
    old = weight.data
    weight.data = torch.zeros_like(weight)
    assert not weight.any()
    weight.data = old
    weight.data += 1


EDITS = {
    "in place": lambda w: w.mul_(2),
    "data": lambda w: w.data.add_(w.data.t().clone()),
    "row": lambda w: w.data[3].fill_(7),
    "index": lambda w: w.__setitem__((torch.tensor([1, 2]), 0), 5.0),
    "copy": lambda w: w.copy_(noise(w.shape, 9).double()),
    "out": lambda w: torch.mul(w, 3, out=w),
    "init": lambda w: (torch.manual_seed(0), nn.init.normal_(w, std=0.1)),
    "assign": lambda w: setattr(w, "data", noise(w.shape, 9).to(w.device).t()),
    "swap": swap_and_restore,
}


@on_each_device
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_the_hosts_copy_and_the_next_use(device, edit):
    model, resident, _ = pair(stack(), device, gpu_bytes=1 << 30)
    assert_same_backward(model, resident)
    for one in (model, resident):
        with torch.no_grad():
            EDITS[edit](one[1][0].weight)
    assert_same_backward(model, resident)
    assert_same_bits(model.state_dict()["1.0.weight"], resident[1][0].weight.detach().cpu())


@on_each_device
def test_a_state_dict_views_the_hosts_copy_and_its_edits_count(device):
    model, resident, pager = pair(stack(), device, gpu_bytes=1 << 30)
    kept, again = model.state_dict()["1.0.weight"], model[1][0].state_dict()["weight"]
    assert type(kept) is torch.Tensor and kept.is_cpu and kept.data_ptr() == again.data_ptr()
    for _ in range(2):
        assert_same_backward(model, resident)
        kept.numpy()[:] *= 2
        resident[1][0].weight.data *= 2
    del kept, again
    assert_same_backward(model, resident)
    sent = pager.stats()["bytes_to_device"]
    assert_same_backward(model, resident)
    assert pager.stats()["bytes_to_device"] == sent


@on_each_device
def test_a_weight_that_ends_inside_a_page_is_copied_whole_either_way(device):
    model, resident, _ = pair(stack(width=131), device)
    model[0][0].weight.data.mul_(2)
    resident.load_state_dict(model.state_dict())
    assert_same_backward(model, resident)


def test_a_state_dict_that_is_kept_for_long_is_warned_of():
    model = stack()
    offstep.page(model, "cpu")
    kept = model.state_dict()
    with pytest.warns(RuntimeWarning, match="held a view of the paged weight"):
        for _ in range(20):
            stack_loss(model).backward()
    assert kept


@on_each_device
def test_loading_saving_and_copying(device):
    model, resident, pager = pair(stack(), device)
    for one in (model, resident):
        one.load_state_dict({k: noise(v.shape, 3) / 9 for k, v in one.state_dict().items()})
    assert pager.stats()["bytes_to_device"] == 0
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    loaded, copied = torch.load(file, weights_only=False), copy.deepcopy(model)
    assert type(loaded[0][0].weight) is nn.Parameter
    assert_same_backward(loaded.to(device), resident)
    model[0][0].weight.data.zero_()
    assert pager.stats()["host_bytes"] == 12 * MATRIX_BYTES
    pager.close()
    assert_same_backward(copied.cpu().to(device), resident)
    offstep.page(loaded, device)
    assert_same_backward(loaded, resident)
    assert all("paged" in repr(one[0][0].weight) for one in (copied, loaded))


@on_each_device
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_a_hook_computes(device):
    def make():
        model = stack()
        nn.utils.weight_norm(model[1][0])
        prune.l1_unstructured(model[2][0], "weight", 0.5)
        return model

    offstep.page(model := make(), device)
    assert_same_backward(model, make().to(device))


@pytest.mark.parametrize("action", ["page", "close"])
def test_a_ctrl_c_while_paging_begins_or_ends_leaves_a_model_that_works(action):
    for count in range(0, 900, 2):
        model = stack(2)
        pager = action == "close" and offstep.page(model, "cpu")
        interrupted(count, pager.close if pager else functools.partial(offstep.page, model, "cpu"))
        if pager:
            pager.close()
            offstep.page(model, "cpu")
        assert all(isinstance(param, nn.Parameter) for param in model.parameters())
        assert_same_backward(model, stack(2))


@on_each_device
def test_parameters_keep_their_identity_attributes_and_hooks(device):
    model, seen = stack(), []
    weight = model[0][0].weight
    weight.note = "mine"
    weight.register_hook(lambda _: seen.append("before"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    pager = offstep.page(model, device)
    assert model.to(device) is model and pager.stats()["bytes_to_device"] == 0
    for kind in (device, "cpu"):
        assert model[0][0].weight is weight and isinstance(weight, nn.Parameter)
        assert (weight.device.type, weight.note, weight.requires_grad) == (kind, "mine", True)
        stack_loss(model).backward()
        pager.close()
    assert seen == ["before", "after"] * 2
    assert type(weight) is nn.Parameter and not vars(model).keys() - vars(stack()).keys()
    assert_same_weights(model, stack())


@on_each_device
def test_converting_the_model_keeps_it_paged(device):
    model, resident, pager = pair(stack(), device)
    assert_same_backward(model.bfloat16(), resident.bfloat16())
    assert pager.stats()["host_bytes"] == 3 * MATRIX_BYTES == 2 * pager.stats()["device_bytes"]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=gpu)])
def test_a_model_that_visits_the_cpu_comes_back_paged(device):
    model, resident, pager = pair(stack(), device)
    assert_same_backward(model, resident)
    assert_same_backward(model.cpu(), resident.cpu())
    assert pager.stats()["device_bytes"] == 0
    assert_same_backward(model.cuda(), resident.cuda())
    assert pager.stats()["host_bytes"] == 6 * MATRIX_BYTES


@on_each_device
@pytest.mark.parametrize("how", ["method", "wrapper"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_blocks_can_be_compiled_one_by_one(device, how, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(stack())

        def forward(self, x):
            for block in self.blocks:
                x = x.requires_grad_()
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            return x

    torch.compiler.reset()
    model, resident, _ = pair(Model(), device, gpu_bytes=MATRIX_BYTES)
    for one in (model, resident):
        for i, block in enumerate(one.blocks):
            if how == "method":
                block.compile(backend="aot_eager", fullgraph=True)
            else:
                one.blocks[i] = torch.compile(block, backend="aot_eager", fullgraph=True)
    with poisoned():
        for _ in range(2):
            assert_same_backward(model, resident)


@on_each_device
def test_an_edit_between_forward_and_backward_raises_as_in_torch(device):
    model = stack()
    offstep.page(model, device)
    loss = stack_loss(model)
    with torch.no_grad():
        model[3][0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_each_device
def test_a_cast_keeps_its_values_when_its_weight_is_edited(device):
    model, resident, _ = pair(stack(), device)
    results = []
    for one in (model, resident):
        with torch.autocast(device, torch.bfloat16), torch.no_grad():
            first, second = one[0][0].weight.bfloat16(), one[0][0].weight.half()
            second.mul_(2)
            one[0][0].weight.add_(1)
        results.append(on_cpu([first, second, one[0][0].weight]))
    assert_same_bits(*results)


@on_each_device
def test_threads_may_share_the_model(device):
    model, resident, _ = pair(stack(), device, gpu_bytes=MATRIX_BYTES)
    found = []
    work = torch.no_grad()(lambda: found.extend(stack_loss(model).item() for _ in range(5)))
    threads = [threading.Thread(target=work) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert found == [stack_loss(resident).item()] * 15


@on_each_device
@pytest.mark.parametrize("activations", [False, True])
def test_the_pass_after_a_ctrl_c_is_right(device, activations):
    model, resident, pager = pair(stack(3), device, gpu_bytes=MATRIX_BYTES, activations=activations)
    count = 0
    while interrupted(count, lambda: stack_loss(model).backward()):
        assert current_saved_tensor_hooks() is None
        assert_same_backward(model, resident)
        count += 3 if device == "cpu" else 197
    assert count > 100
    pager.release()
    assert_same_backward(model, resident)


def test_a_forked_child_gets_an_error_and_no_crash():
    def child():
        for action in (lambda: stack_loss(model), kept["0.0.weight"].sum):
            with pytest.raises(RuntimeError, match="fork"):
                action()

    model = stack()
    offstep.page(model, "cpu")
    kept = model.state_dict()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert_same_backward(model, stack())
