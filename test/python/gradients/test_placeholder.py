"""Reading `.grad` when the gradient is on the host."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import dlpack

from support import IN_PLACE, assert_same_bits, loss_of, python, train

READS = [
    torch.mean,
    torch.std,
    torch.clone,
    copy.deepcopy,
    lambda g: pickle.loads(pickle.dumps(g)),
    lambda g: g.abs().max(),
    lambda g: g.double().pow(2).sum(),
    lambda g: g.norm(1),
    lambda g: g.norm(dim=0),
    lambda g: g.isnan().any(),
    lambda g: torch.histc(g.float(), 10),
    lambda g: g.view(-1)[5:50:3] * 1,
    lambda g: g.t()[2].tolist(),
    lambda g: g[g > 0],
    lambda g: g.view(torch.int16).clone(),
    lambda g: g.data.float().cpu().numpy().copy(),
    lambda g: np.asarray(g.float().cpu()).sum(),
    lambda g: float(f"{g[1, 2]:.6e}"),
    lambda g: torch.cat([g.flatten(), g.flatten()]),
    lambda g: torch.empty_like(g).copy_(g),
    lambda g: torch._foreach_norm([g, g], float("inf")),
    lambda g: torch._foreach_mul([g, g], [2, 3]),
    lambda g: torch.equal(g, g.clone()),
]


def gradient(route, dtype=torch.float32, **options):
    model = route.model(dtype)
    optimizer = route.adamw(model.parameters(), **options)
    loss_of(model, 0).backward()
    return model[2].weight.grad, (model, optimizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_whatever_only_reads_a_gradient_gives_torchs_value(streamed, mode, dtype):
    (ours, _alive), (theirs, _) = (
        gradient(streamed, dtype, **{mode: True}),
        gradient(streamed, dtype),
    )
    assert type(ours) is not torch.Tensor
    for read in READS:
        assert_same_bits(read(ours), read(theirs))
    with torch.inference_mode():
        assert_same_bits(ours.reshape(-1).float().mean(), theirs.reshape(-1).float().mean())
    assert repr(theirs) in repr(ours)


def test_a_tensor_stepped_in_place_in_backward_keeps_only_its_gradients_norm():
    (ours, _alive), (theirs, _) = gradient(IN_PLACE, step_in_backward=True), gradient(IN_PLACE)
    torch.testing.assert_close(ours.norm(), theirs.norm())
    with pytest.raises(RuntimeError, match=r"parameter 2 .* param.register_hook"):
        ours.mean()


@pytest.mark.parametrize(
    "use",
    [
        dlpack.to_dlpack,
        torch.from_dlpack,
        lambda g: g.data_ptr(),
        lambda g: g.untyped_storage(),
        lambda g: g.share_memory_(),
        lambda g: g.apply_(abs),
        lambda g: g.t_(),
        lambda g: torch.empty(0).set_(g),
        lambda g: setattr(g.detach(), "data", torch.ones(g.shape)),
    ],
)
def test_what_needs_a_gradients_memory_raises_and_names_the_tensor(use):
    ours, _alive = gradient(IN_PLACE, offload_gradients=True)
    with pytest.raises(RuntimeError, match=r"offload_gradients=True the gradient of parameter 2"):
        use(ours)


def test_an_edit_to_a_numpy_copy_is_refused():
    ours, _alive = gradient(IN_PLACE, offload_gradients=True)
    with pytest.raises(ValueError, match="read-only"):
        ours.numpy()[0] = 1


def test_no_method_of_a_tensor_with_no_memory_crashes_the_process():
    printed = python("""
        import warnings, torch, offstep
        warnings.simplefilter("ignore")
        param = torch.nn.Parameter(torch.ones(4, 4))
        optimizer = offstep.AdamW([param], offload_gradients=True, moments="int8")
        answers = 0
        # PyTorch's private methods trust their callers.
        for name in (x for x in dir(torch.Tensor) if x[0] != "_" or x.endswith("__")):
            optimizer.zero_grad()
            param.sum().backward()
            optimizer.step()
            for proxy in (param.grad, optimizer.state[param]["exp_avg"]):
                shown, plain = proxy.detach(), torch.ones(4, 4)
                calls = [(shown,), (shown, 0), (shown, plain), (plain, shown), (shown, abs)]
                for first, *rest in [*calls, (plain, shown, max), (shown, plain, max)]:
                    try:
                        found = getattr(first, name)
                        repr((found(*rest) if callable(found) else found, plain))
                        answers += 1
                    except Exception:
                        pass
            del proxy, shown, first, rest, calls
            optimizer.state.clear()
        print(answers)
    """)
    assert int(printed) > 1000


def test_a_gradient_that_is_kept_outlives_its_sum_unless_it_is_large(route):
    params = route.params(shapes=[(100,), (17 << 20,)])
    _optimizer = route.adamw(params, offload_gradients=True)
    kept = []
    for factor in (2, 3):
        kept = [param.grad for param in params]
        nn.ParameterList(params).zero_grad()
        sum(factor * param.sum() for param in params).backward()
    params[0].grad += kept[0].mul_(5)
    assert (kept[0].unique().tolist(), params[0].grad.unique().tolist()) == ([10], [13])
    with pytest.raises(RuntimeError, match=r"earlier gradient of parameter 1 .* clone"):
        kept[1].norm()


def test_a_model_is_compiled_while_its_gradients_are_on_the_host(route):
    results = []
    for options in ({}, {"offload_gradients": True}):
        torch.compiler.reset()
        model = route.model()
        optimizer = route.adamw(model.parameters(), **options)
        loss_of(model, 0).backward()
        train(torch.compile(model, backend="aot_eager", fullgraph=True), optimizer, 2)
        results.append(list(model.parameters()))
    assert_same_bits(*results)


@pytest.mark.parametrize("foreach", [None, False])
def test_torchs_clip_takes_placeholders_of_two_types_among_plain_gradients(route, foreach):
    found = []
    for offloads in (True, False):
        params = route.params() + route.params(torch.float16)
        _optimizer = route.adamw(params[1:-1], offload_gradients=offloads)
        sum((param.square() / 64).sum(dtype=torch.float32) for param in params).backward()
        norms = [nn.utils.clip_grad_norm_(params, x, foreach=foreach) for x in (2.0, 0.5)]
        found.append((norms, [param.grad.clone() for param in params]))
    torch.testing.assert_close(*found, rtol=3e-3, atol=1e-6)


def test_a_factor_that_is_edited_between_two_gradients_is_read_again(route):
    params = route.params(shapes=[(3,), (3,)])
    _optimizer = route.adamw(params, offload_gradients=True)
    sum(map(torch.sum, params)).backward()
    factor = torch.ones((), device=route.device)
    for param in params:
        factor.data.mul_(2)
        param.grad.mul_(factor)
    assert [param.grad.tolist() for param in params] == [[2] * 3, [4] * 3]
