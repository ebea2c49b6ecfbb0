"""A random task with padded labels, on which `fit` must equal one batch of everything."""

import copy
import random
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

import trialyard

CLASSES = 3


def macro_f1(output, target):
    guess, target = output.argmax(1)[target >= 0], target[target >= 0]
    hits = [((guess == c) & (target == c)).sum() for c in range(CLASSES)]
    counts = [((guess == c).sum() + (target == c).sum()).clamp(min=1) for c in range(CLASSES)]
    return (2 * torch.stack(hits) / torch.stack(counts)).mean()


def masked_mean(output, target):
    return cross_entropy(output, target, reduction="none").sum() / (target >= 0).sum()


def padded(samples):
    inputs, labels = zip(*samples, strict=True)
    return pad_sequence(inputs, True).transpose(1, 2), pad_sequence(labels, True, -100)


class Latest(trialyard.Observer):
    def on_epoch(self, progress):
        self.metrics = progress.metrics


def check(trial, seed, rank=0):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    longest = draw.choice([1, 6])
    lengths = [draw.randint(1, longest) for _ in range(draw.randint(12, 24))]
    samples = [
        (torch.randn(n, 4, generator=generator), torch.randint(CLASSES, (n,), generator=generator))
        for n in lengths
    ]
    weights = draw.choice([None, torch.rand(CLASSES, generator=generator) + 0.1])
    losses = [
        nn.CrossEntropyLoss(weights),
        partial(cross_entropy, weight=weights, reduction="sum"),
        lambda o, t: cross_entropy(
            o.movedim(1, 2).flatten(0, 1), t.flatten(), weights, label_smoothing=0.1
        ),
        masked_mean,
        lambda o, t: -(o.gather(1, t.clamp(min=0)[:, None])[:, 0] * (t >= 0)).sum(),
    ]
    loss = draw.choice(losses)
    metrics = {
        "f1": macro_f1,
        "spread": lambda output, target: output[:, 0][target >= 0].square().sum().sqrt(),
        "auroc": MulticlassAUROC(CLASSES, ignore_index=-100),
        "f1_object": MulticlassF1Score(CLASSES, ignore_index=-100),
    }
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv1d(4, CLASSES, 1), nn.LogSoftmax(1))
    twin, heard, (x, y) = copy.deepcopy(model), Latest(), padded(samples)
    train, val = (
        DataLoader(samples, draw.choice([1, 2, 5, 7, 30]), collate_fn=padded) for _ in "tv"
    )
    best = trialyard.fit(
        trial,
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        train=train,
        val=val,
        loss=loss,
        metrics=metrics,
        epochs=2,
        accumulate=len(train),
        observers=[heard],
        checkpoint=False,
        progress=False,
        tensorboard=False,
    )
    optimizer, curve = torch.optim.SGD(twin.parameters(), 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        loss(twin(x), y).backward()
        optimizer.step()
        curve.append(loss(twin(x), y).item())
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
    close(model.state_dict(), twin.state_dict())
    close(best, min(curve))
    for name, metric in {} if rank else ({"loss": loss} | metrics).items():
        if hasattr(metric, "sync_on_compute"):
            metric = type(metric)(CLASSES, ignore_index=-100, sync_on_compute=False)
        close(heard.metrics[f"val_{name}"], metric(model(x).detach(), y).item())
