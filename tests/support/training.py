"""Small training jobs, and readers of what they record, for the tests of the loop."""

import csv
import math
import random
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import trialyard
from trialyard.storage.trial_folders import begin_attempt
from trialyard.trials.context import TrialContext, TrialInfo, running


class NoisyData(TensorDataset):
    """Draws from Python's and NumPy's generators, as augmentation does."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.01 * (random.random() + np.random.randn()), y


def data(samples=40, kind=TensorDataset):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(1))
    return kind(x, (x[:, 0] + x[:, 1] > 0).long())


def batches(samples=40, size=16):
    return list(zip(*(each.split(size) for each in data(samples).tensors), strict=True))


def network(width=8, dropout=0.2):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 2))


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


def quick_fit(trial=None, model=None, optimizer=None, **options):
    model = network() if model is None else model
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    defaults = {"train": batches(), "val": batches(20), "loss": cross_entropy, "epochs": 3}
    return trialyard.fit(trial, model, optimizer, **defaults | options)


def play(trial, curve, **options):
    """Report a curve. The model's one weight is the number of the epoch."""
    model = nn.Linear(1, 1, bias=False)
    defaults = {"epochs": len(curve), "checkpoint": {"model": model}}
    with trialyard.observe(trial, **defaults | options) as run:
        for epoch in run.epochs():
            nn.init.constant_(model.weight, epoch)
            if curve[epoch - 1] is not None:
                run.report(curve[epoch - 1])
    return run


def epoch_of(weights_file):
    return int(torch.load(weights_file)["model"]["weight"])


class Recorder(trialyard.Observer):
    def __init__(self, **intervals):
        vars(self).update(intervals)
        self.heard = []
        for hook in ("start", "epoch_start", "step_start", "step", "epoch", "end"):
            setattr(self, f"on_{hook}", lambda p, hook=hook: self.heard.append((hook, p)))

    def of(self, hook):
        return [progress for name, progress in self.heard if name == hook]


class Ledger(list, trialyard.Observer):
    """A list that a resume does not put back, so that it shows what all attempts have done."""


class StopAt(trialyard.Observer):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_start(self, progress):
        if progress.epoch == self.epoch:
            raise KeyboardInterrupt


class RecordingContext(TrialContext):
    draws_progress = True

    def __init__(self, info, stop_at_check):
        super().__init__(info)
        self.folder, self.attempt_folder = info.folder, info.attempt_folder
        self.checks, self.published, self.counted = 0, [], []
        self.publish = self.published.append
        self._stop_at_check = stop_at_check or math.inf

    def should_interrupt(self):
        self.checks += 1
        return self.checks >= self._stop_at_check

    def on_progress(self):
        self.counted.append(self.epochs_done)


@contextmanager
def attempt(root, *, stop_at_check=None, **fields):
    """An attempt at trial 0, as a worker sets it up."""
    folder = root / "study" / "trial-0000"
    fields |= {"root": root, "folder": folder, "attempt_folder": begin_attempt(folder)}
    context = RecordingContext(TrialInfo(number=0, worker=2, **fields), stop_at_check)
    with running(context):
        yield context


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def scalars(folder):
    """Every scalar in the folder's event files, with nothing purged: {tag: [(step, value)]}."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = {}
    for path in sorted(folder.glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for entry in event.summary.value:
                if entry.HasField("simple_value"):
                    found.setdefault(entry.tag, []).append((event.step, entry.simple_value))
    return found
