"""What paging takes of the device, of the link and of the host."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offstep
from gpus import SIMULATED, needs_gpus, simulating
from offstep._native import abi
from paged import MATRIX_BYTES, WIDTH, assert_same_backward, on_each_device, pair, stack, stack_loss
from support import noise, python

on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpus())])


class Model(nn.Module):
    """Has a large first and last weight, and blocks of uneven ones."""

    def __init__(self, depth, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.reentrant = nn.Embedding(2000, WIDTH), reentrant
        sizes = [(WIDTH, WIDTH), (WIDTH, 3 * WIDTH), (3 * WIDTH, WIDTH)]
        blocks = (
            [x for size in sizes for x in (nn.Linear(*size), nn.Tanh())] for _ in range(depth)
        )
        self.blocks = nn.ModuleList(nn.Sequential(*block) for block in blocks)
        self.head = nn.Linear(WIDTH, 2000)

    def forward(self, tokens=4, skipped=()):
        x = self.embedding(torch.arange(tokens, device=self.head.bias.device) % 2000)
        for block in (block for i, block in enumerate(self.blocks) if i not in skipped):
            plain = self.reentrant is None
            x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant))
        return self.head(x[:4]).float().square().mean()


def iterate(model, optimizer, micro_batches=1, **options):
    with optimizer.accumulating():
        for _ in range(micro_batches - 1):
            model(**options).backward()
    model(**options).backward()
    optimizer.step()
    optimizer.zero_grad()


@on_each_device
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("depth", [3, 14])
@pytest.mark.parametrize("in_backward", [False, True])
def test_the_default_budget_has_no_miss_after_the_first_iteration(
    device, reentrant, depth, in_backward
):
    pager = offstep.page(model := Model(depth, reentrant), device)
    optimizer = offstep.AdamW(model.parameters(), step_in_backward=in_backward)
    iterate(model, optimizer)
    first = pager.stats()
    for micro_batches in (1, 2, 1):
        iterate(model, optimizer, micro_batches)
    assert pager.stats()["misses"] == first["misses"] > 0
    assert first["device_bytes"] < first["host_bytes"]


@on_each_device
def test_an_order_that_changes_costs_only_misses(device):
    model, resident, pager = pair(Model(14, False), device)
    for skipped in [(), (1, 2), (13,), (), (0, 5, 6, 7)]:
        assert_same_backward(model, resident, lambda one, x=skipped: one(skipped=x))
        with torch.no_grad():
            assert model() == resident()
    with torch.no_grad():
        misses = [(model(), pager.stats()["misses"])[1] for _ in range(4)]
    assert misses[1] == misses[3]


def test_what_a_larger_budget_allows_is_not_fetched_again():
    fetched = []
    for matrices in (3, 10, 20):
        model = stack(20).requires_grad_(False)
        pager = offstep.page(model, "cpu", gpu_bytes=matrices * MATRIX_BYTES)
        for _ in range(3):
            before = pager.stats()["bytes_to_device"]
            model(torch.ones(WIDTH, requires_grad=True)).sum().backward()
        fetched.append((pager.stats()["bytes_to_device"] - before) / MATRIX_BYTES)
        assert pager.stats()["peak_device_bytes"] == matrices * MATRIX_BYTES
    assert fetched == [2 * (20 - 3), 2 * (20 - 10), 0]


def peak_of(model, tokens=4, autocasts=False, **options):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pager = offstep.page(model, "cuda", **options)
    optimizer = offstep.AdamW(model.parameters(), gpu_gradient_bytes=2 << 20)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.cuda.max_memory_allocated() - before
    del loss
    optimizer.close()
    pager.close()
    return peak


@on_gpu
@pytest.mark.parametrize("kind", ["plain", "autocast", "compiled"])
def test_device_memory_is_the_two_budgets_and_does_not_grow_with_depth(device, kind):
    peaks = []
    for depth in (6, 18):
        model = Model(depth)
        for block in model.blocks if kind == "compiled" else ():
            block.compile(backend="aot_eager")
        peaks.append(peak_of(model, autocasts=kind == "autocast", gpu_bytes=2 << 20))
    block_bytes = 7 * MATRIX_BYTES
    assert peaks[0] < (4 << 20) + (2 if kind == "autocast" else 1) * block_bytes
    assert peaks[1] - peaks[0] < 12 * block_bytes / 16  # small tensors, and activations


@on_gpu
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_nor_does_it_with_many_tokens_if_activations_are_paged(device, reentrant):
    shallow, deep, kept = (
        peak_of(Model(depth, reentrant), 1024, activations=parks)
        for depth, parks in [(6, True), (14, True), (14, False)]
    )
    saved_bytes = 1024 * WIDTH * 4
    assert deep - shallow < saved_bytes
    assert kept - deep > 6 * saved_bytes


@on_each_device
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_paged_activations_give_the_same_bits_and_are_freed(device, reentrant):
    model, resident, pager = pair(Model(4, reentrant), device, activations=True)
    with simulating(link_gbps=0.05):
        assert_same_backward(model, resident, lambda one: one(256))
    loss = model(256)
    assert pager.stats()["activation_bytes"] >= 4 * 256 * WIDTH * 4
    if not reentrant:
        first, second = (
            torch.autograd.grad(loss, model.embedding.weight, retain_graph=True) for _ in range(2)
        )
        assert torch.equal(*first, *second)
    loss.backward()
    assert pager.stats()["activation_bytes"] == 0


@on_each_device
def test_an_edit_of_a_paged_activation_raises_as_in_torch(device):
    offstep.page(model := stack(), device, activations=True)
    output = model(noise((256, WIDTH), 0).to(device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.mul_(2).sum().backward()


@on_gpu
def test_release_frees_the_buffer_and_a_pass_after_running_out_of_memory_is_right(device):
    model, resident, pager = pair(stack(), device)
    assert_same_backward(model, resident)
    before = torch.cuda.memory_allocated()
    pager.release()
    assert before - torch.cuda.memory_allocated() == 3 * MATRIX_BYTES
    assert pager.stats()["device_bytes"] == 0
    with (
        model[3][0].weight.register_hook(lambda gradient: gradient.new_empty(1 << 40)),
        pytest.raises(torch.OutOfMemoryError),
    ):
        stack_loss(model).backward()
    assert_same_backward(model, resident)


@on_gpu
@pytest.mark.skipif(not SIMULATED, reason="needs a link that is slow")
def test_waiting_for_the_link_is_counted(device):
    pager = offstep.page(model := stack(), device, gpu_bytes=MATRIX_BYTES)
    optimizer = offstep.AdamW(model.parameters())
    with simulating(link_gbps=0.002):  # a weight takes 33 ms
        for _ in range(2):
            stack_loss(model).backward()
            optimizer.step()
    torch.cuda.synchronize()
    assert 0.15 < pager.stats()["waited_seconds"] <= optimizer.stats()["waited_seconds"]


@pytest.mark.parametrize("source", ["ram", "file"])
@pytest.mark.parametrize("width", [1024, 4096])
def test_loading_never_holds_the_model_twice(source, width, tmp_path):
    script = f"""
        import torch, offstep

        def resident(key):
            return 1024 * int(open("/proc/self/status").read().split(key + ":")[1].split()[0])

        def make():
            layers = range((1 << 27) // {width}**2)
            return torch.nn.Sequential(*(torch.nn.Linear({width}, {width}, False) for _ in layers))

        offstep.page(torch.nn.Linear(200, 200), "cpu")
        if "{source}" == "file":
            torch.save(make().state_dict(), "{tmp_path}/model.pt")
            with torch.device("meta"):
                model = make()
            offstep._paging.host_memory.return_freed_memory()
        start = resident("VmRSS")
        if "{source}" == "file":
            model.load_state_dict(torch.load("{tmp_path}/model.pt", mmap=True), assign=True)
            __import__("os").sync()
        else:
            model = make()
        open("/proc/self/clear_refs", "w").write("5")
        offstep.page(model, "cpu")
        print((resident("VmHWM") - start - 4 * {width}**2) / (1 << 29))
    """
    assert 0.8 < float(python(script)) < 1.05


@on_each_device
def test_frozen_weights_stay_in_their_file_when_ram_is_short(device, tmp_path, monkeypatch):
    def mapped():
        model = stack()
        model.load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
        return model

    torch.save(stack().state_dict(), tmp_path / "model.pt")
    monkeypatch.setattr(abi.library, "offstep_free_host_bytes", lambda: 2 * MATRIX_BYTES)
    model, resident = mapped(), stack().to(device)
    with pytest.raises(MemoryError, match="frozen before page"):
        offstep.page(model, device)
    address = model[2][0].weight.data_ptr()
    for one in (model, resident):
        one[1:].requires_grad_(False)
    offstep.page(model, device)
    assert model.state_dict()["2.0.weight"].data_ptr() == address
    assert_same_backward(model, resident)
    for one in (model, resident):
        optimizer = offstep.AdamW(one.requires_grad_().parameters(), offload_gradients=True)
        one.zero_grad()
        stack_loss(one).backward()
        optimizer.step()
        optimizer.close()
    assert_same_backward(model, resident)
    assert_same_backward(mapped(), stack())
