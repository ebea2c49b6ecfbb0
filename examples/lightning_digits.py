"""Tune a Lightning module on scikit-learn's 1,797 handwritten digits.

trialyard run examples/lightning_digits.py --direction maximize --trials 20 --workers 2
"""

import logging
from functools import cache

import lightning
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trialyard

# Lightning otherwise describes the hardware again for every trial.
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@cache
def datasets() -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train, val = train_test_split(range(len(y)), test_size=0.25, stratify=labels, random_state=0)
    return TensorDataset(x[train], y[train]), TensorDataset(x[val], y[val])


class Digits(lightning.LightningDataModule):
    def train_dataloader(self) -> DataLoader:
        return DataLoader(datasets()[0], batch_size=64, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(datasets()[1], batch_size=256)


class Classifier(lightning.LightningModule):
    def __init__(self, width: int, dropout: float, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images)

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        images, labels = batch
        scores = self(images)
        self.log("val_loss", nn.functional.cross_entropy(scores, labels))
        self.log("val_acc", (scores.argmax(dim=1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def objective(trial) -> float:
    model = Classifier(
        width=trial.suggest_int("width", 16, 256, log=True),
        dropout=trial.suggest_float("dropout", 0.0, 0.5),
        lr=trial.suggest_float("lr", 1e-4, 3e-2, log=True),
    )
    trainer = lightning.Trainer(
        max_epochs=6,
        val_check_interval=0.5,
        devices=1,
        # trialyard keeps the checkpoints and the records, so Lightning's own are not needed.
        enable_checkpointing=False,
        logger=False,
        enable_model_summary=False,
    )
    return trialyard.fit_lightning(
        trial, trainer, model, monitor="val_acc", patience=5, datamodule=Digits()
    )
