"""Plays random sequences of a user's actions on offstep and on torch.optim.AdamW, side by side.

test/python/actions runs it briefly, and `tools/dev fuzz actions` for long. A new feature adds its
options to Setup, and its actions as rules.
"""

import contextlib
import copy
import math
import tempfile
import warnings
from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch import nn

import offstep
from support import MODES, Route, interrupted, late_steps, noise

COUNT = 5  # of parameters
indices, seeds = st.integers(0, COUNT - 1), st.integers(0, 99)
factors = st.sampled_from([0.5, -1.0, 2.0])


@dataclass(frozen=True)
class Setup:
    route: Route
    mode: str
    overlaps: bool
    is_late: bool  # an overlapped step starts only when something waits for it
    amsgrad: bool
    bucket_bytes: int | None
    gpu_gradient_bytes: int | None
    pages: bool
    ema_decay: float | None = None


def setups(routes, modes=tuple(MODES), pages=(False, True)):
    choices = (routes, modes, [True, False], [True, False], [False, True], [None, 1])
    return st.builds(
        Setup, *map(st.sampled_from, (*choices, [None, 1, 1 << 40], pages, [None, 0.5]))
    )


class Model(nn.Module):
    """Has tensors that are packed and tensors that are not, and one that a pass may leave out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(16, 130), nn.Linear(130, 130)
        self.optional = nn.Parameter(noise((130, 130), 0).t() / 10)

    def forward(self, seed):
        x = noise((4, 16), seed).to(self.optional.device)
        x = self.second(self.first(x).tanh())
        return (x @ self.optional if seed % 2 else x).square().mean()


class Side:
    """A model, its optimizer, and whatever the user has kept of them."""

    def __init__(self, device, make, pages=False):
        self.model = Model()
        if pages:
            offstep.page(self.model, device, gpu_bytes=70_000)  # which holds one weight
        self.model.to(device)
        self.params = list(self.model.parameters())
        self.optimizer = make(self.params)
        self.views, self.gradients, self.moments, self.saved = {}, {}, {}, None

    def steps(self):
        return [int(self.optimizer.state.get(p, {}).get("step", 0)) for p in self.params]


def close(found, expected):
    if found is None or expected is None:
        assert found is expected
        return
    scale = max(1e-3, float(expected.detach().abs().max()))
    torch.testing.assert_close(found.detach().cpu(), expected.detach(), rtol=0, atol=2e-3 * scale)


WEIGHT_READS = {
    "clone": lambda p: p.detach().clone(),
    "data": lambda p: p.data + 0,
    "tensor": torch.tensor,
    "as_tensor": lambda p: torch.as_tensor(p, dtype=torch.float64),
    "vmap": torch.vmap(torch.sin),
    "Parameter": lambda p: nn.Parameter(p).clone(),
    "deepcopy": copy.deepcopy,
}
GRADIENT_READS = {
    "clone": torch.clone,
    "norm": torch.norm,
    "max": lambda g: g.abs().max(),
    "row": lambda g: g[1] * 1,
    "numpy": lambda g: torch.tensor(g.cpu().numpy()),
}
GRADIENT_EDITS = {
    "scale": lambda g: g.mul_(0.5),
    "data": lambda g: g.data.div_(4),
    "add": lambda g: g.add_(torch.ones_like(g), alpha=0.01),
    "clamp": lambda g: g.clamp_(-0.01, 0.01),
    "row": lambda g: g[0].fill_(0.1),
    "zero": lambda g: g.zero_(),
}


def named(choices):
    return st.sampled_from(sorted(choices))


def at_rest(machine):
    """With step_in_backward, the weights are ahead of torch's from backward until step()."""
    return not machine.is_stepping


class UserActions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.cleanup.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        self.ours = None
        self.replaced = set()  # entries that have been given tensors of the user's
        self.is_stepping = False
        self.can_swap = True  # autograd keeps part of an interrupted graph, and torch then refuses
        self.limit = None  # of offstep's clip_grad_norm_, with the factor that it stood for

    @classmethod
    def among(cls, choices):
        class Chosen(cls):
            @initialize(setup=choices)
            def start(self, setup):
                self.build(setup)

        return Chosen

    def build(self, setup):
        self.setup, self.in_backward = setup, "step_in_backward" in MODES[setup.mode]
        options = {"lr": 0.003, "eps": 1e-3, "weight_decay": 0.5, "amsgrad": setup.amsgrad}
        own = {
            key: getattr(setup, key) for key in ("bucket_bytes", "gpu_gradient_bytes", "ema_decay")
        }
        own |= MODES[setup.mode]
        self.theirs = Side("cpu", lambda params: torch.optim.AdamW(params, **options))
        route = setup.route
        self.ours = Side(route.device, lambda x: route.adamw(x, **options, **own), setup.pages)
        self.sides = (self.ours, self.theirs)
        self.folder = self.cleanup.enter_context(tempfile.TemporaryDirectory())
        if setup.overlaps:
            self.ours.optimizer.overlap_forward(self.ours.model)
        if setup.is_late and not setup.pages:  # the pager would not know of a step that is held
            self.cleanup.enter_context(late_steps())
        self.cleanup.callback(self.ours.optimizer.close)

    def teardown(self):
        with self.cleanup:
            if self.ours:
                self.step()
                self.compare_all()

    # ---- Training ----

    def can_run_backward(self):
        return at_rest(self) and any(p.requires_grad for p in self.theirs.params[1:])

    def before_backward(self):
        """offstep's clip is then applied as torch's was."""
        if self.limit:
            for param in self.theirs.params:
                if param.grad is not None:
                    param.grad.detach().mul_(self.limit[1])
        self.limit, self.is_stepping = None, self.in_backward

    @precondition(can_run_backward)
    @rule(seed=seeds)
    def backward(self, seed):
        self.before_backward()
        for side in self.sides:
            side.model(seed).backward()

    @precondition(can_run_backward)
    @rule(seed=seeds)
    def accumulate(self, seed):
        with self.ours.optimizer.accumulating():
            self.backward(seed)
        self.is_stepping = False

    @precondition(can_run_backward)
    @rule(seed=seeds, zeroes=st.booleans())
    def iterate(self, seed, zeroes):
        self.backward(seed)
        self.step()
        if zeroes:
            self.zero_all("model", True)

    @precondition(can_run_backward)
    @rule(seed=seeds)
    def backward_with_a_penalty(self, seed):
        self.zero_all("optimizer", True)
        self.before_backward()
        for side in self.sides:
            (loss := side.model(seed)).backward(create_graph=True)
            penalty = sum(p.grad.square().sum() for p in side.params if p.grad is not None)
            side.model.zero_grad()
            (loss + 0.1 * penalty).backward()

    @rule()
    def step(self):
        self.ours.optimizer.step()
        self.step_torch()

    def step_torch(self):
        params = self.theirs.params
        gradients = [param.grad for param in params]
        if self.limit:  # which leaves .grad as it is
            for param in params:
                param.grad = None if param.grad is None else param.grad.clone()
            nn.utils.clip_grad_norm_(params, self.limit[0])
        self.theirs.optimizer.step()
        for ours, theirs, gradient in zip(self.ours.params, params, gradients, strict=True):
            # step_in_backward drops all but the gradients that the user holds too.
            theirs.grad = None if self.in_backward and ours.grad is None else gradient
        self.limit, self.is_stepping = None, False

    @precondition(at_rest)
    @rule(lr=st.sampled_from([0.0, 0.001, 0.01]))
    def set_lr(self, lr):
        for side in self.sides:
            side.optimizer.param_groups[0]["lr"] = lr

    @precondition(at_rest)
    @rule(index=indices, trains=st.booleans())
    def freeze(self, index, trains):
        for side in self.sides:
            side.params[index].requires_grad_(trains)

    # ---- Gradients ----

    def norm(self):
        gradients = [p.grad for p in self.theirs.params if p.grad is not None]
        return math.hypot(*(float(gradient.double().norm()) for gradient in gradients))

    @precondition(lambda self: not self.in_backward)
    @rule(limit=st.sampled_from([0.01, 1.0]), is_torchs=st.booleans())
    def clip(self, limit, is_torchs):
        norm = self.norm()
        if is_torchs:
            found, _ = (nn.utils.clip_grad_norm_(side.params, limit) for side in self.sides)
        elif norm == 0:
            return
        else:
            found = self.ours.optimizer.clip_grad_norm_(limit)
            limit = min(limit, self.limit[0] if self.limit else math.inf)
            self.limit = (limit, min(1, limit / (norm + 1e-6)))
        assert float(found) == pytest.approx(norm, rel=2e-3, abs=1e-6)

    @rule()
    def measure(self):
        if not self.limit:
            found = float(self.ours.optimizer.clip_grad_norm_(math.inf))
            assert found == pytest.approx(self.norm(), rel=2e-3, abs=1e-6)

    @precondition(at_rest)
    @rule(owner=st.sampled_from(["model", "optimizer"]), to_none=st.booleans())
    def zero_all(self, owner, to_none):
        for side in self.sides:
            getattr(side, owner).zero_grad(set_to_none=to_none)
        if owner == "optimizer" or to_none:
            self.limit = None

    @precondition(lambda self: at_rest(self) and not self.limit)
    @rule(index=indices, seed=st.none() | seeds, keeps=st.booleans())
    def assign_gradient(self, index, seed, keeps):
        for side in self.sides:
            param = side.params[index]
            param.grad = None if seed is None else noise(param.shape, seed).to(param.device) / 50
            if keeps and seed is not None:
                side.gradients[index] = param.grad

    @precondition(lambda self: at_rest(self) and not self.limit)
    @rule()
    def give_views_of_a_flat_buffer(self):
        for side in self.sides:
            sizes = [param.numel() for param in side.params]
            side.gradients[0] = torch.zeros(sum(sizes), device=side.params[0].device)
            for param, part in zip(side.params, side.gradients[0].split(sizes), strict=True):
                param.grad = part.view(param.shape)

    @precondition(lambda self: at_rest(self) and not self.limit)
    @rule(index=indices, edit=named(GRADIENT_EDITS), is_kept=st.booleans())
    def edit_gradient(self, index, edit, is_kept):
        try:
            for side in (self.ours, self.theirs):
                gradient = side.gradients.get(index) if is_kept else side.params[index].grad
                if gradient is not None:
                    GRADIENT_EDITS[edit](gradient)
        except RuntimeError as error:  # stepping in backward may have kept no values
            assert is_kept and self.in_backward and "is gone" in str(error)

    def keeps_gradients(self):
        is_small_model = self.setup.bucket_bytes is None and self.setup.route.transfer != "in_place"
        return is_small_model or not self.is_stepping

    @precondition(keeps_gradients)
    @rule(index=indices, read=named(GRADIENT_READS), is_kept=st.booleans())
    def read_gradient(self, index, read, is_kept):
        gradients = [
            s.gradients.get(index) if is_kept else s.params[index].grad for s in self.sides
        ]
        try:
            close(*(None if g is None else GRADIENT_READS[read](g) for g in gradients))
        except RuntimeError as error:  # stepping in backward may have kept no values
            assert is_kept and self.in_backward and "is gone" in str(error)

    @precondition(keeps_gradients)
    @rule(index=indices, detaches=st.booleans())
    def keep_gradient(self, index, detaches):
        for side in self.sides:
            if (gradient := side.params[index].grad) is not None:
                side.gradients[index] = gradient.detach() if detaches else gradient

    @precondition(lambda self: self.is_stepping)
    @rule(index=indices, edit=named(GRADIENT_EDITS))
    def edit_a_gradient_that_may_have_been_stepped(self, index, edit):
        if self.theirs.params[index].grad is None:
            return
        try:
            GRADIENT_EDITS[edit](self.ours.params[index].grad)
        except RuntimeError as error:
            assert "step_in_backward" in str(error)
        else:
            GRADIENT_EDITS[edit](self.theirs.params[index].grad)

    # ---- Weights ----

    @precondition(at_rest)
    @rule(index=indices, read=named(WEIGHT_READS))
    def read_weight(self, index, read):
        close(*(WEIGHT_READS[read](side.params[index]) for side in self.sides))

    @precondition(at_rest)
    @rule(index=indices, factor=factors, way=st.sampled_from(["no_grad", "data", "replace"]))
    def edit_weight(self, index, factor, way):
        for side in self.sides:
            param = side.params[index]
            if way == "replace":
                param.data = param.data * factor
            else:
                with torch.no_grad():
                    (param.data if way == "data" else param)[0].mul_(factor)

    @precondition(at_rest)
    @rule(index=indices)
    def keep_view(self, index):
        for side in self.sides:
            side.views[index] = side.params[index].detach()[1:]

    @precondition(lambda self: at_rest(self) and self.theirs.views)
    @rule(factor=st.none() | factors)
    def use_views(self, factor):
        for index, expected in self.theirs.views.items():
            close(self.ours.views[index], expected)
            for side in self.sides if factor else ():
                side.views[index][0].mul_(factor)

    @precondition(lambda self: at_rest(self) and self.setup.ema_decay)
    @rule()
    def visit_the_average(self):
        if self.in_backward:
            self.zero_all("optimizer", True)
        with self.ours.optimizer.averaged_weights():
            for ours, theirs in zip(self.ours.params, self.theirs.params, strict=True):
                average = self.ours.optimizer.state.get(ours, {}).get("ema", theirs)
                close(ours, theirs if average.isnan().any() else average)
        self.compare_all()

    @rule()
    def let_go(self):
        for side in self.sides:
            side.views, side.gradients, side.moments = {}, {}, {}

    # ---- State ----

    @precondition(at_rest)
    @rule()
    def compare_all(self):
        assert self.ours.steps() == self.theirs.steps()
        for ours, theirs in zip(self.ours.params, self.theirs.params, strict=True):
            close(ours, theirs)
            for key, value in self.theirs.optimizer.state.get(theirs, {}).items():
                close(self.ours.optimizer.state[ours][key], value)

    @precondition(at_rest)
    @rule(index=indices, way=st.sampled_from(["keep", "halve", "clone", "delete", "share"]))
    def touch_state(self, index, way):
        for side in self.sides:
            param, state = side.params[index], side.optimizer.state
            if not state.get(param):
                continue
            if way == "keep":
                if index in self.replaced:
                    continue  # offstep copies from such a tensor, and does not update it
                side.moments[index] = state[param]["exp_avg"]
            elif way == "halve":
                state[param]["exp_avg"].mul_(0.5)
            else:
                self.replaced.add(index)
                side.moments.pop(index, None)  # offstep's stays live, and torch's does not
                if way == "clone":
                    state[param] = {key: value.clone() for key, value in state[param].items()}
                elif way == "delete":
                    del state[param]
                else:
                    state[param]["exp_avg_sq"].share_memory_()

    @precondition(lambda self: at_rest(self) and self.theirs.moments)
    @rule()
    def read_kept_moments(self):
        for index, expected in self.theirs.moments.items():
            close(self.ours.moments[index], expected)

    @precondition(at_rest)
    @rule()
    def save(self):
        self.zero_all("optimizer", True)
        self.ours.optimizer.save(self.folder)
        self.replaced.clear()
        for side in self.sides:
            side.saved = copy.deepcopy((side.model.state_dict(), side.optimizer.state_dict()))

    @precondition(lambda self: at_rest(self) and self.theirs.saved)
    @rule(from_disk=st.booleans(), swaps=st.booleans())
    def load(self, from_disk, swaps):
        for side in self.sides:
            side.moments = {}
            torch.__future__.set_swap_module_params_on_conversion(
                swaps and self.can_swap and not side.views
            )
            try:
                side.model.load_state_dict(side.saved[0])
            finally:
                torch.__future__.set_swap_module_params_on_conversion(False)
            if from_disk and side is self.ours:
                side.optimizer.load(self.folder)
            else:
                side.optimizer.load_state_dict(copy.deepcopy(side.saved[1]))

    # ---- Ctrl-C. The stand-in that makes steps late would not survive one. ----

    @precondition(lambda self: self.can_run_backward() and not self.setup.is_late)
    @rule(seed=seeds, count=st.integers(0, 1500))
    def interrupt_backward(self, seed, count):
        self.zero_all("optimizer", True)
        before, self.can_swap = self.theirs.steps(), False
        self.theirs.model(seed).backward()
        interrupted(count, self.ours.model(seed).backward)
        if self.in_backward:  # each tensor has been stepped once, or not at all
            self.ours.optimizer.step()
            for param, old, new in zip(self.theirs.params, before, self.ours.steps(), strict=True):
                param.grad = param.grad if new > old else None
            self.theirs.optimizer.step()
        self.zero_all("model", True)

    @precondition(lambda self: not self.setup.is_late)
    @rule(count=st.integers(0, 1500))
    def interrupt_step(self, count):
        before = self.theirs.steps()
        interrupted(count, self.ours.optimizer.step)
        is_open = self.ours.optimizer._session.gradients.has_open_step()
        if self.in_backward and (is_open or self.ours.steps() == before):
            self.ours.optimizer.step()
        if self.ours.steps() != before:
            self.step_torch()
        self.is_stepping = False
        self.zero_all("optimizer", True)

    @precondition(lambda self: at_rest(self) and self.theirs.saved and not self.setup.is_late)
    @rule(count=st.integers(0, 2500))
    def interrupt_load(self, count):
        """The state is the old or the new, and the hyperparameters tell which."""
        saved = copy.deepcopy(self.ours.saved[1])
        saved["param_groups"][0]["name"] = name = object.__repr__(saved)
        self.ours.optimizer.param_groups[0].pop("name", None)
        for side in self.sides:
            side.moments = {}
        interrupted(count, lambda: self.ours.optimizer.load_state_dict(saved))
        if self.ours.optimizer.param_groups[0].get("name") == name:
            self.theirs.optimizer.load_state_dict(copy.deepcopy(self.theirs.saved[1]))
