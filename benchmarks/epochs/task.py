"""A real tuning task, small enough to train thousands of times: an MLP on digits or Fashion-MNIST.

The recorder and the race both train it.
"""

from __future__ import annotations

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import optuna

if TYPE_CHECKING:
    from torch import Tensor

    Data = tuple[Tensor, Tensor, Tensor, Tensor]

EPOCHS = 30
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.


def suggest(trial: optuna.trial.BaseTrial, *, schedules: bool = True) -> dict[str, Any]:
    """Floats, integers, log scales, categories and three conditional parameters."""
    if trial.suggest_categorical("optimizer", ["adamw", "sgd"]) == "sgd":
        trial.suggest_float("sgd_lr", 1e-3, 1.0, log=True)
        trial.suggest_float("momentum", 0.0, 0.95)
    else:
        trial.suggest_float("adamw_lr", 1e-4, 1e-1, log=True)
    if schedules:
        trial.suggest_categorical("schedule", ["constant", "cosine"])
    trial.suggest_int("layers", 1, 3)
    trial.suggest_int("width", 16, 128, log=True)
    trial.suggest_int("batch_size", 48, 384, log=True)
    trial.suggest_float("dropout", 0.0, 0.5)
    trial.suggest_float("weight_decay", 1e-6, 1e-1, log=True)
    return trial.params


def load(name: str, images: int = 3000) -> Data:
    """Training inputs and labels, then validation inputs and labels.

    Fashion-MNIST gives ``images`` to train on and 2,000 to validate on.
    """
    import torch

    if name == "digits":
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        n_train = 1000
    else:

        def read(file: str, header: int) -> np.ndarray:
            return np.frombuffer(gzip.decompress((FASHION / file).read_bytes())[header:], np.uint8)

        n_train, count = images, images + 2000
        part = "t10k" if count <= 10_000 else "train"
        whole = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 14, 2, 14, 2)[:count]
        pixels = whole.mean(axis=(2, 4)).reshape(len(whole), -1)
        labels = read(f"{part}-labels-idx1-ubyte.gz", 8)[:count]
    order = np.random.default_rng(0).permutation(len(labels))
    x = torch.tensor((pixels[order] - pixels.mean()) / pixels.std(), dtype=torch.float32)
    y = torch.tensor(labels[order], dtype=torch.int64)
    return x[:n_train], y[:n_train], x[n_train:], y[n_train:]


class Training:
    def __init__(self, params: dict[str, Any], data: Data, epochs: int = EPOCHS) -> None:
        import torch
        from torch import nn

        self._params, self._data = params, data
        self.model, size = nn.Sequential(), data[0].shape[1]
        for _ in range(params["layers"]):
            layer = nn.Linear(size, params["width"])
            self.model.extend([layer, nn.ReLU(), nn.Dropout(params["dropout"])])
            size = params["width"]
        self.model.append(nn.Linear(size, 10))
        weights, shared = self.model.parameters(), {"weight_decay": params["weight_decay"]}
        if params["optimizer"] == "sgd":
            shared |= {"lr": params["sgd_lr"], "momentum": params["momentum"]}
            self.optimizer = torch.optim.SGD(weights, fused=True, **shared)
        else:
            self.optimizer = torch.optim.AdamW(weights, params["adamw_lr"], fused=True, **shared)
        self.cosine = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, epochs)

    def epoch(self) -> tuple[float, float]:
        """Train for one, and return the validation loss and error."""
        import torch
        from torch.nn.functional import cross_entropy

        x, y, val_x, val_y = self._data
        self.model.train()
        for batch in torch.randperm(len(y)).split(self._params["batch_size"]):
            self.optimizer.zero_grad()
            cross_entropy(self.model(x[batch]), y[batch]).backward()
            self.optimizer.step()
        if self._params["schedule"] == "cosine":
            self.cosine.step()
        self.model.eval()
        with torch.no_grad():
            output = self.model(val_x)
        error = (output.argmax(dim=1) != val_y).float().mean().item()
        return cross_entropy(output, val_y).item(), error


def train(params: dict[str, Any], data: Data, seed: int) -> Iterator[tuple[float, float]]:
    """Yield the validation loss and error after each epoch."""
    import torch

    torch.manual_seed(seed)
    training = Training(params, data)
    for _ in range(EPOCHS):
        yield training.epoch()
