"""Scripts that several tests run."""

QUICK = """
def objective(trial):
    x, y = trial.suggest_float("x", -5, 5), trial.suggest_float("y", -5, 5)
    with open("ledger", "a") as ledger:
        print(trial.number, file=ledger)
    return x * x + y * y
"""

# `hold(name)` waits for as long as the file hold-NAME exists, with its pid in the file at-NAME.
HOLD = """
import os, pathlib, threading, time

def hold(name, meanwhile=lambda: None):
    if os.path.exists(f"hold-{name}"):
        for thread in threading.enumerate():  # The test may now read the trial's latest reports.
            thread.name == "trialyard-writes" and thread.wait_briefly(thread.periodic)
        # Overwriting the file would make the trials depend on each other.
        print(os.getpid(), file=open(f"at-{name}", "a"), flush=True)
        while os.path.exists(f"hold-{name}"):
            time.sleep(0.01)
            meanwhile()
"""

# A plain objective of four epochs. It can be held before each: TRIAL-EPOCH.
PLAIN = (
    HOLD
    + """
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    for epoch in range(1, 5):
        hold(f"{trial.number}-{epoch}")
        with open("ledger", "a") as ledger:
            print(trial.number, epoch, file=ledger)
        trial.report(x + 1 / epoch, epoch)
        trial.should_prune()
    return x
"""
)

# Real training that draws on every random generator. It can be held in each epoch's second step.
TRAINING = (
    HOLD
    + """
import random, sys
import numpy as np, torch, trialyard
from torch.utils.data import DataLoader, TensorDataset

data = torch.Generator().manual_seed(0)
X = torch.randn(96, 6, generator=data)
Y = (X[:, :1] * X[:, 1:2] + X[:, 2:3]).tanh()
LOADER_WORKERS = int(os.environ.get("LOADER_WORKERS", 0))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0))

def objective(trial):
    width = trial.suggest_int("width", 4, 32, log=True)
    layers = [torch.nn.Linear(6, width), torch.nn.Tanh(), torch.nn.Dropout(0.1)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1))
    rate = trial.suggest_float("lr", 3e-3, 0.5, log=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(
        TensorDataset(X[:64], Y[:64]), batch_size=16, shuffle=True, num_workers=LOADER_WORKERS,
        generator=torch.Generator().manual_seed(trial.number),
    )
    saved = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with trialyard.observe(trial, epochs=10, patience=2, min_delta=0.01, checkpoint=saved) as run:
        for epoch in run.epochs():
            with open("ledger", "a") as ledger:
                print(trial.number, epoch, file=ledger)
            model.train()
            for step, (x, y) in enumerate(run.steps(loader)):
                if step == 1:
                    hold(f"{trial.number}-{epoch}")
                time.sleep(STEP_SECONDS)
                noise = 0.01 * (random.random() + np.random.rand())
                loss = ((model(x + noise) - y) ** 2).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
            model.eval()
            with torch.no_grad():
                run.report(((model(X[64:]) - Y[64:]) ** 2).mean())
            scheduler.step()
    return run.best
"""
)

# Ten epochs, each of which reaches the disk however short it is.
SAVING = TRAINING.replace("patience=2", "patience=None, checkpoint_every=1")

# `fit` in rounds that end in the middle of a pass, with a scheduler and observers that have state.
FITTING = (
    HOLD
    + """
import torch, trialyard
from torch.utils.data import DataLoader, TensorDataset
from trialyard import observers

X = torch.randn(144, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, :1] * X[:, 1:2] + X[:, 2:3]).tanh()

class Ledger(trialyard.Observer):
    epochs = 0

    def on_epoch_start(self, progress):
        self.epochs += 1
        with open("ledger", "a") as ledger:
            print(progress.trial, progress.epoch, file=ledger)

    def on_step_start(self, progress):
        if progress.step == 2:
            hold(f"{progress.trial}-{progress.epoch}")

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]

def objective(trial):
    width = trial.suggest_int("width", 4, 32, log=True)
    layers = [torch.nn.Linear(6, width), torch.nn.Tanh(), torch.nn.Dropout(0.1)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1))
    rate = trial.suggest_float("lr", 3e-3, 0.5, log=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 10 * rate, total_steps=30)
    train = DataLoader(TensorDataset(X[:112], Y[:112]), batch_size=16, shuffle=True)
    ledger, samples, speed = Ledger(), observers.SampleCount(), observers.Speed()
    rate_log = observers.ExamplesPerSecond(every_n_steps=1000)
    best = trialyard.fit(
        trial, model, optimizer, train=train, val=[(X[112:], Y[112:])], epochs=10,
        loss=torch.nn.functional.mse_loss, steps_per_epoch=3, scheduler=scheduler,
        observers=[ledger, samples, speed, rate_log, observers.ElapsedRealTime()],
    )
    trial.set_user_attr("counted", [ledger.epochs, samples.value()["sample_count"]])
    return best
"""
)

# Curves that cross, at next to no cost. It has an optimizer of sorts, and so can pause.
PAUSABLE = (
    HOLD
    + """
import random, trialyard

class Walk:
    param_groups, level = [], 0.0
    def state_dict(self): return {"level": self.level}
    def load_state_dict(self, state): self.level = state["level"]

def objective(trial):
    x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
    with trialyard.observe(trial, epochs=16, checkpoint={"walk": (walk := Walk())}) as run:
        for epoch in run.epochs():
            hold(f"{trial.number}-{epoch}")
            with open("ledger", "a") as ledger:
                print(trial.number, epoch, file=ledger)
            walk.level += random.gauss(0, 0.01)
            run.report((x - 0.3) ** 2 + (0.1 + y) / epoch + walk.level)
    return run.best
"""
)

# A program that reports and saves after each of its six epochs, and resumes from its own file.
PROGRAM = (
    HOLD
    + """
import sys

def train(rate, folder, saved=None):
    done, loss = map(float, pathlib.Path(saved).read_text().split()) if saved else (0, 1)
    for epoch in range(int(done) + 1, 7):
        hold(f"0-{epoch}")
        with open("ledger-0", "a") as ledger:
            print(epoch, file=ledger)
        loss *= 1 - float(rate)
        print(f"epoch {epoch} val_loss={loss}")
        pathlib.Path(folder, "last.txt").write_text(f"{epoch} {loss}")

def objective(trial):
    import trialyard
    trial.suggest_float("lr", 0.01, 0.5)
    words = [sys.executable, "-c", "import sys, tune; tune.train(*sys.argv[1:])", "{lr}", "{dir}"]
    return trialyard.run_command(
        trial, words, monitor="val_loss", epochs=6, resume=["{dir}/last.txt"], weights="last.txt"
    )
"""
)


def story(trials):
    """All of a study that must not depend on what happened to its processes."""
    return [
        (t.number, t.state, t.params, t.values, t.intermediate_values, t.user_attrs["yard:outcome"])
        for t in trials
    ]
