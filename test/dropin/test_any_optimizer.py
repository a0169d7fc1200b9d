"""attach() and the launcher on optimizers other than torch.optim.AdamW."""

import functools

import pytest
import torch
from accelerate import Accelerator

import offstep
from classes import assert_same_result, copies_of, params_on
from plain import Plain, quiet_trainer
from ranks import on_ranks
from support import run
from test_launcher import said
from test_other_libraries import LIBRARIES
from test_programs import folder, launch  # noqa: F401
from test_transformers import matches_torch_across_a_resume, trainer_for
from tiny import ONE, ONE_GPU, TWO, case, every_way, on_one


@every_way
def test_the_trainer_matches_its_own_adafactor_across_a_resume(world, options, tmp_path):
    make = functools.partial(trainer_for, optim="adafactor")
    trainer = matches_torch_across_a_resume(make, tmp_path, offstep.Offloaded, **options)
    assert not any(
        x.is_cuda
        for entry in trainer.optimizer.state.values()
        for x in entry.values()
        if torch.is_tensor(x)
    )


@on_ranks(case(ONE_GPU), case(TWO))
def test_lightning_matches_its_own_class_across_a_resume(world, tmp_path):
    expected, resumed = Plain(torch.optim.Adagrad), Plain(torch.optim.Adagrad)
    quiet_trainer(world, 4).fit(expected)
    trainer = offstep.attach(quiet_trainer(world, 2), shard=True)
    trainer.fit(Plain(torch.optim.Adagrad))
    assert isinstance(trainer.optimizers[0], offstep.Offloaded)
    trainer.save_checkpoint(file := tmp_path / "saved.ckpt")
    offstep.attach(quiet_trainer(world, 4), shard=True).fit(resumed, ckpt_path=file)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())


@on_ranks(case(ONE), case(ONE_GPU))
def test_an_optimizer_that_has_stepped_keeps_its_state_and_its_scheduler(world):
    for kind in (torch.optim.NAdam, torch.optim.Adam):
        params = params_on(world.device)
        pairs = [(kind(x, lr=0.1, weight_decay=0.1), x) for x in (params, copies_of(params))]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(x, 0.5) for x, _ in pairs]
        for step in range(4):
            if step == 2:
                offstep.attach(Accelerator(cpu=world.device == "cpu")).prepare(pairs[0][0])
            for (optimizer, some), scheduler in zip(pairs, schedulers, strict=True):
                run(optimizer, some, [step])
                scheduler.step()
        assert isinstance(pairs[0][0], offstep.Offloaded)
        assert_same_result(pairs[0][0], pairs[1][0])


@on_one
def test_attach_refuses_a_class_that_cannot_be_offloaded_and_leaves_it_whole(world):
    optimizer = torch.optim.LBFGS(params_on("cpu"))
    with pytest.raises(ValueError, match="LBFGS needs all its tensors"):
        offstep.attach(Accelerator(cpu=True)).prepare(optimizer)
    assert type(optimizer) is torch.optim.LBFGS
    assert "optimizer_class" not in optimizer.param_groups[0]


SCRIPT = """
import torch, bitsandbytes, prodigyopt
from torch.optim import LBFGS, RMSprop

class Mine(RMSprop):
    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.defaults["momentum"] = self.param_groups[0]["momentum"] = 0.5

low_bit = bitsandbytes.optim
for make in (Mine, low_bit.AdamW8bit, low_bit.AdamW, prodigyopt.Prodigy, LBFGS):
    weight = torch.ones(5000, requires_grad=True)
    optimizer = make([weight])
    for _ in range(3):
        optimizer.zero_grad()
        (loss := weight.square().sum()).backward()
        optimizer.step(lambda: loss)
    moment = optimizer.state[weight].get("exp_avg")
    print(type(optimizer).__name__, type(moment).__name__, round(weight.mean().item(), 4))
"""


def test_the_launcher_takes_over_what_it_can_and_says_why_it_leaves_the_rest(folder):  # noqa: F811
    (folder / "many.py").write_text(SCRIPT)
    own, done = (
        launch(folder, *x, "many.py", PYTHONPATH=LIBRARIES) for x in ([], ["--any-optimizer"])
    )
    assert own.returncode == done.returncode == 0, own.stderr + done.stderr
    rows, expected = ([line.split() for line in x.stdout.splitlines()] for x in (done, own))
    assert [row[0] for row in rows] == ["Offloaded", "AdamW", "AdamW", "Prodigy", "LBFGS"]
    assert [row[1] for row in rows[1:3]] == ["Int8Moment", "Tensor"]
    assert [float(row[2]) for row in rows] == pytest.approx(
        [float(x[2]) for x in expected], abs=2e-4
    )
    lines = "\n".join(said(done))
    assert "took over __main__.Mine for 5,000 parameters" in lines
    assert "Prodigy needs all its tensors" in lines and "left torch.optim.LBFGS alone" in lines


def test_a_class_that_is_left_alone_does_not_lose_its_clipping_in_silence(folder):  # noqa: F811
    (folder / "lbfgs.py").write_text("import torch; torch.optim.LBFGS([torch.ones(1)])")
    done = launch(folder, "--any-optimizer", "--max-grad-norm=1", "lbfgs.py")
    assert done.returncode and "would train without max_grad_norm" in done.stderr


UNUSUAL = """
import torch

class Grouped(torch.optim.SGD):
    def __init__(self, groups):
        assert all("is_fast" in group for group in groups)
        super().__init__(groups, lr=0.25)
        self.scale = 1

    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.data -= self.scale * group["lr"] * param.grad

class Decaying(torch.optim.SGD):
    def zero_grad(self): ...

weight = torch.ones(1, requires_grad=True)
optimizer = Grouped([{"params": [weight], "is_fast": True}])
optimizer.scale = 2
weight.sum().backward()
optimizer.step()
print(type(optimizer).__name__, weight.item(), type(Decaying([weight])).__name__)
"""


def test_a_class_keeps_its_groups_and_attributes_or_is_left_alone(folder):  # noqa: F811
    (folder / "unusual.py").write_text(UNUSUAL)
    done = launch(folder, "--any-optimizer", "unusual.py")
    assert done.stdout.split() == ["Offloaded", "0.5", "Decaying"], done.stderr
    assert "Decaying has a zero_grad() of its own" in done.stderr


def test_an_optimizer_beside_adamw_is_not_left_in_silence(folder):  # noqa: F811
    script = "import torch; [x([torch.ones(1)]) for x in (torch.optim.AdamW, torch.optim.SGD)]"
    (folder / "two.py").write_text(script)
    assert "SGD alone, which --any-optimizer takes over" in launch(folder, "two.py").stderr
    assert "alone" not in launch(folder, "--any-optimizer", "two.py").stderr
