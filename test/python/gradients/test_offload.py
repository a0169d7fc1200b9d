"""offload_gradients, step_in_backward and GradScaler."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn

import offstep
from offstep._torch import cuda
from support import (
    IN_PLACE,
    PRECISIONS,
    assert_matches,
    assert_same_bits,
    loss_of,
    python,
    snapshot,
    train,
)


def pair(route, **options):
    """A model under offstep, and its copy under torch. The large eps keeps the two together."""
    model, other = route.model(), route.model()
    optimizer = route.adamw(model.parameters(), eps=1e-4, **options)
    return (model, optimizer), (other, torch.optim.AdamW(other.parameters(), eps=1e-4))


def check(ours, theirs):
    assert_matches(ours[1], ours[0].parameters(), theirs[1], theirs[0].parameters(), atol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_every_mode_gives_the_bits_of_the_plain_step(route, precision, mode):
    dtype, options = PRECISIONS[precision]
    results = []
    for more in ({}, {mode: True}, {mode: True, "bucket_bytes": 1}):
        model = route.model(dtype)
        optimizer = route.adamw(model.parameters(), **options, **more)
        train(model, optimizer, 4)
        results.append(snapshot(optimizer))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("clip", ["ours", "max_grad_norm", "torch", "torch foreach"])
def test_varying_micro_batches_and_clipping_match_torch(route, clip):
    limit = {"max_grad_norm": 0.1} if clip == "max_grad_norm" else {}
    ours, theirs = pair(route, offload_gradients=True, **limit)
    for step, micro_batches in enumerate([3, 1, 4, 2]):
        for model, _ in (ours, theirs):
            for batch in range(micro_batches):
                model[0].requires_grad_((step + batch) % 2 == 0)
                loss_of(model, 10 * step + batch).backward()
        gradients = [p.grad for p in theirs[0].parameters() if p.grad is not None]
        exact = math.hypot(*(gradient.double().norm().item() for gradient in gradients))
        nn.utils.clip_grad_norm_(theirs[0].parameters(), 0.1)
        if clip == "ours":
            norm = ours[1].clip_grad_norm_(0.1)
        elif clip != "max_grad_norm":
            norm = nn.utils.clip_grad_norm_(ours[0].parameters(), 0.1, foreach="foreach" in clip)
        for model, optimizer in (ours, theirs):
            optimizer.step()
            model.zero_grad()
        assert (ours[1].stats()["grad_norm"] if limit else norm.item()) == pytest.approx(
            exact, rel=1e-5
        )
    check(ours, theirs)


def scale(p):
    p.grad *= 0.5


def assign(p):
    p.grad = torch.ones_like(p)


def drop(p):
    p.grad = None


def put_back(p):
    p.grad = p.grad.clone().clamp_(-0.01, 0.01)


def assign_data(p):
    p.grad.data = torch.ones_like(p)


def divide_data(p):
    p.grad.data /= 3


EDITS = {
    "assign data": assign_data,
    "divide data": divide_data,
    "scale": scale,
    "assign": assign,
    "drop": drop,
    "put back": put_back,
    "scale data": lambda p: p.grad.data.mul_(torch.tensor(3.0, device=p.device)),
    "divide": lambda p: p.grad.detach().div_(7),
    "zero": lambda p: p.grad.zero_(),
    "add": lambda p: p.grad.add_(p.detach(), alpha=0.1),
    "foreach scale": lambda p: torch._foreach_mul_([p.grad], [-2.0]),
    "foreach divide": lambda p: torch._foreach_div_([p.grad], 4),
    "foreach zero": lambda p: torch._foreach_zero_([p.grad]),
    "foreach add": lambda p: torch._foreach_add_([p.grad], [p.detach()]),
    "clamp": lambda p: p.grad.clamp_(-0.01, 0.01),
    "clip by value": lambda p: nn.utils.clip_grad_value_([p], 0.01, foreach=True),
    "mask": lambda p: p.grad.mul_(p > 0),
    "shift": lambda p: p.grad.add_(0.01),
    "fill": lambda p: p.grad.fill_(1),
    "copy": lambda p: p.grad.copy_(p.detach()),
    "zero a row": lambda p: p.grad[3].zero_(),
    "set through a view": lambda p: p.grad.view(-1).__setitem__(slice(5, 900, 7), 2),
    "out": lambda p: torch.sign(p.grad, out=p.grad),
    "transpose": lambda p: setattr(p, "grad", p.grad.t()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_an_offloaded_gradient_is_honoured(route, edit):
    ours, theirs = pair(route, offload_gradients=True)
    for model, optimizer in (ours, theirs):
        for micro_batches in (1, 2):
            for batch in range(micro_batches):
                loss_of(model, batch).backward()
                EDITS[edit](model[2].weight)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    check(ours, theirs)


def test_gradients_that_are_never_zeroed_keep_adding_up(route):
    ours, theirs = pair(route, offload_gradients=True)
    for model, optimizer in (ours, theirs):
        for step in range(3):
            loss_of(model, step).backward()
            optimizer.step()
    check(ours, theirs)


@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_only_a_few_buckets_of_gradients_are_ever_on_the_device(route, mode):
    params = route.params(shapes=[(16384,)] * 40 + [(200000,)] + [(16384,)] * 20)
    optimizer = route.adamw(params, bucket_bytes=65536, **{mode: True})
    storages, alive = [], []

    def note(gradients, _):
        gradient = gradients[0]
        storages.append(
            (
                torch.multiprocessing.reductions.StorageWeakRef(gradient.untyped_storage()),
                gradient.nbytes,
            )
        )
        alive.append(sum(size for storage, size in storages if not storage.expired()))

    for _ in range(1 if mode == "step_in_backward" else 3):
        products = [param * 2 for param in params]
        for product in products:
            product.grad_fn.register_hook(note)
        sum(map(torch.sum, products)).backward()
        assert all(storage.expired() for storage, _ in storages)
    optimizer.step()
    assert 800000 < max(alive) <= 8 * 65536 + 2 * 800000


def test_tensors_swapped_in_after_construction_are_offloaded_from_the_first_backward(route):
    optimizer, model = (
        route.adamw(route.model().parameters(), offload_gradients=True),
        route.model(),
    )
    optimizer.param_groups[0]["params"] = list(model.parameters())
    loss_of(model, 0).backward()
    assert all("held on the host" in repr(param.grad) for param in model.parameters())


def test_a_newer_optimizer_takes_over_from_one_that_lingers(route):
    model = route.model()
    lingering = route.adamw(model.parameters(), step_in_backward=True, lr=1.0)
    ours = model, route.adamw(model.parameters(), eps=1e-4, offload_gradients=True)
    _, theirs = pair(route)
    train(*ours, 2)
    train(*theirs, 2)
    check(ours, theirs)
    assert not lingering.state


def test_dropping_the_optimizer_gives_the_model_its_gradients_back(route):
    (model, optimizer), _ = pair(route, offload_gradients=True)
    loss_of(model, 0).backward()
    reference = weakref.ref(optimizer)
    optimizer.itself = optimizer
    del optimizer
    gc.collect()
    assert reference() is None
    loss_of(model, 0).backward()
    assert type(model[0].weight.grad) is torch.Tensor


def test_a_compiled_model_offloads(route):
    ours, theirs = pair(route, offload_gradients=True)
    train(torch.compile(ours[0], backend="aot_eager", fullgraph=True), ours[1], 3, micro_batches=2)
    train(*theirs, 3, micro_batches=2)
    check(ours, theirs)


@pytest.mark.filterwarnings("ignore:offstep. skipped")
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("options", [{}, {"offload_gradients": True}])
def test_grad_scaler_unscales_and_skips_as_with_torch(route, options, unscales):
    ours, theirs = pair(route, **options)
    for model, optimizer in (ours, theirs):
        scaler = torch.amp.GradScaler(route.device, init_scale=1024.0)
        for step in range(5):
            for batch in range(2):
                factor = math.inf if (step, batch) == (2, 1) else 1
                scaler.scale(loss_of(model, step + batch) * factor).backward()
            if unscales:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 512
    assert ours[1].stats()["skipped_steps"] == 1
    check(ours, theirs)


def test_a_norm_taken_beside_the_gradients_spares_the_hosts_pass(monkeypatch):
    monkeypatch.setattr(cuda, "norm_is_cheap", bool)
    ours, theirs = pair(IN_PLACE, max_grad_norm=0.1)
    train(*ours, 3)
    train(*theirs, 3, after_backward=lambda: nn.utils.clip_grad_norm_(theirs[0].parameters(), 0.1))
    check(ours, theirs)
    assert ours[1].stats()["norm_seconds"] == 0
    with pytest.warns(RuntimeWarning, match="parameter 2 of group 0"):
        train(*ours, 1, after_backward=lambda: ours[0][2].weight.grad.fill_(math.nan))


def scaled_step(model, optimizer):
    scaler = torch.amp.GradScaler(model[0].weight.device.type)
    scaler.scale(loss_of(model, 0))
    scaler.step(optimizer)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m, o: loss_of(m, 1).backward(), "second gradient"),
        (lambda m, o: scaled_step(m, o), "cannot scale"),
        (lambda m, o: o.clip_grad_norm_(1.0), "clip_grad_norm_"),
        (lambda m, o: nn.utils.clip_grad_norm_(m.parameters(), 1e-3), "scale or clip"),
        (lambda m, o: o.zero_grad(set_to_none=False), "discard"),
        (lambda m, o: (o.zero_grad(), o.step()), "discard"),
        (lambda m, o: (o.param_groups[0].update(lr=1.0), o.step()), "changed between backward"),
    ],
)
def test_step_in_backward_refuses_what_needs_to_look_ahead(route, misuse, message):
    (model, optimizer), _ = pair(route, step_in_backward=True)
    loss_of(model, 0).backward()
    with pytest.raises((RuntimeError, ValueError), match=message):
        misuse(model, optimizer)
    optimizer.step()
    model.zero_grad()
    train(model, optimizer, 1)
    assert all(optimizer.state[param]["step"] == 2 for param in model.parameters())


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}])
def test_step_in_backward_refuses_clipping_and_skipping_at_once(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} .* offload_gradients"):
        offstep.AdamW(IN_PLACE.params(), step_in_backward=True, **option)


def test_step_in_backward_measures_norms_and_follows_a_scheduler(route):
    ours, theirs = pair(route, step_in_backward=True)
    norms = []
    for model, optimizer in (ours, theirs):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            loss_of(model, step).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), math.inf).item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert norms[:3] == pytest.approx(norms[3:], rel=1e-5)
    check(ours, theirs)


def test_ddp_trains_with_the_plain_step_and_is_refused_with_offloading():
    printed = python("""
        import torch, offstep
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        for mode in ("offload_gradients", "step_in_backward", "amsgrad"):
            model = torch.nn.Linear(3, 3)
            optimizer = offstep.AdamW(model.parameters(), **{mode: True})
            wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            try:
                wrapped(torch.ones(3)).sum().backward()
                optimizer.step()
            except RuntimeError as error:
                print(error)
            print(len(optimizer.state))
    """, GLOO_SOCKET_IFNAME="lo").splitlines()  # fmt: skip
    assert "Use offload_gradients=False" in printed[0]
    assert "Use step_in_backward=False" in printed[2]
    assert (printed[1], printed[3], printed[4]) == ("0", "0", "2")


def test_hooks_end_with_their_optimizer_even_if_nothing_closes_it(route):
    class Unclosed(offstep.AdamW):
        def __del__(self):
            pass

    model = route.model()
    optimizer = Unclosed(model.parameters(), offload_gradients=True)
    train(model, optimizer, 1)
    session = weakref.ref(optimizer._session)
    del optimizer
    assert session() is None
    loss_of(model, 0).backward()
    assert type(model[0].weight.grad) is torch.Tensor
