import shutil

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy

import offstep
from tiny import assert_same_run, every_way, examples, llama, on_one, on_two_gpus


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.rows = llama(), []

    def training_step(self, batch):
        self.loss = self.model(**batch).loss
        return self.loss

    def on_before_optimizer_step(self, optimizer):
        norm = torch.nn.utils.get_total_norm([param.grad for param in self.parameters()])
        self.rows.append([self.loss.item(), getattr(norm, "full_tensor", norm.clone)().item()])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-6)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ShardedModule(Module):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for module in [*self.model.model.layers, self.model]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def run(world, options, folder, resume=None, fsdp=False, kept=-1, **changes):
    arguments = {
        "accelerator": world.device,
        "devices": world.size,
        "strategy": ModelParallelStrategy(2, 1) if fsdp else "ddp" if world.size > 1 else "auto",
        "max_epochs": 2,
        "limit_train_batches": 6,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.3,
        "callbacks": [
            ModelCheckpoint(folder, "{epoch}", save_top_k=kept, enable_version_counter=False)
        ],
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(**arguments | changes)
    if options is not None:
        offstep.attach(trainer, **options)
    module = ShardedModule() if fsdp else Module()
    trainer.fit(module, torch.utils.data.DataLoader(examples(), batch_size=2), ckpt_path=resume)
    assert isinstance(trainer.optimizers[0], offstep.AdamW) == (options is not None)
    return module.rows


def matches_torch_across_a_resume(world, options, folder, **way):
    expected = run(world, None, folder / "torch", **way)
    found = run(world, options, folder / "offstep", **way)
    assert_same_run(found, expected)
    assert len(list(folder.glob("offstep/epoch=0.ckpt.offstep/*/*/manifest.json"))) == 1
    for source in ("offstep", "torch"):
        rest = run(world, options, folder / "resumed", folder / source / "epoch=0.ckpt", **way)
        assert_same_run(found[:3] + rest, expected)


@every_way
def test_lightning_matches_torch_across_a_resume(world, options, tmp_path):
    matches_torch_across_a_resume(world, {"transfer": world.transfer, **options}, tmp_path)


@on_two_gpus
def test_lightning_under_fsdp2_does_too(world, tmp_path):
    matches_torch_across_a_resume(world, {"offload_gradients": True}, tmp_path, fsdp=True)


@on_one
def test_the_optimizers_folder_lives_and_dies_with_its_checkpoint(world, tmp_path):
    run(world, {}, tmp_path / "last", kept=1)
    assert sorted(path.name for path in (tmp_path / "last").iterdir()) == [
        "epoch=1.ckpt",
        "epoch=1.ckpt.offstep",
    ]

    run(world, {}, tmp_path)
    shutil.rmtree(tmp_path / "epoch=0.ckpt.offstep")
    with pytest.raises(FileNotFoundError, match=r"epoch=0\.ckpt\.offstep"):
        run(world, {}, tmp_path, tmp_path / "epoch=0.ckpt")


@on_one
def test_a_save_that_fails_or_goes_over_a_link_spoils_no_checkpoint(world, tmp_path):
    class FullDisk(TorchCheckpointIO):
        def save_checkpoint(self, *_, **__):
            raise OSError("full")

    expected, first = run(world, {}, tmp_path), tmp_path / "epoch=0.ckpt"
    with pytest.raises(OSError, match="full"):
        run(world, {}, tmp_path, limit_train_batches=2, plugins=[FullDisk()])
    (tmp_path / "link").mkdir()
    (tmp_path / "link/epoch=1.ckpt").symlink_to(first)
    assert run(world, {}, tmp_path / "link", tmp_path / "link/epoch=1.ckpt") == expected[3:]
    assert run(world, {}, tmp_path / "again", first) == expected[3:]
    run(world, {}, tmp_path)
    assert len(list((tmp_path / "epoch=0.ckpt.offstep").iterdir())) == 1


@on_one
def test_a_save_between_micro_batches_works_and_changes_nothing(world, tmp_path):
    class SaveOften(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "emergency.ckpt")

    found = run(
        world,
        {"offload_gradients": True},
        tmp_path,
        callbacks=[SaveOften()],
        default_root_dir=tmp_path,
    )
    assert_same_run(found, run(world, None, tmp_path))


@on_one
def test_a_loss_scaler_and_clipping_work_together(world, tmp_path):
    from lightning.pytorch.plugins import MixedPrecision

    def scaled():
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        plugin.autocast_context_manager = torch.enable_grad
        return {"plugins": [plugin]}

    expected = run(world, None, tmp_path, **scaled())
    assert_same_run(run(world, {"offload_gradients": True}, tmp_path, **scaled()), expected)
