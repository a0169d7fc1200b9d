"""Optimizers on a paged model."""

import contextlib

import pytest
import torch
from torch import nn

import offstep
from gpus import needs_gpus, simulating
from paged import (
    MATRIX_BYTES,
    assert_same_weights,
    on_each_device,
    pair,
    stack,
    stack_loss,
)
from support import PRECISIONS, assert_same_bits, snapshot

MODES = {
    "offload": {"offload_gradients": True},
    "clipped": {"offload_gradients": True, "max_grad_norm": 0.01},
    "sums": {"offload_gradients": True, "gpu_gradient_bytes": 1 << 40},
    "in backward": {"step_in_backward": True, "bucket_bytes": 1},
    "running": {"step_in_backward": True, "clipping": "running", "max_grad_norm": 0.01},
}
every_mode = pytest.mark.parametrize("mode", MODES)


def train(model, optimizer, steps=range(3)):
    for step in steps:
        if step % 2 and isinstance(optimizer, offstep.AdamW):
            with optimizer.accumulating():
                stack_loss(model, 100 + step).backward()
        stack_loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def after_training(model, **options):
    train(model, optimizer := offstep.AdamW(model.parameters(), 0.01, **options))
    return snapshot(optimizer)


@on_each_device
@every_mode
@pytest.mark.parametrize("precision", PRECISIONS)
def test_weights_and_moments_have_a_resident_models_bits(device, mode, precision):
    dtype, options = PRECISIONS[precision]
    model, resident, _ = pair(stack(dtype=dtype), device, gpu_bytes=2 * MATRIX_BYTES)
    assert_same_bits(*(after_training(x, **options, **MODES[mode]) for x in (model, resident)))


@every_mode
def test_so_do_they_when_streamed_on_the_host(mode):
    model, resident, _ = pair(stack(), "cpu")
    assert_same_bits(
        *(after_training(x, transfer="stream", **MODES[mode]) for x in (model, resident))
    )


@pytest.mark.parametrize("mode", [pytest.param(x, marks=needs_gpus()) for x in MODES])
def test_a_use_before_a_step_never_sees_it_and_one_after_it_always_does(mode):
    model, resident, _ = pair(stack(), "cuda", gpu_bytes=2 * MATRIX_BYTES)
    results = []
    for one in (model, resident):
        optimizer, losses = offstep.AdamW(one.parameters(), 0.1, **MODES[mode]), []
        x = torch.ones(128, device="cuda")
        for step in range(2):
            with simulating(link_gbps=0.01):
                stack_loss(one, step).backward()
                with torch.no_grad():
                    losses.append(one(x))
                    optimizer.step()
                    losses.append(one(x))
            optimizer.zero_grad()
        results.append(losses)
    assert_same_bits(*results)


@on_each_device
@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_optimizer_that_is_older_offloads_and_keeps_its_state(device, steps_before):
    results = []
    for pages in (True, False):
        model = stack()
        optimizer = offstep.AdamW(model.parameters(), offload_gradients=not pages)
        optimizer.overlap_forward(model)
        train(model, optimizer, range(0, 2 * steps_before, 2))
        offstep.page(model, device) if pages else model.to(device)
        stack_loss(model).backward()
        assert all("held on the host" in repr(param.grad) for param in model.parameters())
        train(model, optimizer)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@on_each_device
def test_an_optimizer_with_only_a_small_parameter_offloads_too(device):
    offstep.page(model := stack(), device)
    optimizer = offstep.AdamW([model[0][0].bias])
    stack_loss(model).backward()
    assert "held on the host" in repr(model[0][0].bias.grad)
    optimizer.step()


@on_each_device
def test_the_optimizer_keeps_no_second_copy_and_sends_no_weight(device):
    model, resident, pager = pair(stack(dtype=torch.bfloat16, width=1024), device)
    stats = []
    for one in (model, resident):
        optimizer = offstep.AdamW(one.parameters(), transfer="stream", offload_gradients=True)
        train(one, optimizer, [0])
        optimizer.wait()
        stats.append(optimizer.stats())
    total = stats[0]["host_bytes"] + pager.stats()["host_bytes"]
    assert total == pytest.approx(stats[1]["host_bytes"], rel=0.01)
    assert stats[0]["bytes_to_device"] == 6 * model[0][0].bias.nbytes


@on_each_device
@every_mode
@pytest.mark.parametrize("precision", ["bf16", "bf16-master"])
def test_a_resumed_run_has_the_same_bits(device, mode, precision, tmp_path):
    def start():
        offstep.page(model := stack(dtype=PRECISIONS[precision][0]), device)
        return model, offstep.AdamW(model.parameters(), **PRECISIONS[precision][1], **MODES[mode])

    first, second = start(), start()
    train(*first)
    torch.save(first[0].state_dict(), tmp_path / "model.pt")
    first[1].save(tmp_path)
    second[1].load(tmp_path)
    second[0].load_state_dict(torch.load(tmp_path / "model.pt"))
    for run in (first, second):
        train(*run, range(3, 6))
    assert_same_bits(snapshot(first[1]), snapshot(second[1]))


CHANGES = {
    "edit": lambda model, pager: model[1][0].weight.data.mul_(0.5),
    "assign": lambda model, pager: setattr(model[1][0].weight, "data", model[2][0].weight * 2),
    "convert": lambda model, pager: model.bfloat16(),
    "release": lambda model, pager: pager and pager.release(),
    "close": lambda model, pager: pager.close() if pager else model.cpu(),
    "visit": lambda model, pager: (device := model[0][0].weight.device, model.cpu().to(device)),
    "unfreeze": lambda model, pager: model.requires_grad_(),
}


@on_each_device
@pytest.mark.parametrize("mode", ["clipped", "in backward"])
@pytest.mark.parametrize("change", CHANGES)
def test_training_goes_on_after_a_change(device, mode, change):
    model, resident, pager = pair(stack(), device)
    results = []
    for one, own in [(model, pager), (resident, None)]:
        one[3].requires_grad_(False)
        train(one, optimizer := offstep.AdamW(one.parameters(), 0.01, **MODES[mode]))
        with torch.no_grad():
            CHANGES[change](one, own)
        train(one, optimizer)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@on_each_device
def test_a_kept_state_dict_shows_each_step_as_it_returns(device):
    model, resident, _ = pair(stack(width=512), device)
    kept = model.state_dict()
    train(resident, offstep.AdamW(resident.parameters(), offload_gradients=True))
    warns = pytest.warns(RuntimeWarning, match="To keep a snapshot")
    with warns if device == "cuda" else contextlib.nullcontext():
        train(model, optimizer := offstep.AdamW(model.parameters()))
    assert torch.equal(kept["5.0.weight"], resident[5][0].weight.cpu())
    optimizer.close()


@on_each_device
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.optim.AdamW(x, foreach=False),
        lambda x: torch.optim.AdamW(x, foreach=True),
        lambda x: torch.optim.AdamW(x, fused=True),
        lambda x: torch.optim.SGD(x, 0.1, momentum=0.9, weight_decay=0.1),
    ],
    ids=["loop", "foreach", "fused", "sgd"],
)
def test_torchs_optimizers_reach_the_hosts_copy(device, make):
    model, resident, _ = pair(stack(), device, gpu_bytes=MATRIX_BYTES)
    for one in (model, resident):
        train(one, make(one.parameters()))
    assert_same_weights(model, resident)


@on_each_device
def test_stepping_in_backward_guards_paged_weights_too(device):
    offstep.page(model := stack(), device)
    optimizer = offstep.AdamW(model.named_parameters(), step_in_backward=True)
    with (
        model[0][0].weight.register_hook(lambda _: model[5][0].weight.sum() * 0 and None),
        pytest.raises(RuntimeError, match=r"5\.0\.weight.* was read before backward had ended"),
    ):
        stack_loss(model).backward()
    optimizer.step()
    stack_loss(model).backward()
    model[2][0].weight.data.mul_(2)
    with pytest.raises(RuntimeError, match=r"2\.0\.weight.* was edited between"):
        optimizer.step()
    train(model, optimizer)


@on_each_device
def test_a_detached_use_is_not_stepped_before_backward_has_read_it(device):
    class Detached(nn.Linear):
        def forward(self, x):
            return super().forward(x @ self.weight.detach())

    torch.manual_seed(0)
    model, resident, _ = pair(nn.Sequential(*(Detached(128, 128) for _ in range(4))), device)
    assert_same_bits(
        after_training(model, step_in_backward=True),
        after_training(resident, offload_gradients=True),
    )
