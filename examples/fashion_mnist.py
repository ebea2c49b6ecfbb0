"""Tune a CNN on Fashion-MNIST, with a loop of your own, loader workers and a per-step scheduler.

    trialyard run examples/fashion_mnist.py --direction maximize --trials 8 --workers 2

The images come from Debian's package dataset-fashion-mnist. Any folder with the data set's IDX
files will do, packed or not: add `-- --data FOLDER`. The test images are never read.
"""

import argparse
import gzip
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

import trialyard
from trialyard.observers import accuracy

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--loader-workers", type=int, default=1, help="processes for each loader")
args = parser.parse_args()


def find(name: str) -> Path:
    for path in (args.data / name, args.data / f"{name}.gz"):
        if path.is_file():
            return path
    parser.error(
        f"{args.data} has no {name}.gz. Install Debian's dataset-fashion-mnist, "
        "or name a folder that has it with `-- --data FOLDER`."
    )


# Found as the file loads, so that a wrong folder is one message and not ten failed trials.
IMAGES, LABELS = find("train-images-idx3-ubyte"), find("train-labels-idx1-ubyte")


def read_idx(path: Path) -> np.ndarray:
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(raw, dtype=">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, dtype=np.uint8, offset=4 + shape.nbytes).reshape(shape)


class Clothes(Dataset):
    def __init__(self) -> None:
        self.images, self.labels = read_idx(IMAGES), read_idx(LABELS)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.images[index, None] / np.float32(255), int(self.labels[index])


@cache
def datasets() -> list[Dataset]:
    """Read once in a worker, and split alike for every trial: 50,000 and 10,000 images."""
    return random_split(Clothes(), [5 / 6, 1 / 6], torch.Generator().manual_seed(0))


def make_model(channels: int, dropout: float) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *block(1, channels),
        *block(channels, 2 * channels),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(2 * channels * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)


def top1(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return accuracy(output, target)[0] / 100


def objective(trial) -> float:
    model = make_model(
        channels=trial.suggest_categorical("channels", [8, 16]),
        dropout=trial.suggest_float("dropout", 0.0, 0.5),
    )
    lr = trial.suggest_float("lr", 3e-4, 3e-2, log=True)
    weight_decay = trial.suggest_float("weight_decay", 1e-4, 3e-1, log=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=weight_decay)

    train, val = datasets()
    train_loader = DataLoader(train, batch_size=128, shuffle=True, num_workers=args.loader_workers)
    val_loader = DataLoader(val, batch_size=250, num_workers=args.loader_workers)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=lr, epochs=args.epochs, steps_per_epoch=len(train_loader)
    )

    saved = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with trialyard.observe(trial, epochs=args.epochs, checkpoint=saved, monitor="val_acc") as run:
        model.to(run.device)
        for _ in run.epochs():
            for images, labels in run.steps(train_loader):
                images, labels = images.to(run.device), labels.to(run.device)
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                run.log(loss=loss)
            results = trialyard.evaluate(
                model,
                val_loader,
                loss=nn.functional.cross_entropy,
                metrics={"acc": top1},
                tag="val",
            )
            run.log(val_loss=results["val_loss"])
            run.report(results["val_acc"])
    return run.best
