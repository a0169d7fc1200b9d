"""Checkpoint files that a plugin writes later, and the optimizer folders that they name."""

import copy
import gzip
import io
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO

import offstep
from plain import Plain, quiet_trainer
from ranks import on_ranks
from tiny import ONE, ONE_GPU, TWO, case, on_one


class Later(TorchCheckpointIO):
    """Writes only when it is told to, and copies no tensor."""

    keep = staticmethod(copy.copy)

    def __init__(self):
        self.queue = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.queue.append((self.keep(checkpoint), path))

    def store(self, kept, path):
        torch.save(kept, path)

    def write(self, index=0):
        self.store(*self.queue.pop(index))

    def teardown(self):
        while self.queue:
            self.write()


class Packed(Later):
    """Lets go of the checkpoint at once, and has a format of its own."""

    def keep(self, checkpoint):
        torch.save(checkpoint, buffer := io.BytesIO())
        return gzip.compress(buffer.getvalue())

    def store(self, kept, path):
        Path(path).write_bytes(kept)

    def load_checkpoint(self, path, *_, **__):
        return torch.load(io.BytesIO(gzip.decompress(Path(path).read_bytes())))


def folders_in(root):
    return {path.name for path in root.glob("*.offstep/*")}


def named_in(root, plugin):
    files = filter(Path.exists, root.glob("*.ckpt"))
    return {plugin.load_checkpoint(file)["offstep_folder"] for file in files}


@on_ranks(case(ONE), case(TWO))
@pytest.mark.parametrize("kind", [Later, Packed])
@pytest.mark.parametrize(("last", "kept"), [(True, 0), (True, 1), ("link", 1)])
def test_every_file_has_its_folder_however_late_it_is_written(world, kind, last, kept, tmp_path):
    plugin = kind()

    def after_batch(trainer):
        while trainer.global_step % 4 == 0 and len(plugin.queue) > 2:
            plugin.write()
            assert named_in(tmp_path, plugin) <= folders_in(tmp_path)
        if trainer.is_global_zero:  # a file that is removed before its write stays, as in torch
            assert len(folders_in(tmp_path) - named_in(tmp_path, plugin)) <= 12

    for steps, resume in [(18, None), (24, tmp_path / "last.ckpt")]:
        saver = ModelCheckpoint(
            tmp_path,
            save_last=last,
            save_top_k=kept,
            every_n_train_steps=1,
            enable_version_counter=False,
        )
        trainer = quiet_trainer(world, steps, plugins=[plugin], callbacks=[saver])
        offstep.attach(trainer, shard=True).fit(Plain(after_batch=after_batch), ckpt_path=resume)
        if trainer.is_global_zero:
            assert named_in(tmp_path, plugin) == folders_in(tmp_path)
        torch.distributed.barrier()


@on_ranks(case(ONE), case(ONE_GPU))
def test_a_late_write_out_of_order_resumes_from_the_step_of_its_save(world, tmp_path):
    plugin, file = Later(), tmp_path / "last.ckpt"

    def after_batch(trainer):
        if trainer.global_step <= 2:
            trainer.save_checkpoint(file)
        if trainer.global_step == 2:
            plugin.write(-1)
            trainer.save_checkpoint(tmp_path / "other.ckpt")

    expected, resumed = Plain(), Plain()
    quiet_trainer(world, 4).fit(expected)
    trainer = offstep.attach(quiet_trainer(world, 4, plugins=[plugin]), overlap_forward=True)
    trainer.fit(Plain(after_batch=after_batch))
    assert torch.load(file)["global_step"] == 1
    offstep.attach(quiet_trainer(world, 4)).fit(resumed, ckpt_path=file)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())


@on_one
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_writes_that_fail_or_outlast_fit_leave_the_file_its_folder(world, is_wrapped, tmp_path):
    is_free = threading.Event()

    class Failing(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *arguments, **options):
            assert is_free.wait(60)
            if checkpoint["global_step"] > 2:
                raise OSError("full")
            super().save_checkpoint(checkpoint, *arguments, **options)

    def after_batch(trainer):
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        if trainer.global_step == 4 and not is_wrapped:
            is_free.set()

    writer = AsyncCheckpointIO(Failing())
    plugin = _WrappingCheckpointIO(writer) if is_wrapped else writer
    trainer = offstep.attach(quiet_trainer(world, 4, plugins=[plugin]))
    with pytest.raises(OSError, match="full"):
        trainer.fit(Plain(after_batch=after_batch))
        is_free.set()
        writer.teardown()
    named, found = named_in(tmp_path, plugin), folders_in(tmp_path)
    assert len(named) == 1
    assert named <= found if is_wrapped else named == found
