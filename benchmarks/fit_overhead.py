"""What `fit` costs beside a bare loop, Ignite and Lightning, in CPU time.

    python benchmarks/fit_overhead.py [--rounds 9] [--epochs 3] [--optimizer SGD|Adam]

A 784-64-10 MLP, batch 64, 950 steps and 50 validation batches an epoch, on one thread. `fit` runs
with all its defaults: progress, TensorBoard, CSV and a checkpoint each epoch. Ignite and Lightning
write no files and show no progress; they are left out if they are not installed. By default the
batches are ready in a list, so that no loading hides the overhead.
"""

import argparse
import contextlib
import gc
import importlib.util
import io
import logging
import random
import statistics
import tempfile
import time
import warnings

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import trialyard

BATCH, TRAIN_STEPS, VAL_STEPS = 64, 950, 50


def bare(model, optimizer, train, val, epochs):
    for _ in range(epochs):
        model.train()
        for x, y in train:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            sum(cross_entropy(model(x), y) for x, y in val).item()


def with_fit(model, optimizer, train, val, epochs):
    trialyard.fit(None, model, optimizer, train=train, val=val, loss=cross_entropy, epochs=epochs)


def with_ignite(model, optimizer, train, val, epochs):
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import Loss

    trainer = create_supervised_trainer(model, optimizer, cross_entropy)
    evaluator = create_supervised_evaluator(model, metrics={"loss": Loss(cross_entropy)})
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    trainer.run(train, max_epochs=epochs)


def with_lightning(model, optimizer, train, val, epochs):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            return cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("val_loss", cross_entropy(self.model(batch[0]), batch[1]))

        def configure_optimizers(self):
            return optimizer

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    # Lightning would take a list for several loaders.
    trainer.fit(
        Module(), *(DataLoader(b, None) if isinstance(b, list) else b for b in (train, val))
    )


def batches(steps, kind):
    x, y = torch.randn(steps * BATCH, 784), torch.randint(10, (steps * BATCH,))
    if kind == "list":
        return list(zip(x.split(BATCH), y.split(BATCH), strict=True))
    return DataLoader(TensorDataset(x, y), batch_size=BATCH)


def cpu_seconds(loop, train, val, epochs, optimizer_name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=1e-3)
    gc.collect()
    with contextlib.redirect_stderr(io.StringIO()):
        began = time.process_time()
        loop(model, optimizer, train, val, epochs)
        return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--loader", choices=["list", "dataloader"], default="list")
    parser.add_argument("--optimizer", choices=["Adam", "SGD"], default="SGD")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)

    loops = {"bare loop": bare, "trialyard.fit": with_fit}
    for name, loop in (("ignite", with_ignite), ("lightning", with_lightning)):
        if not options.no_peers and importlib.util.find_spec(name):
            loops[name] = loop
    train, val = batches(TRAIN_STEPS, options.loader), batches(VAL_STEPS, options.loader)
    seconds = {name: [] for name in loops}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for loop in loops.values():
            cpu_seconds(loop, val, val, 1, options.optimizer)  # Imports are not measured.
        for round_ in range(options.rounds):
            for name in random.Random(round_).sample(list(loops), len(loops)):
                spent = cpu_seconds(loops[name], train, val, options.epochs, options.optimizer)
                seconds[name].append(spent)

    print(f"{'':14} {'µs a step':>10} {'× bare':>7}  95% interval of that median")
    for name, samples in seconds.items():
        ratios = [own / base for own, base in zip(samples, seconds["bare loop"], strict=True)]
        draw = random.Random(0).choices
        medians = [statistics.median(draw(ratios, k=len(ratios))) for _ in range(2000)]
        low, *_, high = statistics.quantiles(medians, n=40)
        middle = statistics.median(ratios)
        step = statistics.median(samples) / options.epochs / TRAIN_STEPS * 1e6
        print(f"{name:14} {step:10.0f} {middle:7.3f}  {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
