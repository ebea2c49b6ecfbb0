"""What `fit_lightning` and `fit_transformers` cost beside the trainer alone, in CPU time.

    python benchmarks/framework_overhead.py [--rounds 11] [--epochs 1] [--only lightning]

Alone, each trainer saves a checkpoint after every epoch, and keeps the last and the best. It shows
no progress and has no logger. Our functions run with all their defaults: progress, TensorBoard, CSV
and a checkpoint each epoch. The models are small and the batches are ready in memory, so that
little hides the overhead. The two take turns on one thread, and the first round is left out.

Lightning trains a 784-64-10 MLP on 950 batches of 64 an epoch, as in fit_overhead.py. Transformers
trains a BERT with 2 layers of width 64 on 200 batches of 16 sequences of 32 tokens.
"""

import argparse
import contextlib
import gc
import io
import logging
import statistics
import tempfile
import time
import warnings

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import trialyard


def lightning_job(epochs, with_us):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

        def training_step(self, batch, index):
            loss = cross_entropy(self.layers(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", cross_entropy(self.layers(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    batches = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(50)]
    # A list would be taken for several loaders.
    train, val = (
        torch.utils.data.DataLoader(each, batch_size=None, collate_fn=lambda batch: batch)
        for each in (batches * 19, batches)
    )
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=not with_us,
        callbacks=[] if with_us else [ModelCheckpoint(monitor="val_loss", save_last=True)],
    )
    model = Module()
    if with_us:
        return lambda: trialyard.fit_lightning(None, trainer, model, train, val)
    return lambda: trainer.fit(model, train, val)


def transformers_job(epochs, with_us):
    import transformers

    config = transformers.BertConfig(
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    samples = [{"input_ids": x, "labels": int(x[0] > 500)} for x in torch.randint(1000, (3200, 32))]
    saving = {"save_strategy": "epoch", "save_total_limit": 2, "metric_for_best_model": "loss"}
    arguments = transformers.TrainingArguments(
        num_train_epochs=epochs,
        eval_strategy="epoch",
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        use_cpu=True,
        disable_tqdm=True,
        **({"save_strategy": "no"} if with_us else saving),
    )
    model = transformers.BertForSequenceClassification(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=samples, eval_dataset=samples[:160]
    )
    return (lambda: trialyard.fit_transformers(None, trainer)) if with_us else trainer.train


def cpu_seconds(job, epochs, with_us):
    output = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        torch.manual_seed(0)
        train = job(epochs, with_us)
        gc.collect()
        began = time.process_time()
        train()
        return time.process_time() - began


def main():
    jobs = {"lightning": lightning_job, "transformers": transformers_job}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--only", choices=jobs)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in [options.only] if options.only else jobs:
        for with_us in (False, True):
            cpu_seconds(jobs[name], 1, with_us)
        alone, ratios = [], []
        for number in range(options.rounds):
            order = (False, True) if number % 2 else (True, False)
            seconds = {each: cpu_seconds(jobs[name], options.epochs, each) for each in order}
            alone.append(seconds[False])
            ratios.append(seconds[True] / seconds[False])
        print(
            f"{name}: {statistics.median(alone):.2f} s alone; fit_{name} takes "
            f"{statistics.median(ratios):.3f} times that (median of {options.rounds} rounds, "
            f"from {min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    main()
