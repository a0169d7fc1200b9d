"""Each framework tells step_in_backward which backward is the last, and what its limit is."""

import contextlib

import pytest
import torch
from accelerate import Accelerator

import offstep
import test_accelerate
import test_lightning
import test_transformers
from ranks import on_ranks
from tiny import ONE, ONE_GPU, assert_same_run, case, examples, llama, on_one, on_two_gpus

RUNNING = {"step_in_backward": True, "clipping": "running"}
on_each_device = on_ranks(case(ONE), case(ONE_GPU))


def with_trainer(world, options, folder, resumes=False, limit=0.3, **changes):
    trainer = test_transformers.trainer_for(folder, max_grad_norm=limit, **changes)
    if options is not None:
        offstep.attach(trainer, **options)
    checkpoint = str(folder / "checkpoint-3") if resumes else None
    return test_transformers.log_of(trainer, resume_from_checkpoint=checkpoint)[3 * resumes :]


def with_accelerate(world, options, folder, resumes=False, limit=0.3):
    return test_accelerate.run(options, folder, resumes, limit=limit or torch.inf)


def with_lightning(world, options, folder, resumes=False, limit=0.3):
    checkpoint = folder / "epoch=0.ckpt" if resumes else None
    return test_lightning.run(world, options, folder, checkpoint, gradient_clip_val=limit)


every_framework = pytest.mark.parametrize("run", [with_trainer, with_accelerate, with_lightning])


@on_each_device
@every_framework
def test_accumulation_matches_torch(world, run, tmp_path):
    options = {"step_in_backward": True, "overlap_forward": True, "transfer": world.transfer}
    assert_same_run(*(run(world, x, tmp_path, limit=0) for x in (options, None)))


@on_each_device
@every_framework
def test_running_clipping_takes_the_frameworks_limit_across_a_resume(world, run, tmp_path):
    exact = run(world, None, tmp_path / "torch")
    expected = run(world, RUNNING | {"max_grad_norm": 0.3}, tmp_path / "own", limit=1000)
    found = run(world, RUNNING, tmp_path)
    assert found == expected != run(world, RUNNING, tmp_path / "unclipped", limit=1000)
    torch.testing.assert_close(found[:2], exact[:2], rtol=2e-4, atol=0)  # the first step is exact
    torch.testing.assert_close(found, exact, rtol=0.1, atol=0)
    assert run(world, RUNNING, tmp_path, resumes=True) == found[3:]


@on_one
@every_framework
def test_exact_clipping_is_refused_and_the_message_names_running(world, run, tmp_path):
    with pytest.raises((ValueError, RuntimeError), match='clipping="running"'):
        run(world, {"step_in_backward": True}, tmp_path)


@on_one
def test_an_epoch_that_ends_between_micro_batches_matches_torch(world, tmp_path):
    for run in (
        lambda x: with_trainer(world, x, tmp_path, limit=0, gradient_accumulation_steps=5),
        lambda x: test_lightning.run(
            world, x, tmp_path, gradient_clip_val=0, limit_train_batches=5
        ),
    ):
        assert_same_run(run({"step_in_backward": True}), run(None))


@on_one
def test_accelerates_no_sync_accumulates(world):
    def train(options):
        accelerator, model = offstep.attach(Accelerator(cpu=True), **options), llama()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for count, batch in enumerate(torch.utils.data.DataLoader(examples(8), batch_size=2)):
            with contextlib.nullcontext() if count == 3 else accelerator.no_sync(model):
                model(**batch).loss.backward()
        optimizer.step()
        return model.state_dict()

    found, expected = map(train, [{"step_in_backward": True}, {"offload_gradients": True}])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_one
def test_lightning_cannot_clip_by_value(world, tmp_path):
    with pytest.raises(ValueError, match="gradient_clip_algorithm"):
        test_lightning.run(world, RUNNING, tmp_path, gradient_clip_algorithm="value")


@on_two_gpus
def test_accumulation_under_fsdp2_matches_torch(world, tmp_path):
    found, expected = (
        test_accelerate.run(options, tmp_path, fsdp=True, limit=torch.inf)
        for options in ({"step_in_backward": True}, None)
    )
    assert_same_run(found, expected)
    with pytest.raises(ValueError, match="one process only"):
        test_accelerate.run(RUNNING, tmp_path, fsdp=True)
