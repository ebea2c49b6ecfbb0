"""Scripts for a trial of one rank or several. Each update adds a line to ledger-RANK."""

from objectives import HOLD

RANK_DATA = (
    HOLD
    + """
import torch, trialyard
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
X = torch.randn(166, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, :1] * X[:, 1:2] + X[:, 2:3]).tanh()
TRAIN, VAL = TensorDataset(X[:129], Y[:129]), TensorDataset(X[129:], Y[129:])
mse = nn.functional.mse_loss
"""
)

FIT = (
    RANK_DATA
    + """
def network(noisy):
    layers = [nn.BatchNorm1d(16), nn.Dropout(0.1)] if noisy else []
    model = nn.Sequential(nn.Linear(6, 16), *layers, nn.Tanh(), nn.Linear(16, 1))
    if not noisy:
        model.register_parameter("unused", nn.Parameter(torch.ones(1)))
    return model

def objective(trial):
    noisy = "NOISY" in os.environ
    model = network(noisy)
    rate = trial.suggest_float("lr", 3e-3, 0.3, log=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    def on_update(*_):
        with open(f"ledger-{RANK}", "a") as ledger:
            print(scheduler.last_epoch, file=ledger)
        hold(f"{RANK}-{scheduler.last_epoch}")

    optimizer.register_step_post_hook(on_update)
    print("hello from", RANK)
    train = DataLoader(TRAIN, 32 // SIZE, shuffle=True, drop_last=noisy)
    return trialyard.fit(
        trial, model, optimizer, train=train, val=DataLoader(VAL, 8), loss=mse, epochs=8,
        accumulate=2, scheduler=scheduler, scheduler_step="step",
    )
"""
)

COMMON = (
    RANK_DATA
    + """
import optuna

def network():
    return nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))

def on_update(step):
    with open(f"ledger-{RANK}", "a") as ledger:
        print(step, os.getpid(), file=ledger)
    torch.rand(RANK + 1)  # So that the ranks' generators differ.
    hold(f"{RANK}-{step}")

def rate(trial):
    return trial.suggest_float("lr", 3e-3, 0.3, log=True)
"""
)

LIGHTNING = (
    COMMON
    + """
import lightning

class Module(lightning.LightningModule):
    def __init__(self, lr=0.0):
        super().__init__()
        self.layers, self.lr = network(), lr
    def training_step(self, batch, index):
        on_update(self.global_step)
        return mse(self.layers(batch[0]), batch[1])
    def validation_step(self, batch, index):
        self.log("val_loss", mse(self.layers(batch[0]), batch[1]))
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

def objective(trial):
    trainer = lightning.Trainer(max_epochs=6, devices=SIZE, accelerator="cpu")
    train = DataLoader(TRAIN, 32 // SIZE, shuffle=True, drop_last=True)
    val = DataLoader(TensorDataset(X[130:], Y[130:]), 8)
    return trialyard.fit_lightning(trial, trainer, Module(rate(trial)), train, val)
"""
)

LIGHTNING_LOGS = (
    COMMON
    + """
import lightning

class Module(lightning.LightningModule):
    def __init__(self, way):
        super().__init__()
        self.layers, self.way = network(), way
    def training_step(self, batch, index):
        self.log("trained", float(RANK), on_epoch=True)
        return mse(self.layers(batch[0]), batch[1])
    def on_train_end(self):  # What a scheduler or a callback would read.
        assert self.trainer.callback_metrics["trained"] == 0.5
        assert self.trainer.callback_metrics["other"] == 0.5
    def validation_step(self, batch, index):
        self.log("other", float(RANK), batch_size=1)
        if self.way in ("mean", "sum", "max"):
            value = 1 + 2 * RANK if self.way == "mean" else 2 + RANK
            self.log("val_loss", float(value), reduce_fx=self.way, batch_size=1 + 2 * RANK)
    def on_validation_epoch_end(self):
        if self.way in ("synced", "own"):
            self.log("val_loss", 2.0 + RANK, sync_dist=self.way == "synced")
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def objective(trial):
    trainer = lightning.Trainer(max_epochs=1, devices=SIZE, accelerator="cpu", logger=False)
    module = Module(["mean", "sum", "max", "synced", "own"][trial.number])
    return trialyard.fit_lightning(trial, trainer, module, *[DataLoader(VAL, 99)] * 2)
"""
)

LIGHTNING_SAMPLES = (
    COMMON
    + """
import lightning, torchmetrics

class Mean(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.total, self.kept = network(), torchmetrics.SumMetric(), []
    def training_step(self, batch, index):
        return mse(self.layers(batch[0]), batch[1])
    def validation_step(self, batch, index):
        self.log("val_loss", batch.mean())
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

class Synced(Mean):
    def validation_step(self, batch, index):
        self.log("val_loss", batch.mean(), on_step=True, on_epoch=True, sync_dist=True)

class AtTheEnd(Mean):
    def validation_step(self, batch, index):
        self.total.update(batch + 1)
    def on_validation_epoch_end(self):
        self.log("val_loss", self.total.compute())
        self.total.reset()

class Running(Mean):
    def __init__(self):
        super().__init__()
        self.largest = torchmetrics.MaxMetric()
    def validation_step(self, batch, index):
        self.largest.update(batch)
        self.log("val_loss", self.largest.compute(), reduce_fx="max")

class TwoSets(Mean):
    def validation_step(self, batch, index, dataloader_idx):
        self.log(["val_loss", "other"][dataloader_idx], batch.mean(), add_dataloader_idx=False)

class Helper:
    @staticmethod
    def distinct(module):
        return module.all_gather(torch.cat(module.kept)).unique()

class Gathers(Mean):
    def validation_step(self, batch, index):
        self.kept.append(batch)
    def on_validation_epoch_end(self):
        self.log("val_loss", Helper.distinct(self).mean())

def objective(trial):
    cases = [(Mean, 8), (Mean, 99), (Synced, 8), (AtTheEnd, 8), (Gathers, 8)]
    kind, size = [*cases, (TwoSets, 8), (Running, 8), (Running, 9)][trial.number]
    trainer = lightning.Trainer(max_epochs=1, devices=SIZE, accelerator="cpu", logger=False)
    val = DataLoader(torch.arange(37.0), size, shuffle=kind is Mean)
    data = DataLoader(TRAIN, 99), [val, val] if kind is TwoSets else val
    return trialyard.fit_lightning(trial, trainer, kind(), *data)
"""
)

TRANSFORMERS = (
    COMMON
    + """
import transformers

class Module(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()
    def forward(self, x, labels):
        return {"loss": mse(self.layers(x), labels)}

class Ledger(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        on_update(state.global_step)

def objective(trial):
    arguments = transformers.TrainingArguments(
        learning_rate=rate(trial), num_train_epochs=6, eval_strategy="epoch", use_cpu=True,
        per_device_train_batch_size=32 // SIZE, per_device_eval_batch_size=6,
    )
    samples = [{"x": x, "labels": y} for x, y in zip(X, Y)]
    trainer = transformers.Trainer(
        Module(), arguments, train_dataset=samples[:128], eval_dataset=samples[130:],
        callbacks=[Ledger()],
    )
    return trialyard.fit_transformers(trial, trainer)
"""
)

LORA = (
    COMMON
    + """
import peft, transformers

TOKENS = torch.randint(50, (30, 8), generator=torch.Generator().manual_seed(0))
EVERYTHING = {"input_ids": TOKENS, "labels": TOKENS[:, 0] % 2}
SAMPLES = [dict(zip(EVERYTHING, sample)) for sample in zip(*EVERYTHING.values())]

def save_base(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)

def make_model(base):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2)).train()

def objective(trial):
    model = make_model("base")
    optimizer = torch.optim.AdamW(model.parameters(), rate(trial))
    updates = iter(range(99))
    optimizer.register_step_post_hook(lambda *_: on_update(next(updates)))
    train, val = DataLoader(SAMPLES, 4, shuffle=True), DataLoader(SAMPLES, 7)
    return trialyard.fit(
        trial, model, optimizer, train=train, val=val, epochs=3, checkpoint="trainable"
    )
"""
)
