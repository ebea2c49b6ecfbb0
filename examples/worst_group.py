"""Tune for the worst group's accuracy, on data with a spurious feature.

    trialyard run examples/worst_group.py --direction maximize --trials 20

The label shows weakly in five real features. It shows clearly in a sixth, the "background", which
agrees with it in 95% of the samples. A model that leans on the background has a high mean accuracy
and fails on the two small groups in which the background misleads. Each trial's batches.csv and
epochs.csv have the figures for each group.
"""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import trialyard

GROUPS = 4  # Two labels, on two backgrounds.


def make_data(samples: int, seed: int) -> TensorDataset:
    random = torch.Generator().manual_seed(seed)
    label = torch.randint(2, (samples,), generator=random)
    background = torch.where(torch.rand(samples, generator=random) < 0.95, label, 1 - label)
    real = (label[:, None] - 0.5) + torch.randn(samples, 5, generator=random)
    spurious = (background[:, None] - 0.5) + 0.1 * torch.randn(samples, 1, generator=random)
    return TensorDataset(torch.cat([real, spurious], dim=1), label, 2 * label + background)


def accuracy(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (output.argmax(dim=1) == target).float().mean()


def objective(trial) -> float:
    train, val = make_data(4000, seed=0), make_data(8000, seed=1)
    # At 0 the groups are drawn as they come; at 1, equally often.
    balance = trial.suggest_float("balance", 0.0, 1.0)
    group = train.tensors[2]
    weights = group.bincount()[group].double() ** -balance
    sampler = WeightedRandomSampler(weights, num_samples=len(train))

    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.SGD(
        model.parameters(),
        lr=trial.suggest_float("lr", 1e-3, 3e-1, log=True),
        weight_decay=trial.suggest_float("weight_decay", 1e-5, 1e-1, log=True),
        momentum=0.9,
    )
    return trialyard.fit(
        trial,
        model,
        optimizer,
        train=DataLoader(train, batch_size=64, sampler=sampler),
        val=DataLoader(val, batch_size=1000),
        loss=partial(nn.functional.cross_entropy, reduction="none"),
        metrics={"acc": accuracy},
        groups=GROUPS,
        monitor="val_worst_group_acc",
        epochs=12,
        patience=4,
    )
