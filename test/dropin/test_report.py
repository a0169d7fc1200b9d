"""What offstep says when it takes over, its verdict, and its figures in the trainers' logs."""

import contextlib
import gc
import io
import os
import re

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker

import offstep
from gpus import SIMULATED, simulating
from offstep._dropin.advice import Setup, verdict
from plain import Plain, quiet_trainer
from test_transformers import trainer_for
from tiny import on_one, on_one_gpu, on_two

only_simulated = pytest.mark.skipif(not SIMULATED, reason="needs a link whose speed can be set")


def layers(count=4, width=256, dtype=torch.float32):
    made = (torch.nn.Linear(width, width, bias=False, dtype=dtype) for _ in range(count))
    return torch.nn.Sequential(*made)


def train(model, optimizer, steps, sleep_seconds=0, autocasts=False):
    weight = next(model.parameters())
    for _ in range(steps):
        if sleep_seconds:
            torch.cuda._sleep(int(sleep_seconds * 1e9))
        with torch.autocast(weight.device.type, torch.bfloat16, autocasts):
            loss = model(torch.ones(1, weight.shape[-1]).to(weight)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def said_by(function):
    """Ranks run in other processes, where pytest captures nothing."""
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        function()
        gc.collect()
    return stream.getvalue().splitlines()


@on_one_gpu
def test_the_line_has_the_type_after_a_cast_and_the_memory_that_torch_would_have_taken(world):
    def peak_of(make):
        model = layers(32).cuda()
        optimizer = make(model.parameters())
        model.bfloat16()
        train(model, optimizer, 1)
        torch.cuda.reset_peak_memory_stats()
        train(model, optimizer, 1)
        peaks.append(torch.cuda.max_memory_allocated())

    peaks = []
    said_by(lambda: peak_of(lambda x: torch.optim.AdamW(x, fused=True)))
    offstep.install(offload_gradients=True, bucket_bytes=1 << 17)
    line = said_by(lambda: peak_of(torch.optim.AdamW))[0]
    assert "2,097,152 parameters in bf16, with" in line and "Mode: offload_gradients." in line
    host, saved = map(float, re.findall(r": ([\d.]+) MB", line))
    assert host >= 8 * 2.09
    assert saved * 1e6 == pytest.approx(peaks[0] - peaks[1], rel=0.1), (line, peaks)


@on_one
@pytest.mark.parametrize(
    ("dtype", "autocasts", "trained", "advice"),
    [
        (torch.float32, True, 4, "halve the host memory"),
        (torch.float32, True, 1, "its frozen weights"),
        (torch.float32, False, 4, None),
        (torch.bfloat16, True, 1, None),  # with fp32 adapters, as PEFT makes them
    ],
)
def test_fp32_weights_under_autocast_get_the_advice_that_fits(
    world, dtype, autocasts, trained, advice
):
    offstep.install()
    model = layers(dtype=dtype).requires_grad_(False)
    model[:trained].float().requires_grad_()
    optimizer = torch.optim.AdamW(model[:trained].parameters())
    said = said_by(lambda: train(model, optimizer, 6, autocasts=autocasts))
    assert [advice in line for line in said if "advice" in line] == [True] * bool(advice)


@only_simulated
@on_one_gpu
@pytest.mark.parametrize("bound", ["cores", "link", "none", "paged link"])
def test_the_verdict_names_the_bound_once(world, bound):
    os.environ["OFFSTEP_SIMD"] = "baseline"  # with int8, the most arithmetic for each byte
    # The engine times a piece of each bucket, and with many, a few that are disturbed do not count.
    slow = {"moments": "int8", "threads": 1, "bucket_bytes": 1 << 20} if bound == "cores" else {}
    offstep.install(**slow, page=bound == "paged link")
    model = layers(
        32 if bound == "paged link" else 8, 1024 if bound == "cores" else 128, torch.bfloat16
    )
    if bound == "paged link":
        model[1:].requires_grad_(False)
        model[0] = torch.nn.LayerNorm(128, dtype=torch.bfloat16)
    trained = [x for x in model.cuda().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, amsgrad=True)
    with simulating(link_gbps=0.004 * ("link" in bound), delay_us=0):
        said = said_by(lambda: train(model, optimizer, 7, 1.5 * (bound == "none")))
    (line,) = (x for x in said if "verdict" in x)
    assert f"(bound: {bound.split()[-1]})" in line, line
    share = int(re.search(r"(\d+)%", line)[1])
    assert share <= 2 if bound == "none" else share > (40 if "link" in bound else 2)


@pytest.mark.parametrize(
    ("setup", "share", "bound", "change"),
    [
        ({}, 0.3, "link", "add --offload-gradients --overlap-forward"),
        ({"offloads": True}, 0.2, "link", "add --overlap-forward"),
        ({"overlaps": True}, 0.2, "cores", "leave any clipping to --max-grad-norm"),
        ({"overlaps": True, "in_framework": True}, 0.2, "cores", "--clipping running, which clips"),
        ({"overlaps": True, "scales_loss": True}, 0.2, "cores", "more cores"),
        ({"threads": 1, "cores": 16}, 0.8, "cores", "--threads 16"),
        ({"wastes_fp32": True}, 0.8, "host_memory", "in bf16"),
        ({"slices": True, "ranks": 2}, 0.5, "host_memory", "--moments int8"),
        ({"ranks": 8}, 0.5, "host_memory", "--shard"),
        ({"slices": True, "ranks": 2}, 0.5, "collectives", "more tokens"),
        ({}, 0.03, "link", "(bound: link). There is little to gain"),
        ({"on_gpu": False}, 0.5, "cores", "more cores"),
        ({"has_flags": False}, 0.3, "link", "add offload_gradients=True, overlap_forward=True"),
    ],
)
def test_the_verdict_has_the_change_that_saves_most(setup, share, bound, change):
    assert change in verdict(Setup(**{"has_flags": True} | setup), share, 1, bound)


def assert_have_figures(rows):
    assert all(0 <= row["offstep/waited_share"] <= 1 for row in rows)
    assert any(row["offstep/waited_seconds"] > 0 for row in rows)


@on_one
def test_the_figures_reach_each_frameworks_log(world, tmp_path):
    trainer = offstep.attach(trainer_for(tmp_path))
    said = said_by(trainer.train)
    assert [line.split()[1] for line in said if "offstep:" in line] == ["took", "verdict:"]
    assert_have_figures(trainer.state.log_history[1:6])

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def store_init_configuration(self, values):
            pass

        def log(self, values, step=None):
            rows.append(values)

    rows, model = [], layers()
    accelerator = offstep.attach(Accelerator(cpu=True, log_with=Tracker()))
    accelerator.init_trackers("run")
    train(*accelerator.prepare(model, torch.optim.AdamW(model.parameters())), 20)
    accelerator.log({"loss": 1})
    assert_have_figures(rows)

    trainer = offstep.attach(quiet_trainer(world, 4, log_every_n_steps=2))
    trainer.logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    trainer.fit(Plain())
    (table,) = tmp_path.glob("lightning_logs/*/metrics.csv")
    assert "offstep/waited_share" in table.read_text().splitlines()[0]


@on_one
def test_a_short_run_gets_its_verdict_when_the_optimizer_goes(world):
    offstep.install()
    said = said_by(lambda: train(model := layers(), torch.optim.AdamW(model.parameters()), 3))
    assert [line.split()[1] for line in said] == ["took", "verdict:"]


@on_one
@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [(torch.float64, {}, "torch.float64"), (torch.float32, {"differentiable": True}, "different")],
)
def test_an_adamw_that_cannot_be_taken_over_is_torchs_own(world, dtype, options, reason):
    torchs, made = torch.optim.AdamW, []
    offstep.install(offload_gradients=True)
    groups = [{"params": layers(dtype=dtype).parameters()}]
    (line,) = said_by(lambda: made.append(torch.optim.AdamW(iter(groups), 0.5, **options)))
    assert "alone" in line and reason in line
    assert type(made[0]) is torchs and made[0].defaults["lr"] == 0.5
    assert isinstance(made[0], torch.optim.AdamW) and not isinstance(made[0], offstep.AdamW)
    assert line.endswith("It runs without offload_gradients")
    assert type(Accelerator(cpu=True).prepare(made[0]).optimizer) is torchs


@on_two
@pytest.mark.parametrize("option", ["shard", "max_grad_norm", "skip_nonfinite"])
def test_an_adamw_is_not_left_alone_if_the_result_depends_on_an_option(world, option):
    offstep.install(**{option: True})
    model = layers(dtype=torch.float64).to(world.device)
    with pytest.raises(ValueError, match=f"float64.* without {option}"):
        torch.optim.AdamW(model.parameters())
    if option == "shard":
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        assert not isinstance(torch.optim.AdamW(ddp.parameters()), offstep.AdamW)


@on_one
def test_optimizers_that_train_together_get_one_verdict_after_five_real_steps(world):
    offstep.install()

    class Subclass(torch.optim.AdamW):
        def step(self):
            return super().step()

    models = [layers(), layers()]
    optimizers = [Subclass(models[0].parameters()), torch.optim.AdamW(models[1].parameters())]
    verdicts = []
    for _ in range(7):
        said = said_by(lambda: list(map(train, models, optimizers, [1, 1])))
        verdicts.append(sum("verdict" in line for line in said))
    assert verdicts == [0, 0, 0, 0, 1, 0, 0]


@on_one
def test_attach_sees_the_frameworks_autocast_and_compiles_nothing_again(world):
    graphs, accelerator = [], offstep.attach(Accelerator(cpu=True, mixed_precision="bf16"))
    model = layers()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    model[0].compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert sum("advice" in line for line in said_by(lambda: train(model, optimizer, 3))) == 1
    assert len(graphs) == 1 and not torch.nn.modules.module._global_forward_pre_hooks


@on_one_gpu
def test_fsdp1_is_left_alone_and_an_earlier_optimizer_is_given_back(world):
    torchs, model = torch.optim.AdamW, layers().cuda()
    offstep.install(offload_gradients=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    module = Plain()
    trainer = lightning.Trainer(strategy="fsdp", devices=1, max_steps=2, barebones=True)
    (line,) = (x for x in said_by(lambda: trainer.fit(module)) if "offstep" in x)
    assert line == (
        "offstep: left the trainer alone, because FSDPStrategy is not supported. "
        "It runs without offload_gradients"
    )
    train(model, optimizer, 1)
    scheduler.step()
    assert type(optimizer) is torchs is type(trainer.optimizers[0])
    assert optimizer.state[model[0].weight]["exp_avg"].is_cuda
