"""Tune a small network on scikit-learn's 1,797 handwritten digits.

trialyard run examples/digits.py --direction maximize --trials 30 --workers 2
"""

from functools import cache

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trialyard


@cache
def datasets() -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train, val = train_test_split(range(len(y)), test_size=0.25, stratify=labels, random_state=0)
    return TensorDataset(x[train], y[train]), TensorDataset(x[val], y[val])


def make_model(width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 10),
    )


def accuracy(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (output.argmax(dim=1) == target).float().mean()


def objective(trial) -> float:
    model = make_model(
        width=trial.suggest_int("width", 32, 256, log=True),
        dropout=trial.suggest_float("dropout", 0.0, 0.4),
    )
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=trial.suggest_float("lr", 2e-4, 2e-2, log=True),
        weight_decay=trial.suggest_float("weight_decay", 1e-5, 1e-1, log=True),
    )
    train, val = datasets()
    return trialyard.fit(
        trial,
        model,
        optimizer,
        train=DataLoader(train, batch_size=8, shuffle=True),
        val=DataLoader(val, batch_size=256),
        loss=nn.functional.cross_entropy,
        metrics={"acc": accuracy},
        monitor="val_acc",
        epochs=30,
        patience=6,
    )
