"""Lightning, with optuna-integration's pruning callback."""

import time
from pathlib import Path

import lightning.pytorch as pl
import optuna
import torch
from optuna_integration import PyTorchLightningPruningCallback
from torch.utils.data import DataLoader, TensorDataset

x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
data = DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), batch_size=32)


class Net(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(4, 2)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Hold(pl.Callback):
    """Lets a test look at the study while a late trial is in an epoch."""

    def on_train_epoch_start(self, trainer, module):
        while Path(f"hold-{trainer.current_epoch + 1}").exists():
            time.sleep(0.05)


def objective(trial):
    torch.manual_seed(trial.number)
    model = Net(trial.suggest_float("lr", 1e-6, 2.0, log=True))
    callbacks = [PyTorchLightningPruningCallback(trial, monitor="val_loss")]
    trainer = pl.Trainer(
        max_epochs=5,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=callbacks + [Hold()] * (trial.number == 3),
    )
    trainer.fit(model, data, data)
    return trainer.callback_metrics["val_loss"].item()


if __name__ == "__main__":
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=3)
    study = optuna.create_study(direction="minimize", pruner=pruner)
    for lr in (1.0, 1.0, 1.0, 1.0, 1e-6):
        study.enqueue_trial({"lr": lr})
    study.optimize(objective, n_trials=5)
    print(len(study.trials), "trials,", study.direction.name)
    print("The slow one was", study.trials[4].state.name)
    print(f"Best: {study.best_value:.3f}")
