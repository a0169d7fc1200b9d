"""The frameworks and the launcher take a paged model."""

import lightning
import pytest
import torch
from accelerate import Accelerator

import offstep
from gpus import needs_gpus
from ranks import on_ranks
from test_launcher import launch, said
from test_lightning import Module
from test_transformers import log_of, trainer_for
from tiny import ONE, ONE_GPU, assert_same_run, case, examples, llama

on_each_device = on_ranks(case(ONE), case(ONE_GPU))


def wide(world, pages, **options):
    model = llama(128, 256)
    if pages:
        offstep.page(model, world.device, **options)
    return model


def is_paged(model):
    return "paged" in repr(next(model.parameters()))


@on_each_device
@pytest.mark.parametrize("attaches", [True, False])
def test_transformers_trains_evaluates_and_resumes(world, attaches, tmp_path):
    def make(pages, folder):
        model = wide(world, pages, activations=True)
        trainer = trainer_for(tmp_path / folder, model, gradient_checkpointing=True)
        return offstep.attach(trainer) if pages and attaches else trainer

    expected = log_of(make(False, "torch"))
    assert_same_run(log_of(trainer := make(True, "paged")), expected)
    assert trainer.evaluate(examples(4))["eval_loss"] < expected[0][0]
    checkpoint = str(tmp_path / "paged/checkpoint-3")
    assert_same_run(log_of(make(True, "again"), resume_from_checkpoint=checkpoint), expected)
    assert is_paged(trainer.model)


@on_ranks(case(ONE))
def test_the_trainer_is_kept_from_data_parallel(world, tmp_path):
    trainer = offstep.attach(trainer_for(tmp_path, wide(world, True)))
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        trainer.create_optimizer()


@on_each_device
def test_accelerate_trains_in_mixed_precision_and_resumes(world, tmp_path):
    def run(pages, resumes=False):
        accelerator = Accelerator(cpu=world.device == "cpu", mixed_precision="bf16")
        offstep.attach(accelerator, offload_gradients=True)
        model = wide(world, pages)
        loader = torch.utils.data.DataLoader(examples(8), batch_size=2)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.AdamW(model.parameters()), loader
        )
        if resumes:
            accelerator.load_state(tmp_path)
        losses = []
        for batch in list(loader)[2 * resumes :]:
            accelerator.backward(loss := model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if len(losses) == 2 and not resumes:
                accelerator.save_state(tmp_path)
        assert is_paged(accelerator.unwrap_model(model, keep_fp32_wrapper=False)) == pages
        return losses

    expected = run(False)
    assert run(True) == expected
    assert run(True, resumes=True) == expected[2:]


@on_each_device
@pytest.mark.parametrize("part", ["module", "model"])
def test_lightning_fits_twice_and_resumes(world, part, tmp_path):
    def run(pages):
        module = Module()
        module.model, sizes = llama(128, 256), []
        pager = pages and offstep.page(module if part == "module" else module.model, world.device)
        module.on_train_end = lambda: sizes.append(pages and pager.stats()["host_bytes"])
        for epochs, checkpoint in [(1, None), (2, tmp_path / "first.ckpt")]:
            trainer = lightning.Trainer(
                accelerator=world.device,
                devices=1,
                max_epochs=epochs,
                gradient_clip_val=0.3,
                barebones=True,
            )
            loader = torch.utils.data.DataLoader(examples(6), batch_size=2)
            offstep.attach(trainer).fit(module, loader, ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "first.ckpt")
        assert all(sizes) == pages
        return module.rows

    assert_same_run(run(True), run(False))


SCRIPT = """
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters())
    model.to("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)
    for _ in range(2):
        loss = model(model[0].bias.new_ones(256, 256)).float().square().sum()
        held = torch.cuda.memory_allocated() if loss.is_cuda else 0
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(loss.item(), held)
"""


@pytest.mark.parametrize(
    "flags", [pytest.param(["--page", "--page-activations"], marks=needs_gpus())]
)
def test_the_launcher_pages_what_the_script_moves_to_the_gpu(flags, tmp_path):
    runs = [
        launch(tmp_path, flag, "my project/train.py", script=SCRIPT)
        for flag in ["--offload-gradients", *flags]
    ]
    losses, held = zip(*(map(float, done.stdout.split()) for done in runs), strict=True)
    assert len(set(losses)) == 1
    assert held[0] - held[1] > 1 << 20 < held[1] - held[2]
    assert "offstep: paging the weights of Sequential, which has 1,052,672 parameters" in said(
        runs[1]
    )


def test_the_launcher_warns_if_it_paged_nothing_and_attach_cannot_page(tmp_path):
    done = launch(tmp_path, "--page", "my project/train.py")
    assert "paged nothing" in said(done)[-1]
    with pytest.raises(ValueError, match=r"offstep\.page\(model\) before"):
        offstep.attach(object(), page=True)
