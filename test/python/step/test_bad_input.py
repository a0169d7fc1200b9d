import math

import pytest
import torch
from torch import nn

import offstep
from support import IN_PLACE, Twin, give_gradients, private_zeros


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, v)
            for name in ("lr", "eps", "weight_decay")
            for v in (-1, math.nan, math.inf, "1")
        ),
        ("lr", torch.ones(2)),
        *(("betas", v) for v in ((1.0, 0.9), (0.9, -0.1), (0.9,), 0.9)),
        *(("max_grad_norm", v) for v in (0, -1, math.nan, "big")),
        *(("threads", v) for v in (0, 1.5, 5000, 2**40)),
        *(("bucket_bytes", v) for v in (0, -1, "1MB")),
        *(("seed", v) for v in (-1, 2**64, None)),
        *(("moments", v) for v in ("fp16", "int4", torch.float32)),
        ("transfer", "inplace"),
        ("capturable", True),
        ("differentiable", True),
        *((name, "no") for name in ("amsgrad", "maximize", "master_weights", "skip_nonfinite")),
    ],
)
def test_an_invalid_argument_is_refused_by_name(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        offstep.AdamW(IN_PLACE.params(), **{name: value})


def test_sharding_is_refused_rather_than_ignored():
    with pytest.raises(TypeError, match="process_group"):
        offstep.AdamW(IN_PLACE.params(), process_group=object())


def test_a_bad_group_or_schedule_is_refused_and_changes_nothing():
    params = IN_PLACE.params()
    twin, optimizer = Twin(params), offstep.AdamW(params)
    twin.step_beside(optimizer, [0])
    with pytest.raises(ValueError, match=r"eps must .* group 1"):
        optimizer.add_param_group({"params": IN_PLACE.params(), "eps": -1})
    optimizer.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match=r"lr must .* group 0"):
        optimizer.step()
    with pytest.raises(ValueError, match="max_norm"):
        optimizer.clip_grad_norm_(-1)
    optimizer.param_groups[0]["lr"] = 1e-3
    twin.step_beside(optimizer, [1])
    twin.check(optimizer)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(4).to_sparse(), "sparse"),
        (lambda: torch.ones(4, dtype=torch.complex64), "complex"),
        (lambda: torch.ones(4, dtype=torch.int32), "integer"),
        (lambda: torch.ones(4, dtype=torch.float64), "float64"),
        (lambda: torch.ones(4, device="meta"), "meta"),
        (lambda: torch.ones(8)[::2], "gaps"),
        (lambda: torch.ones(1).expand(4), "repeats"),
    ],
)
def test_an_unsupported_tensor_is_refused_by_name(make, message):
    good, bad = nn.Parameter(torch.ones(4)), make()
    with pytest.raises((ValueError, TypeError), match=f"parameter 1 of group 0 .*{message}"):
        optimizer = offstep.AdamW([good, bad])
        good.grad, bad.grad = torch.ones(4), torch.ones_like(bad)
        optimizer.step()
    assert good.tolist() == [1] * 4


@pytest.mark.parametrize("mode", [{}, {"offload_gradients": True}])
def test_a_sparse_gradient_is_refused_by_name(route, mode):
    table = nn.Embedding(5, 3, sparse=True, device=route.device)
    optimizer = route.adamw([{"params": table.parameters(), "param_names": ["table"]}], **mode)
    with pytest.raises(TypeError, match="gradient of parameter 'table' is sparse"):
        table(torch.tensor([1], device=route.device)).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("size", [10, 50000])
@pytest.mark.parametrize("late", [False, True])
def test_overlapping_tensors_are_refused(route, size, late):
    params = route.params(shapes=[(size,), (size,)])
    optimizer = route.adamw(params)
    give_gradients(params, 0)
    if late:
        optimizer.step()
    own, params[1].data = params[1].data, params[0].data
    for _ in range(2):
        with pytest.raises(ValueError, match=r"parameter 0 .* and parameter 1 .* overlap"):
            optimizer.step()
    params[1].data = own
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [1 + late] * 2


def test_a_model_too_large_is_refused_before_any_memory_is_touched():
    huge, gradient = (torch.frombuffer(private_zeros(2**42), dtype=torch.float32) for _ in range(2))
    huge.grad = gradient
    optimizer = offstep.AdamW([huge], transfer="stream")
    with pytest.raises(MemoryError, match=r"1\.1T parameters need 17\.6 TB .* free.*int8"):
        optimizer.step()
    assert optimizer.stats()["host_bytes"] == 0
    assert not optimizer.state
