"""Each class gives, through offstep.Offloaded, the result that it gives by itself."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import offstep
from classes import (
    MATRICES,
    Nested,
    Whitening,
    assert_close,
    assert_same_result,
    copies_of,
    everything_in,
    momentum,
    own_momentum,
    params_on,
)
from paged import on_each_device, stack, stack_loss
from support import MODES, accumulate, assert_same_bits, backward_with, noise, noise_like, train

TORCH_CLASSES = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Muon": {},
    "Adafactor": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "NAdam": {},
    "RAdam": {},
    "Adamax": {},
    "Adagrad": {"initial_accumulator_value": 0.5},
    "Adadelta": {},
    "ASGD": {},
    "Rprop": {},
    "Adam": {"weight_decay": 0.1},
}
in_every_mode = pytest.mark.parametrize("mode", MODES)


def step_both(optimizer, params, own, copies, seed, max_norm=None, scale=1.0):
    gradients = noise_like(params, seed, scale)
    for some in (params, copies):
        backward_with(some, gradients)
    if max_norm:
        nn.utils.clip_grad_norm_(copies, max_norm)
    for one in (optimizer, own):
        one.step()
        one.zero_grad()


@on_each_device
@pytest.mark.parametrize("name", [*TORCH_CLASSES, "Nested"])
def test_fifty_steps_with_a_scheduler_clipping_and_resumes(name, device, tmp_path):
    kind = Nested if name == "Nested" else getattr(torch.optim, name, None)
    if kind is None:
        pytest.skip(f"this PyTorch has no {name}")
    options = {"lr": 1e-2, **TORCH_CLASSES.get(name, {})}
    shapes = [(7, 3), (24, 40), (3, 5)] if device == "cpu" else [(7, 3), (24, 40)]
    params = params_on(device, shapes=shapes)
    own = kind(copies := copies_of(params), **options)

    def make():
        return offstep.Offloaded(params, kind, max_grad_norm=20, bucket_bytes=2000, **options)

    optimizer = make()
    schedulers = [torch.optim.lr_scheduler.StepLR(x, 7, 0.7) for x in (optimizer, own)]
    for step in range(50):
        if step == 20:
            optimizer.save(tmp_path)
            (optimizer := make()).load(tmp_path)
        elif step == 35:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            file.seek(0)
            (optimizer := make()).load_state_dict(torch.load(file, weights_only=True))
        schedulers[0].optimizer = optimizer
        step_both(optimizer, params, own, copies, step, max_norm=20, scale=0.4 + step % 2)
        for scheduler in schedulers:
            scheduler.step()
    # Muon rounds its input to bf16, where the last bit of a clipped gradient can tip an element.
    assert_same_result(optimizer, own, 2e-4 if name == "Muon" else 1e-5)
    assert all(
        (param - start).abs().max() > 1e-4
        for param, start in zip(params, params_on(device, shapes=shapes), strict=True)
    )


@on_each_device
@in_every_mode
@pytest.mark.parametrize("kind", [Nested, Whitening])
def test_every_mode_with_micro_batches_and_unused_tensors(kind, mode, device):
    params = params_on(device)
    optimizer = offstep.Offloaded(params, kind, bucket_bytes=30_000, **MODES[mode])
    own = kind(copies := copies_of(params))
    for step, count in enumerate([1, 1, 3, 1, 2]):
        batches = [noise_like(params, 10 * step + at) for at in range(count)]
        batches[-1][step] = None
        accumulate(optimizer, params, batches)
        for gradients in batches:
            backward_with(copies, gradients)
        for one in (optimizer, own):
            one.step()
            one.zero_grad()
    assert_same_result(optimizer, own)


def mixed(params, **options):
    groups = [
        {"params": params[:3]},
        {"params": params[3:], "optimizer_class": torch.optim.AdamW, "lr": 3e-3},
    ]
    return momentum(groups, weight_decay=0.5, **options)


@on_each_device
@pytest.mark.parametrize("mode", ["default", "offload_gradients"])
def test_groups_of_two_classes_share_one_norm_and_no_options(mode, device):
    params = params_on(device)
    optimizer, copies = mixed(params, max_grad_norm=1.0, **MODES[mode]), copies_of(params)
    owns = own_momentum(copies[:3], weight_decay=0.5), torch.optim.AdamW(copies[3:], lr=3e-3)
    assert "momentum" not in optimizer.param_groups[1]
    for step in range(4):
        gradients = noise_like(params, step)
        backward_with(params, gradients)
        backward_with(copies, gradients)
        nn.utils.clip_grad_norm_(copies, 1.0)
        for one in (optimizer, *owns):
            one.step()
            one.zero_grad()
        norm = torch.cat([x.double().flatten() for x in gradients]).norm().item()
        assert optimizer.stats()["grad_norm"] == pytest.approx(norm, rel=1e-5)
    states = [entry for own in owns for entry in everything_in(own)[1].values()]
    assert_close(
        everything_in(optimizer), [[x.detach().cpu() for x in copies], dict(enumerate(states))]
    )


@on_each_device
@in_every_mode
def test_a_group_of_adamw_has_the_bits_of_offsteps_adamw(mode, device):
    results = []
    for make in (offstep.AdamW, lambda x, **more: offstep.Offloaded(x, torch.optim.AdamW, **more)):
        params = params_on(device, torch.bfloat16)
        optimizer = make(params, lr=0.01, moments="int8", seed=3, **MODES[mode])
        for step in range(3):
            backward_with(params, noise_like(params, step))
            optimizer.step()
            optimizer.zero_grad()
        results.append(everything_in(optimizer))
    assert_same_bits(*results)


@on_each_device
def test_running_clipping_scales_a_class_as_it_scales_adamw(device):
    """With beta1 at 0, AdamW's first moment is the clipped gradient, as is SGD's first buffer."""
    running = {"step_in_backward": True, "clipping": "running", "max_grad_norm": 50.0}
    params, copies = params_on(device), params_on(device)
    optimizer = offstep.Offloaded(params, torch.optim.SGD, momentum=1e-30, **running)
    adamw = offstep.AdamW(copies, betas=(0.0, 0.9), **running)
    for step, scale in enumerate([1, 3, 0.1, 20, 1]):
        gradients = noise_like(params, step, scale)
        gradients[step] *= 30
        for some, one in ((params, optimizer), (copies, adamw)):
            backward_with(some, gradients)
            one.step()
        assert_close(
            [optimizer.state[x]["momentum_buffer"] for x in params],
            [adamw.state[x]["exp_avg"] for x in copies],
            1e-4,
        )
    assert optimizer.stats()["grad_norm"] > 50


@on_each_device
@pytest.mark.parametrize("mode", ["default", "offload_gradients", "running"])
@pytest.mark.parametrize("at", [0, 4])
def test_one_nan_skips_the_step_of_every_class(at, mode, device):
    params = params_on(device)
    groups = [{"params": params[:3]}, {"params": params[3:], "optimizer_class": torch.optim.AdamW}]
    optimizer = offstep.Offloaded(groups, Nested, **{"max_grad_norm": 1.0, **MODES[mode]})
    backward_with(params, noise_like(params, 0))
    optimizer.step()
    optimizer.zero_grad()
    before, gradients = everything_in(optimizer), noise_like(params, 1)
    gradients[at].view(-1)[-1] = torch.nan
    if mode == "running":  # which skips from that tensor on
        gradients[at + 1 :] = [None] * (4 - at)
    backward_with(params, gradients)
    with pytest.warns(RuntimeWarning, match=f"parameter {at % 3} of group {at // 3}.* not finite"):
        optimizer.step()
    assert_same_bits(everything_in(optimizer), before)
    assert optimizer.param_groups[0]["count"] == 1


@on_each_device
@pytest.mark.parametrize("mode", ["default", "offload_gradients"])
def test_a_scaler_a_late_clip_and_an_edit_of_grad_all_count(mode, device):
    params = params_on(device)
    optimizer, own = momentum(params, **MODES[mode]), own_momentum(copies := copies_of(params))
    for some, one in ((params, optimizer), (copies, own)):
        scaler = torch.amp.GradScaler(device, init_scale=64.0)
        for step in range(3):
            loss = sum(
                (x * g.to(device)).sum() for x, g in zip(some, noise_like(some, step), strict=True)
            )
            scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
            some[1].grad.mul_(3)
            with (
                pytest.warns(RuntimeWarning)
                if step == 1 and one is optimizer
                else contextlib.nullcontext()
            ):
                scaler.step(one)
            scaler.update()
            one.zero_grad(set_to_none=step != 2)
        one.step()  # on zeros
        backward_with(some, noise_like(some, 5))
        optimizer.clip_grad_norm_(2.0) if one is optimizer else nn.utils.clip_grad_norm_(some, 2.0)
        one.step()
    assert_same_result(optimizer, own)


@on_each_device
@in_every_mode
def test_models_as_they_are(mode, device):
    def make():
        flat = noise((1000,), 0).to(device)
        weights = [
            noise((4, 6, 3, 3), 1).to(device, memory_format=torch.channels_last),
            noise((5, 9), 2).to(device).t(),
            flat[3:40],
            flat[41:900],
            torch.tensor(2.0, device=device),
            torch.empty(0, 4, device=device),
            noise((6,), 3),
            noise((8,), 4).to(device),
            noise((9,), 5).to(device),
        ]
        params = list(map(nn.Parameter, weights))
        params[-2].requires_grad_(False)
        return params, [{"params": params[:-1]}, {"params": []}]

    (params, groups), (copies, own_groups) = make(), make()
    optimizer, own = momentum(groups, **MODES[mode]), own_momentum(own_groups)
    for step in range(5):
        for some, one in ((params, optimizer), (copies, own)):
            if step == 2:
                some[-2].requires_grad_(True)
                one.add_param_group({"params": some[-1:], "lr": 0.3})
            if step == 3:
                some[0].data.clamp_(-1, 1)
                some[1].data = some[1].data * 2
                one.state[some[2]]["momentum_buffer"].zero_()
                one.state[some[3]]["momentum_buffer"] = torch.ones(859, device=device)
                del one.state[some[4]]
            one.zero_grad()
            pairs = list(zip(some, noise_like(some, step), strict=True))[: None if step > 1 else -1]
            sum((x * g.to(x.device)).sum().to(device) for x, g in pairs).backward()
            one.step()
    assert_same_result(optimizer, own)


@on_each_device
@in_every_mode
@pytest.mark.parametrize("kind", ["paged", "overlapped"])
def test_paging_and_overlap_change_no_bit(kind, mode, device):
    results = []
    for is_plain in (True, False):
        model = stack(3, torch.bfloat16)
        offstep.page(model, device) if kind == "paged" and not is_plain else model.to(device)
        matrices, rest = ([x for x in model.parameters() if x.ndim == n] for n in (2, 1))
        groups = [{"params": matrices}, {"params": rest, "optimizer_class": torch.optim.AdamW}]
        optimizer = offstep.Offloaded(groups, Whitening, lr=0.5, ema_decay=0.5, **MODES[mode])
        if kind == "overlapped" and not is_plain:
            optimizer.overlap_forward(model)
        losses = []
        for step in range(4):
            (loss := stack_loss(model, step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        with optimizer.averaged_weights():
            losses.append(stack_loss(model).item())
        results.append([losses, stack_loss(model).item(), everything_in(optimizer)])
    assert_same_bits(*results)


@in_every_mode
def test_a_model_that_moves_keeps_its_state(route, mode):
    if route.device == "cpu":
        route = type(route)("cpu", "stream")
    model, twin = route.model(), route.model()
    optimizer = momentum(model.cpu().parameters(), transfer=route.transfer, **MODES[mode])
    own = own_momentum(twin.parameters())
    for device in ("cpu", route.device, "cpu"):
        train(model.to(device), optimizer, 2)
        train(twin, own, 2)
    assert_same_result(optimizer, own)


def test_a_closure_and_hooks_run_once_and_keywords_reach_the_class():
    class Asking(torch.optim.SGD):
        def step(self, factor):
            for param in self.param_groups[0]["params"]:
                param.data.sub_(factor * param.grad)

    params, calls = params_on("cpu"), []
    optimizer = offstep.Offloaded(params, Asking, bucket_bytes=100)
    expected = [x.detach() - 2 * g for x, g in zip(params, noise_like(params, 0), strict=True)]

    def closure():
        calls.append("closure")
        backward_with(params, noise_like(params, 0))
        return 7

    with register_optimizer_step_pre_hook(lambda *_: calls.append("hook")):
        assert optimizer.step(closure, factor=2) == 7
    assert calls == ["hook", "closure"]
    assert_same_bits([x.detach() for x in params], expected)


def test_a_class_sees_its_parameters_names_and_marks():
    class Picky(torch.optim.SGD):
        def step(self):
            (group,) = self.param_groups
            for name, param in zip(group["param_names"], group["params"], strict=True):
                param.data.fill_(len(name) * getattr(param, "mark", 1))

    model = nn.Linear(2, 2)
    model.bias.mark = 10
    if "param_names" not in torch.optim.SGD(model.named_parameters()).param_groups[0]:
        pytest.skip("this PyTorch takes no names")
    optimizer = offstep.Offloaded(model.named_parameters(), Picky, bucket_bytes=8)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert model.weight.unique().tolist() == [6] and model.bias.unique().tolist() == [40]


@on_each_device
def test_a_copy_goes_on_as_the_original_does(device):
    params = params_on(device, torch.bfloat16, MATRICES[:3])
    optimizer = offstep.Offloaded(params, Nested)
    pairs = [(params, optimizer)]
    for step in range(4):
        if step == 2:
            pairs.append(copy.deepcopy(pairs[0]))
        for some, one in pairs:
            backward_with(some, noise_like(some, step))
            one.step()
            one.zero_grad()
    assert_same_bits(*(everything_in(one) for _, one in pairs))
