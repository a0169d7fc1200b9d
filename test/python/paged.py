"""For tests of paging: a paged model must have the bits of one that is on the device."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import offstep
from gpus import needs_gpus
from offstep._paging.store import Layout, WeightStore
from support import assert_same_bits, noise

WIDTH = 128  # so each matrix is just large enough to be paged
MATRIX_BYTES = 4 * WIDTH * WIDTH
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=needs_gpus())]
)


def stack(count=6, dtype=torch.float32, width=WIDTH):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count))
    return nn.Sequential(*blocks).to(dtype)


def stack_loss(model, seed=0):
    first = next(model.parameters())
    x = noise((4, first.shape[1]), seed).to(first.device, first.dtype)
    return model(x).float().square().mean()


def pair(model, device, **options):
    """The model, paged, and a copy of it on the device."""
    resident = copy.deepcopy(model).to(device)
    return model, resident, offstep.page(model, device, **options)


def on_cpu(tensors):
    return [None if x is None else x.detach().to("cpu", copy=True) for x in tensors]


def gradients_of(model):
    return on_cpu(param.grad for param in model.parameters())


def assert_same_weights(model, other):
    assert_same_bits(on_cpu(model.parameters()), on_cpu(other.parameters()))


def assert_same_backward(model, other, loss_of=stack_loss):
    results = []
    for one in (model, other):
        one.zero_grad()
        torch.manual_seed(1)
        (loss := loss_of(one)).backward()
        results.append((loss.item(), gradients_of(one)))
    assert any(x is not None and x.any() for x in results[0][1])
    assert_same_bits(*results)


@contextlib.contextmanager
def poisoned():
    """Fills each weight's place with NaNs after each use, and has it fetched again."""
    use = WeightStore.use

    def poisoning(store, weights, action):
        def then_poison(addresses):
            result = action(addresses)
            for weight, address in zip(weights, addresses, strict=True):
                store.view(Layout(weight.host), address).view(torch.uint8).fill_(255)
                store.native.call("before_host_use", weight.index, True)
            return result

        return use(store, weights, then_poison)

    with mock.patch.object(WeightStore, "use", poisoning):
        yield
