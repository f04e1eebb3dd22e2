"""Fits a line with Lightning, on two hosts. It takes a directory for checkpoints."""

import os
import sys
from pathlib import Path
from typing import Any

import lightning
import progress
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def train_dataloader(self) -> DataLoader:
        # Lightning resumes exactly only between epochs, so an epoch lasts from one checkpoint to the next.
        inputs = torch.randn(2 * progress.SAVE_EVERY, 4, generator=torch.Generator().manual_seed(0))
        data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
        # Its own sampler would shuffle a resumed epoch like the first.
        return DataLoader(data, sampler=DistributedSampler(data, shuffle=False), num_workers=1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def on_train_batch_end(self, *_: Any) -> None:
        progress.end_step(self.global_step, self.parameters())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main(directory: Path) -> None:
    # Only DDP makes the ranks' weights equal.
    torch.manual_seed(int(os.environ["RANK"]))
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=2,
        devices=1,
        max_epochs=progress.STEPS // progress.SAVE_EVERY,
        logger=False,
        callbacks=[ModelCheckpoint(directory, save_last=True)],
    )
    last = directory / "last.ckpt"
    trainer.fit(Regression(), ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
