"""For tests of offstep.Offloaded: classes to wrap, and each class's own result to compare with."""

import copy
import functools

import pytest
import torch
from torch import nn

import offstep
from offstep._classes.nested import map_tensors, tensors_in
from support import noise

MATRICES = [(7, 3), (130, 257), (3, 5), (1, 1), (100, 200)]
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this PyTorch has no Muon")


class Nested(torch.optim.Optimizer):
    """Keeps state of every kind, in every place, and replaces some of it in each step."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.state["rounds"] = self.state.get("rounds", 0) + 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in (x for x in group["params"] if x.grad is not None):
                state, gradient = self.state[param], param.grad
                if not state:
                    pair = [torch.zeros_like(param), torch.zeros_like(param)]
                    flips = torch.zeros_like(param, dtype=torch.int8)
                    state.update(pair=pair, more={"flips": flips, "seen": (0, "steps")}, norms=[])
                    state["on_host"] = torch.zeros(3, dtype=torch.float64)
                older, newer = state["pair"]
                state["pair"] = [newer, older.lerp_(gradient, 0.5)]
                state["more"]["flips"].bitwise_xor_(1)
                state["more"]["seen"] = (state["more"]["seen"][0] + 1, "steps")
                state["norms"] = [*state["norms"][-2:], gradient.norm()]
                state["on_host"] += 1
                factor = (self.calls + group["count"] + self.state["rounds"]) / 3
                factor /= float(state["on_host"][0]) + state["more"]["seen"][0]
                step = (older + newer + state["more"]["flips"]) / (1 + sum(state["norms"]))
                param.data = param.data - group["lr"] * factor * step


class Whitening(torch.optim.Optimizer):
    """Needs whole matrices, as Muon does, and has no bf16 in it to magnify a rounding."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in (x for x in group["params"] if x.grad is not None):
                mean = self.state[param].setdefault("mean", torch.zeros_like(param))
                mean.lerp_(param.grad, 0.5)
                param.sub_(mean / (mean.norm() + 1e-3), alpha=group["lr"])


def momentum(params, **options):
    return offstep.Offloaded(params, torch.optim.SGD, lr=0.05, momentum=0.9, **options)


own_momentum = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def params_on(device, dtype=torch.float32, shapes=MATRICES):
    return [nn.Parameter(noise(shape, i).to(device, dtype)) for i, shape in enumerate(shapes)]


def copies_of(params):
    return [nn.Parameter(param.detach().to(torch.float32, copy=True)) for param in params]


def comparable(value):
    """assert_close takes neither strings nor None."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(comparable, value))
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone()
    return value if isinstance(value, int | float) else list(repr(value).encode())


def everything_in(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return comparable([params, optimizer.state_dict()["state"]])


def assert_close(found, expected, margin=1e-5):
    """To a share of each tensor's largest element."""
    skeletons = (map_tensors(x, lambda _, t: (t.dtype, t.shape)) for x in (found, expected))
    assert next(skeletons) == next(skeletons)
    for (path, ours), theirs in zip(
        sorted(tensors_in(found).items(), key=_by_path),
        (x for _, x in sorted(tensors_in(expected).items(), key=_by_path)),
        strict=True,
    ):
        largest = float(theirs.double().abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=margin * largest, msg=lambda text, at=path: f"{at}: {text}"
        )


def _by_path(item):
    return repr(item[0])


def assert_same_result(optimizer, own, margin=1e-5):
    assert_close(everything_in(optimizer), everything_in(own), margin)


def saved_copy(optimizer):
    return copy.deepcopy(optimizer.state_dict())
