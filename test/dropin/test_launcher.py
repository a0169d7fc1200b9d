"""python -m offstep, and offstep.install()."""

import re
import sys
import textwrap

import pytest
import torch

import offstep
from commands import attempt
from ranks import Net, Whole, batch
from test_transformers import log_of, trainer_for
from tiny import assert_same_run, on_one, on_two

SCRIPT = """
    import os, sys, torch
    from torch.optim import AdamW
    from sibling import SIZE

    model = torch.nn.Linear(SIZE, 1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = AdamW(model.parameters(), 0.5)
    model(torch.ones(SIZE)).backward()
    optimizer.step()
    stats = optimizer.stats()
    sharded = stats["collectives"] > 0
    sys.stdout.write(f"{__name__} {sys.argv[1:]} {stats['bytes_to_host']} {sharded}\\n")
"""


def launch(folder, *words, script=SCRIPT, launcher=()):
    (folder / "my project").mkdir(exist_ok=True)
    (folder / "my project/sibling.py").write_text("SIZE = 1500")
    (folder / "my project/train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, *launcher, "-m", "offstep", *words]
    return attempt(*command, cwd=folder, GLOO_SOCKET_IFNAME="lo")


def said(done):
    return [line for line in done.stderr.splitlines() if line.startswith("offstep:")]


def test_a_script_runs_unedited_with_its_arguments_and_exit_code(tmp_path):
    words = ["--transfer", "stream", "--seed=3", "my project/train.py", "--seed", "-m", "--", "a b"]
    done = launch(tmp_path, *words, script=SCRIPT + "    sys.exit(7)")
    assert (done.returncode, done.stdout) == (
        7,
        "__main__ ['--seed', '-m', '--', 'a b'] 12008 False\n",
    )
    assert re.fullmatch(
        "offstep: took over torch.optim.AdamW for 1,501 parameters in fp32, with transfer=stream, "
        r"seed=3. Mode: default. Host memory: [\d.]+ .B. GPU memory saved: none, as no GPU is used",
        *said(done),
    )


def test_a_module_runs_and_is_warned_that_nothing_was_taken(tmp_path):
    (tmp_path / "data.json").write_text("[1]")
    done = launch(tmp_path, "--master-weights", "-m", "json.tool", "--compact", "data.json")
    assert (done.returncode, done.stdout) == (0, "[1]\n")
    assert re.fullmatch("offstep: warning: took over nothing.*", *said(done))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a script"),
        (["absent.py"], "no file absent.py"),
        (["absent", "sft"], "no program of that name on the PATH"),
        (["--bucket-bytes", "4XB", "."], "invalid size value: '4XB'"),
        (["-m", "absent.train"], "no module absent.train"),
        (["--moments", "fp8", "."], "moments must be one of"),
        (["--threads", "99999", "."], "threads must be from 1"),
        (["--offload", "."], "unrecognized arguments: --offload"),
    ],
)
def test_a_mistake_on_the_command_line_is_one_line(words, message, capsys, monkeypatch):
    from offstep.__main__ import main

    monkeypatch.setattr(sys, "argv", ["offstep", *words])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("typed", "size"),
    [("4096", 4096), ("24GB", 24e9), ("24 GiB", 24 << 30), ("24g", 24e9), ("1.5 mb", 1.5e6)],
)
def test_sizes_read_as_people_type_them(typed, size):
    from offstep.__main__ import _parser, _split

    for words in ([typed], typed.split()):
        own, rest = _split(_parser(), ["--gpu-gradient-bytes", *words, "train.py"])
        assert (_parser().parse_args(own).gpu_gradient_bytes, rest) == (size, ["train.py"])


def test_under_torchrun_a_ddp_script_is_sharded_and_only_a_slices_state_dict_raises(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    saving = SCRIPT + "    opt_model = model\n    opt_model.state_dict()"
    done = launch(tmp_path, "--shard", "my project/train.py", script=saving, launcher=torchrun)
    assert done.stdout == "__main__ [] 0 True\n" * 2, done.stderr
    assert len(said(done)) == 1
    saving = SCRIPT + "    optimizer.state_dict()"
    done = launch(tmp_path, "--shard", "my project/train.py", script=saving, launcher=torchrun)
    assert done.returncode != 0
    assert "holds only a slice of the state" in done.stderr


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_ranks_that_lightning_starts_are_taken_over_too(strategy, tmp_path):
    script = f"""
        import sys, lightning, torch

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(3, 1)

            def training_step(self, batch):
                return self.layer(batch).sum()

            def on_train_end(self):
                sys.stdout.write(f"{{self.optimizers().stats()['collectives'] > 0}}\\n")

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        if __name__ == "__main__":
            trainer = lightning.Trainer(
                accelerator="cpu", devices=2, strategy="{strategy}", max_steps=2, barebones=True
            )
            trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 3)))
    """
    done = launch(tmp_path, "--shard", "my project/train.py", script=script)
    assert (done.returncode, done.stdout) == (0, "True\nTrue\n"), done.stderr
    assert "took over nothing" not in done.stderr


@on_two
@pytest.mark.parametrize("wraps", ["nothing", "ddp", "a function"])
def test_install_shards_a_plain_loop_and_its_own_clipping_is_right(world, wraps):
    reference = Whole(world)
    offstep.install(shard=True)
    model = Net(seed=world.rank * (wraps == "ddp"))
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-5)
    call = torch.nn.parallel.DistributedDataParallel(model) if wraps == "ddp" else model
    if wraps == "a function":
        call = torch.compile(lambda x: model(x), backend="eager")
    for step in range(2):
        call(batch(step, world.rank)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert norm.item() == reference.step(step, max_norm=0.5)
    reference.check(optimizer)
    assert optimizer.state[model.layers[2].weight]["exp_avg"].numel() < 0.51 * 211 * 301


@on_two
def test_install_attaches_to_a_trainer(world, tmp_path):
    expected = log_of(trainer_for(tmp_path / "torch"))
    offstep.install(shard=True)
    trainer = trainer_for(tmp_path)
    assert_same_run(log_of(trainer), expected)
    assert trainer.model_wrapped is trainer.model
    assert len(list(tmp_path.glob("checkpoint-6/optimizer-offstep/*.safetensors"))) == 2


@on_one
def test_install_leaves_other_optimizers_alone(world, tmp_path):
    expected = log_of(trainer_for(tmp_path, optim="sgd"))
    offstep.install(offload_gradients=True)
    assert (
        log_of(
            trainer_for(tmp_path, optim="sgd"),
            resume_from_checkpoint=str(tmp_path / "checkpoint-3"),
        )
        == expected
    )
