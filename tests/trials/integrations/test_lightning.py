"""``fit_lightning`` in this process, with Lightning's own ``Trainer.fit`` as the reference."""

import copy
import math
import os
import random
import signal
import socket
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import lightning
import optuna
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from training import Ledger, Recorder, attempt, rows

import trialyard
from trialyard.trials.context import Interrupted

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]


class Killed(BaseException):
    """Like SIGKILL, it gives the run no chance to save."""


@cache
def digits():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images[:80] / 16, dtype=torch.float32), torch.tensor(labels[:80])


class NoisyDigits(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.05 * (random.random() + torch.rand(())), y


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in torch.randperm(len(self.data)).tolist())


class Epochs(Stream):
    """It shuffles by the number of its passes."""

    passes = 0

    def __len__(self):
        return len(self.data)

    def __iter__(self):
        self.passes += 1
        order = random.Random(self.passes).sample(range(len(self.data)), len(self.data))
        return (self.data[index] for index in order)


class OwnOrder(Stream):
    def __init__(self, data):
        self.data, self.random = data, random.Random(0)

    def __iter__(self):
        return (self.data[index] for index in self.random.sample(range(50), 50))


class CountsEpochs:
    """Its state says nothing about its place within a pass."""

    def __init__(self, loader):
        self.loader, self.epoch = loader, 0

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        self.epoch += 1
        return ((x / self.epoch, y) for x, y in self.loader)

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class Data(lightning.LightningDataModule):
    """Five training batches. The split is random, as it is in many data modules."""

    def __init__(self, kind="shuffled"):
        super().__init__()
        self.kind = kind

    def setup(self, stage):
        self.train, self.val = random_split(NoisyDigits(*digits()), [50, 30])

    def train_dataloader(self):
        if self.kind == "stream":
            return DataLoader(Stream(self.train), batch_size=11)
        if self.kind == "own generator":
            return DataLoader(OwnOrder(self.train), batch_size=11)
        if self.kind == "resampled":
            return DataLoader(random_split(self.train, [45, 5])[0], batch_size=10, shuffle=True)
        if self.kind == "curriculum":
            size = self.trainer.lightning_module.size + 2 * self.trainer.current_epoch
            return DataLoader(Subset(self.train, range(size)), batch_size=8, shuffle=True)
        if self.kind == "hardest":
            scores = self.trainer.lightning_module.net(digits()[0][:50])[:, 0]
            return DataLoader(Subset(self.train, scores.argsort()[:40].tolist()), batch_size=10)
        if self.kind == "counting":
            return CountsEpochs(DataLoader(self.train, batch_size=11, shuffle=True))
        if self.kind == "partly stateful":
            loaders = [DataLoader(self.train, batch_size=11, shuffle=True) for _ in "ab"]
            return {"main": CountsEpochs(loaders[0]), "other": loaders[1]}
        if self.kind == "torchdata and plain":
            main = StatefulDataLoader(Epochs(self.train), batch_size=11)
            return {"main": main, "other": StatefulDataLoader(self.train, 11, shuffle=True)} | {
                "plain": DataLoader(self.train, batch_size=11, shuffle=True)
            }
        loader = StatefulDataLoader if self.kind == "stateful" else DataLoader
        return loader(self.train, batch_size=11, shuffle=True, generator=self.generator())

    def val_dataloader(self):
        if self.kind == "curriculum":
            size = self.trainer.lightning_module.size - self.trainer.current_epoch
            return DataLoader(random_split(self.val, [size - 20, 50 - size])[0], batch_size=15)
        return DataLoader(self.val, batch_size=15, shuffle=True, generator=self.generator())

    def generator(self):
        return torch.Generator().manual_seed(1) if self.kind == "generator" else None


class Classifier(lightning.LightningModule):
    def __init__(self, width=8, curve=None, killed_at=None, trained=None):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.3), nn.Linear(width, 10)
        )
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)
        self.curve, self.killed_at = curve, killed_at
        self.trained = [] if trained is None else trained

    def training_step(self, batch, index):
        if self.killed_at == len(self.trained):
            raise Killed
        self.trained.append((self.current_epoch, index))
        batch = batch["main"] if isinstance(batch, dict) else batch
        output = self.net(batch[0])
        loss = cross_entropy(output, batch[1])
        self.accuracy(output, batch[1])
        self.log("confidence", output.softmax(1).max())
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        self.log("train_acc", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]))
        if self.curve:
            self.log("scripted", self.curve[self.current_epoch])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.7)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9)},
            {"scheduler": plateau, "monitor": "train_loss"},
        ]


class Manual(Classifier):
    """It accumulates gradients by itself, also across the end of an epoch."""

    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class OneCycle(Classifier):
    """Asking for the number of steps makes Lightning set up the data early."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class AsksInSanityCheck(Classifier):
    """Lightning then starts the training data within the check, whose draws it undoes."""

    def validation_step(self, batch, index):
        self.log("progress", self.global_step / self.trainer.estimated_stepping_batches)
        super().validation_step(batch, index)


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        self.is_over = lambda steps: steps > 2
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.is_over(self.last_epoch):
            self.later.step()


class WithStartHooks(Classifier):
    """Its hooks make and set weights, and its sanity check leaves a batch behind."""

    first_batch = None

    def on_fit_start(self):
        self.teacher = nn.Linear(8, 10).requires_grad_(False)

    def on_train_start(self):
        self.teacher.load_state_dict(self.net[3].state_dict())
        nn.init.zeros_(self.net[0].bias)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:  # It gives the layer's weights another name.
            prune.l1_unstructured(self.net[3], "weight", 0.2)

    def validation_step(self, batch, index):
        self.first_batch = self.first_batch or batch
        super().validation_step(self.first_batch, index)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.parameters(), lr=0.02)
        return [optimizer], [{"scheduler": WarmUp(optimizer), "interval": "step"}]


class Curriculum(Classifier):
    size = 30

    def on_train_batch_end(self, *_):
        self.size += 1


class Meddling(Classifier):
    """Its hooks make a scheduler, change the trainer's settings and trim the checkpoint."""

    strict_loading = False

    def on_train_start(self):
        self.cosine = torch.optim.lr_scheduler.CosineAnnealingLR(self.trainer.optimizers[0], 20)

    def on_train_batch_end(self, *_):
        self.cosine.step()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.accumulate_grad_batches, self.trainer.val_check_batch = 2, 4

    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        weights["net.3.bias"] = weights["net.3.bias"] / 2
        del weights["net.0.bias"]


class Unfreeze(lightning.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class FineTuned(Classifier):
    def configure_callbacks(self):
        return Unfreeze()

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.02)


class Averaged(FineTuned):
    def configure_callbacks(self):
        return lightning.pytorch.callbacks.StochasticWeightAveraging(0.05, 2, device=None)


class AveragedWithBatchNorm(Averaged):
    def __init__(self, **options):
        super().__init__(**options)
        self.net.insert(1, nn.BatchNorm1d(8))


class Curve(lightning.Callback):
    def __init__(self):
        self.values = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.values.append(trainer.callback_metrics["val_loss"].item())


def make_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 3, **quiet} | options)


def fit(trial=None, trainer=None, model=None, data=None, **options):
    trainer, model = trainer or make_trainer(), model or Classifier()
    options = {"datamodule": data or Data(), "tensorboard": False} | options
    return trialyard.fit_lightning(trial, trainer, model, **options)


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def measured(folder):
    table = rows(folder / "epochs.csv")
    kept = ("epoch", "loss", "val_loss", "confidence", "train_loss", "train_acc", "lr/group_0")
    return [{name: row.get(name) for name in kept} for row in table]


def tune(objective, trials=1, **options):
    study = optuna.create_study(**options)
    study.optimize(objective, n_trials=trials)
    return study.trials


SETTINGS = {
    "by epochs": ({}, "shuffled", Classifier),
    "within epochs": ({"val_check_interval": 2}, "generator", Classifier),
    "every second epoch": ({"check_val_every_n_epoch": 2}, "generator", Classifier),
    "by steps": (
        {
            "max_epochs": -1,
            "max_steps": 14,
            "val_check_interval": 4,
            "check_val_every_n_epoch": None,
        },
        "shuffled",
        OneCycle,
    ),
    "within an update": (
        {"accumulate_grad_batches": 2, "val_check_interval": 3},
        "shuffled",
        OneCycle,
    ),
    "no length": ({"val_check_interval": 2}, "stream", Classifier),
    "stream with its own generator": ({}, "own generator", Classifier),
    "stateful loader": ({"val_check_interval": 2}, "stateful", Classifier),
    "loader that counts epochs": ({"val_check_interval": 2}, "counting", Classifier),
    "two loaders, one with a state": ({}, "partly stateful", Classifier),
    "torchdata beside a plain loader": ({}, "torchdata and plain", Classifier),
    "doubles": ({"precision": "64-true"}, "shuffled", Classifier),
    "reloaded": (
        {"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 0.5},
        "resampled",
        Classifier,
    ),
    "curriculum": (
        {"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 2},
        "curriculum",
        Curriculum,
    ),
    "slow curriculum": (
        {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4},
        "curriculum",
        Curriculum,
    ),
    "hooks that change the trainer": ({}, "shuffled", Meddling),
    "manual": ({}, "shuffled", Manual),
    "hooks at the start": ({}, "shuffled", WithStartHooks),
    "steps asked for in the sanity check": ({}, "shuffled", AsksInSanityCheck),
    "unfreezing": ({}, "shuffled", FineTuned),
    "weight averaging": ({}, "shuffled", Averaged),
    "averaging with batch norm": ({}, "shuffled", AveragedWithBatchNorm),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_equals_lightnings_own_however_often_it_is_interrupted(name, tmp_path):
    settings, kind, module = SETTINGS[name]
    trialyard.set_seed(0)
    expected, curve = module(), Curve()
    make_trainer(**settings, callbacks=[curve]).fit(expected, Data(kind))

    def run(root, *, leaves=False, steps_until_kill=None):
        trained = Ledger()
        for number in range(40):
            # Only the first attempt has the seed: all else must come from the checkpoint.
            trialyard.set_seed(number)
            killed_at = steps_until_kill and len(trained) + steps_until_kill
            model = module(trained=trained, killed_at=killed_at)
            with attempt(root) as host, suppress(Interrupted, Killed):
                if leaves:  # After each step.
                    host.should_interrupt = lambda before=len(trained): len(trained) > before  # noqa: B008
                best = fit(None, make_trainer(**settings), model, Data(kind))
                assert best == min(curve.values)
                assert [value for _, value in host.runs[0].curve] == curve.values
                assert same_weights(model, expected)
                return number + 1, trained, measured(host.folder)
        pytest.fail("It never came to an end.")

    _, trained, records = run(tmp_path / "undisturbed")
    assert trained == expected.trained
    attempts, trained, resumed = run(tmp_path / "told to leave", leaves=True)
    assert attempts >= 8 and trained == expected.trained and resumed == records
    steps = 11 if name == "every second epoch" else 7
    attempts, trained, resumed = run(tmp_path / "killed", steps_until_kill=steps)
    assert attempts > 1 and resumed == records
    assert len(trained) - len(expected.trained) < (attempts - 1) * (steps - 1)


def test_a_logger_keeps_its_folder_and_the_rows_of_all_attempts(tmp_path):
    for check in (7, None):
        with attempt(tmp_path, stop_at_check=check), suppress(Interrupted):
            fit(None, make_trainer(logger=(logger := loggers.CSVLogger("logs"))))
    assert logger.version == 0
    table = rows(Path(logger.log_dir, "metrics.csv"))
    assert [row["epoch"] for row in table if row["val_loss"]] == ["0", "1", "2"]


class Switching(Classifier):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class Rescheduling(Classifier):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            later = torch.optim.lr_scheduler.StepLR(self.trainer.optimizers[0], 2)
            self.trainer.lr_scheduler_configs[0].scheduler = later


@pytest.mark.parametrize(
    ("cause", "module"),
    [
        ("has been replaced", Switching),
        ("has been replaced", Rescheduling),
        ("lottery", Classifier),
        ("runs the model", Classifier),
    ],
)
def test_what_lightning_cannot_restore_is_trained_again(cause, module, tmp_path, caplog):
    def run(root, check=None):
        trialyard.set_seed(0)
        pruning = [callbacks.ModelPruning("l1_unstructured", amount=0.2)] * (cause == "lottery")
        with attempt(root, stop_at_check=check), suppress(Interrupted):
            trainer = make_trainer(callbacks=pruning, reload_dataloaders_every_n_epochs=reloads)
            return fit(None, trainer, module(), Data("hardest" if reloads else "shuffled"))

    reloads = int(cause == "runs the model")
    assert run(tmp_path / "cut", 11 - reloads * 4) is None
    assert run(tmp_path / "cut") == run(tmp_path / "whole")
    assert cause in caplog.text


def test_the_weights_are_the_averaged_ones_if_those_have_earned_the_value(tmp_path):
    with attempt(tmp_path) as host:
        fit(None, trainer := make_trainer(), model := Averaged())
        (results,) = trainer.validate(model, Data(), verbose=False)
        host.note_value(None, [results["val_loss"]])
    (restored := Averaged()).load_state_dict(
        torch.load(host.info.attempt_folder / "best.pt")["model"]
    )
    assert same_weights(restored, model)
    assert copy.deepcopy(trainer).validate(restored, Data(), verbose=False)


def test_a_hook_may_use_the_progress_bar_which_stays_silent(capsys):
    class Asking(Classifier):
        def on_validation_end(self):
            self.shown = self.trainer.progress_bar_callback.get_metrics(self.trainer, self)

    fit(None, make_trainer(), model := Asking())
    assert model.shown == {} and "it/s" not in "".join(capsys.readouterr())


def test_validation_may_go_by_the_clock():
    curve = Curve()
    trainer = make_trainer(val_check_interval=timedelta(microseconds=1), callbacks=[curve])
    (trial,) = tune(lambda trial: fit(trial, trainer))
    assert list(trial.intermediate_values.values()) == curve.values
    assert len(curve.values) == 15


@pytest.mark.parametrize(
    ("name", "stretches"),
    [
        ("by epochs", [5, 5, 5]),
        ("within epochs", [2, 2, 3, 2, 3, 2, 1]),
        ("every second epoch", [10, 5]),
        ("by steps", [4, 4, 4, 2]),
    ],
)
def test_progress_knows_the_steps_and_the_eta_from_the_first_stretch(name, stretches):
    recorder = Recorder(every_n_steps=1)
    fit(trainer=make_trainer(**SETTINGS[name][0]), observers=[recorder])
    steps = recorder.of("step")
    assert [(p.epoch, p.step, p.steps, p.epochs) for p in steps] == [
        (number, step + 1, length, len(stretches))
        for number, length in enumerate(stretches, 1)
        for step in range(length)
    ]
    assert steps[1].eta_seconds > 0 and steps[0].batch_size == 11
    assert (steps[-1].update, steps[-1].max_steps) == (
        (14, 14) if "steps" in name else (None, None)
    )
    assert recorder.of("end")[0].outcome == "finished"


def test_the_records_have_what_the_model_logs_and_the_whole_loss():
    fit(trainer=make_trainer(accumulate_grad_batches=2), dir="run")
    for row in rows(Path("run/epochs.csv")):
        assert float(row["loss"]) == pytest.approx(float(row["train_loss"]))
        assert 0 < float(row["confidence"]) <= 1 and 0 <= float(row["train_acc"]) <= 1


def test_patience_ends_the_training_even_before_min_epochs():
    model, trainer = Classifier(curve=[3.0, 1.0, 2.0, 2.0, 0.0]), make_trainer(max_epochs=5)
    trainer.fit_loop.min_epochs = 5
    options = {"monitor": "scripted", "patience": 2, "smoothing": 0}
    (trial,) = tune(lambda trial: fit(trial, trainer, model, **options))
    assert trial.intermediate_values == {1: 3, 2: 1, 3: 2, 4: 2} and len(model.trained) == 20
    assert (trial.value, trial.user_attrs["yard:outcome"]) == (1, "plateau")


def test_lightnings_early_stopping_is_a_plateau_and_keeps_its_count_on_resume(tmp_path):
    trained = []

    def run(**options):
        stopping = callbacks.EarlyStopping("scripted", patience=2)
        model = Classifier(curve=[3.0, 1.0, 2.0, 2.0, 0.0, 0.0], trained=trained)
        trainer = make_trainer(max_epochs=6, callbacks=[stopping])
        with attempt(tmp_path, **options):
            recorder = Recorder()
            best = fit(None, trainer, model, monitor="scripted", direction="minimize",
                       observers=[recorder])  # fmt: skip
        return best, recorder.of("end")[0].outcome, model

    with pytest.raises(Interrupted):
        run(stop_at_check=18)
    *result, model = run()
    assert result == [1, "plateau"] and len(trained) == 20
    # The checkpoint says that it has ended, and gives the model its last weights.
    *result, again = run()
    assert result == [1, "plateau"] and len(trained) == 20 and same_weights(again, model)


def test_max_time_is_not_a_plateau():
    class Timer(callbacks.Timer):
        def time_elapsed(self, stage=None):
            return trainer.global_step

    trainer = make_trainer(callbacks=[Timer({"seconds": 3})])
    (trial,) = tune(lambda trial: fit(trial, trainer))
    assert trainer.global_step == 3
    assert trial.user_attrs["yard:outcome"] == "finished" and len(trial.intermediate_values) == 1


def test_a_pruned_trial_stops_at_once_and_its_trainer_ends_in_order():
    model, trainer = Classifier(), make_trainer(val_check_interval=2)
    pruner = optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=2)
    (trial,) = tune(lambda trial: fit(trial, trainer, model), pruner=pruner)
    assert trial.state.name == "PRUNED" and list(trial.intermediate_values) == [1, 2]
    assert len(model.trained) == 4 and trainer.state.finished


def test_nan_ends_the_trial_with_its_best_value():
    model = Classifier(curve=[2.0, math.nan, 0.0])
    (trial,) = tune(lambda trial: fit(trial, model=model, monitor="scripted"))
    assert (trial.value, trial.user_attrs["yard:outcome"]) == (2, "diverged")


def test_a_value_left_over_from_an_earlier_validation_is_not_reported():
    class Seldom(Classifier):
        def validation_step(self, batch, index):
            if self.current_epoch != 1:
                super().validation_step(batch, index)

    (trial,) = tune(lambda trial: fit(trial, model=Seldom()))
    assert list(trial.intermediate_values) == [1, 3]


class Clamping(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        for weights in module.parameters():
            weights.data.clamp_(-0.1, 0.1)


@pytest.mark.parametrize(
    "callback",
    [callbacks.WeightAveraging, Clamping, lambda: callbacks.ModelPruning("l1_unstructured")],
)
def test_the_best_weights_are_those_that_were_validated(callback):
    x, y = digits()
    trainer = make_trainer(callbacks=[callback()])
    loaders = (DataLoader(TensorDataset(x, y), batch_size=size) for size in (16, 80))
    best = trialyard.fit_lightning(None, trainer, Classifier(), *loaders, dir="run")
    model = Classifier().eval()
    model.load_state_dict(torch.load("run/attempt-1/best.pt")["model"])
    assert cross_entropy(model.net(x), y).item() == pytest.approx(best, abs=1e-6)


def test_a_higher_limit_goes_on_and_another_model_starts_again(caplog):
    fit(trainer=make_trainer(max_epochs=2), dir="run")
    fit(model=(longer := Classifier()), dir="run", observers=[heard := Recorder()])
    assert [progress.epoch for progress in heard.of("epoch")] == [3]
    assert len(longer.trained) == 15  # The model's own list has been restored, and goes on.
    fit(model=(wider := Classifier(width=9)), dir="run")
    assert len(wider.trained) == 15 and "no longer fits" in caplog.text


def test_trials_never_share_a_folder(tmp_path):
    shared_logger, written = loggers.CSVLogger("logs", version="fixed"), []

    def objective(trial):
        chosen = callbacks.ModelCheckpoint("saved", monitor="val_loss", filename="best")
        default = callbacks.ModelCheckpoint()
        board = loggers.TensorBoardLogger(tmp_path)
        options = {"logger": [shared_logger, board], "enable_checkpointing": True}
        best = fit(trial, make_trainer(callbacks=[chosen, default], **options))
        assert chosen.best_model_score == best
        paths = [chosen.best_model_path, default.best_model_path, board.log_dir]
        written.append([Path(path).absolute() for path in (*paths, shared_logger.log_dir)])
        return best

    for trial, paths in zip(tune(objective, 2), written, strict=True):
        own = trial.user_attrs["yard:dir"]
        assert paths == [
            tmp_path / "saved" / own / "best.ckpt",
            tmp_path / "runs" / own / "lightning/checkpoints/epoch=2-step=15.ckpt",
            tmp_path / "runs" / own / "lightning/lightning_logs/version_0",
            tmp_path / "logs" / own / "lightning_logs/fixed",
        ]
        assert all(map(Path.exists, paths)) and len(rows(paths[3] / "metrics.csv")) == 6


def test_under_slurm_the_runner_keeps_its_signals_and_no_stray_checkpoint_is_used(
    tmp_path, monkeypatch
):
    for name, value in {"NTASKS": 1, "JOB_ID": 7, "JOB_NAME": "tune", "PROCID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    seen = []
    look = callbacks.LambdaCallback(
        on_train_start=lambda *_: seen.extend(map(signal.getsignal, numbers))
    )
    numbers = (signal.SIGTERM, signal.SIGUSR1)
    with attempt(tmp_path) as host:
        (host.folder / "lightning").mkdir()
        (host.folder / "lightning/hpc_ckpt_1.ckpt").write_text("not ours")
        fit(trainer=make_trainer(callbacks=[look]))
    assert seen == list(map(signal.getsignal, numbers))


def test_ctrl_c_outside_the_runner_stays_a_keyboard_interrupt():
    interrupt = callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: os.kill(os.getpid(), signal.SIGINT)
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(trainer=make_trainer(callbacks=[interrupt]))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("progress", [True, False])
def test_only_one_progress_display_is_drawn_and_the_trainer_works_afterwards(progress, capsys):
    trainer, model = make_trainer(callbacks=[callbacks.TQDMProgressBar()]), Classifier()
    before = list(trainer.callbacks)
    fit(trainer=trainer, model=model, progress=progress)
    assert ("Sanity Checking" in capsys.readouterr().out) is not progress
    assert trainer.callbacks == before
    assert trainer.validate(model, Data(), verbose=False)[0]["val_loss"] > 0


def test_pytorch_lightning_works_too_but_not_mixed_with_lightning():
    import pytorch_lightning

    class Model(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(64, 10)

        def training_step(self, batch, index):
            return cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("val_loss", self.training_step(batch, index))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loader = DataLoader(TensorDataset(*digits()), batch_size=40)

    def run(model, epochs):
        trainer = pytorch_lightning.Trainer(max_epochs=epochs, accelerator="cpu")
        return trialyard.fit_lightning(None, trainer, model, loader, loader, dir="run")

    assert run(Model(), 1) > run(Model(), 2) and len(rows(Path("run/epochs.csv"))) == 2
    with pytest.raises(TypeError, match="same package"):
        run(Classifier(), 1)


@pytest.mark.parametrize(
    ("settings", "options", "message", "steps"),
    [
        ({}, {"monitor": "valid_loss"}, r"not logged.*'train_acc', 'train_loss', 'val_loss'", 5),
        ({"limit_val_batches": 0}, {}, r"never validates.*limit_val_batches.*'train_loss'", 1),
        ({"check_val_every_n_epoch": 4}, {}, r"never validates.*check_val_every_n_epoch", 1),
        ({"devices": 2}, {}, r"devices=1", 0),
        ({"strategy": "ddp_spawn"}, {}, r"strategy='auto'", 0),
        ({"callbacks": [callbacks.LearningRateFinder()]}, {}, r"Tuner", 0),
    ],
)
def test_a_mistake_is_named_early(settings, options, message, steps):
    model = Classifier()
    with pytest.raises(ValueError, match=message):
        fit(trainer=make_trainer(**settings), model=model, **options)
    assert len(model.trained) == steps


def test_a_trainer_is_used_once_and_comes_before_the_model():
    fit(trainer=(trainer := make_trainer(max_epochs=1)))
    with pytest.raises(ValueError, match="new Trainer"):
        fit(trainer=trainer)
    with pytest.raises(TypeError, match="must be a Lightning Trainer"):
        trialyard.fit_lightning(None, Classifier(), trainer)


def test_each_worker_of_a_slurm_job_gets_a_port_of_its_own(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, attempt(tmp_path):
        monkeypatch.setenv("MASTER_PORT", port := str(taken.getsockname()[1]))
        job = {"JOB_ID": "1", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
        for name, value in (job | {"NODELIST": "127.0.0.1", "JOB_NAME": "tune"}).items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        try:
            assert fit(None, make_trainer(strategy="ddp", devices=1, max_epochs=1)) > 0
        finally:
            torch.distributed.destroy_process_group()
    assert os.environ["MASTER_PORT"] == port
