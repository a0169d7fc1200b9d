"""A small Lightning module whose every step differs, and a Trainer that prints nothing."""

import lightning
import torch


class Plain(lightning.LightningModule):
    def __init__(self, make=None, after_batch=lambda trainer: None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.make, self.after_batch = torch.nn.Linear(2, 3), make, after_batch

    def training_step(self, batch):
        return self.layer(batch).square().sum()

    def on_train_batch_end(self, *_):
        self.after_batch(self.trainer)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 2))

    def configure_optimizers(self):
        return (self.make or torch.optim.AdamW)(self.parameters(), lr=0.1)


def quiet_trainer(world, steps, **changes):
    return lightning.Trainer(
        accelerator=world.device,
        devices=world.size,
        strategy="ddp" if world.size > 1 else "auto",
        max_steps=steps,
        logger=False,
        enable_checkpointing="callbacks" in changes,
        enable_progress_bar=False,
        enable_model_summary=False,
        **changes,
    )
