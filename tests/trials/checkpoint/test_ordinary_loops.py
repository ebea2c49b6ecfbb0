"""Loops in the shapes of PyTorch's tutorials and public repositories, with ``observe`` added.

Each must resume to the undisturbed result, without training a finished epoch again.
"""

import copy
import math
import random
import time
from argparse import Namespace
from collections import deque, namedtuple
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from training import Recorder, StopAt, attempt, data, network

import trialyard
from trialyard.trials.seeding import seed_trial

X, Y = data().tensors


def loader(samples=24):
    return DataLoader(data(samples), 8, shuffle=True)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def validate(model):
    model.eval()
    with torch.no_grad():
        return cross_entropy(model(X), Y).item()


def train_epoch(batches, model, optimizer):
    model.train()
    return sum(update(optimizer, cross_entropy(model(x), y)) for x, y in batches)


def quickstart(run):
    model = network()
    optimizer, train = optim.SGD(model.parameters(), 0.1, momentum=0.9), loader()
    for _ in run.epochs():
        train_epoch(train, model, optimizer)
        run.report(validate(model))
    return validate(model)


def transfer_learning(run):
    model, since = network(), time.time()
    optimizer = optim.SGD(model.parameters(), 0.1)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 3, gamma=90)  # So the best epoch is early.
    loaders = {"train": loader(), "val": loader(16)}
    with TemporaryDirectory() as folder:
        best_path, best = f"{folder}/best.pt", math.inf
        torch.save(model.state_dict(), best_path)
        for _ in run.epochs():
            for phase in ("train", "val"):
                model.train(phase == "train")
                total = 0.0
                for x, y in loaders[phase]:
                    with torch.set_grad_enabled(phase == "train"):
                        loss = cross_entropy(model(x), y)
                    total += update(optimizer, loss) if phase == "train" else loss.item()
                if phase == "train":
                    scheduler.step()
                elif total < best:
                    best = total
                    torch.save(model.state_dict(), best_path)
            run.report(total)
        model.load_state_dict(torch.load(best_path))
    return validate(model), time.time() > since


def dcgan(run):
    maker, judge = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
    judge = nn.utils.spectral_norm(judge)
    making, judging = (optim.Adam(each.parameters(), 0.01) for each in (maker, judge))
    fixed_noise, images, losses, iterations, train = torch.randn(3, 2), [], [], 0, loader()
    for _ in run.epochs():
        for real, _ in train:
            fake, ones = maker(torch.randn(8, 2)), torch.ones(8, 1)
            scores = judge(torch.cat([real, fake.detach()]))
            update(judging, binary_cross_entropy_with_logits(scores, torch.cat([ones, 0 * ones])))
            losses.append(update(making, binary_cross_entropy_with_logits(judge(fake), ones)))
            if iterations % 4 == 0:
                images.append(maker(fixed_noise).detach())
            iterations += 1
        run.report(losses[-1])
    return losses, torch.stack(images).tolist()


def word_language_model(run):
    model, rate, best, hidden = nn.LSTM(4, 2), 2.0, None, None
    for _ in run.epochs():
        for x, y in zip(X.split(10), Y.split(10), strict=True):
            model.zero_grad()
            output, hidden = model(x, hidden and tuple(each.detach() for each in hidden))
            (loss := cross_entropy(output, y)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            for weights in model.parameters():
                weights.data.add_(weights.grad, alpha=-rate)
        run.report(loss)
        if not best or loss < best - 0.05:
            best = loss.item()
        else:
            rate /= 4
    return best, rate


class Meter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value):
        self.sum, self.count = self.sum + value, self.count + 1


def imagenet(run):
    args, model, meter = Namespace(lr=0.1, best=math.inf), nn.DataParallel(network()), Meter()
    optimizer, train = optim.SGD(model.parameters(), args.lr, 0.9, weight_decay=1e-4), loader()
    for epoch in run.epochs():
        for group in optimizer.param_groups:
            group["lr"] = args.lr * 0.1 ** (epoch // 3)
        meter.update(train_epoch(train, model, optimizer))
        run.report(value := validate(model))
        args.best = min(args.best, value)
        torch.save({"epoch": epoch, "model": model.state_dict()}, "checkpoint.pth")
    return args.best, meter.sum


Transition = namedtuple("Transition", "state reward")


def dqn(run):
    policy = nn.Linear(4, 1)
    target, optimizer = copy.deepcopy(policy), optim.AdamW(policy.parameters(), amsgrad=True)
    memory, steps, state = deque(maxlen=12), 0, torch.zeros(4)
    for _ in run.epochs():
        for _ in range(4):
            steps += 1
            state = state + torch.randn(4) * (random.random() < math.exp(-steps / 20))
            memory.append(Transition(state, state.sum()[None]))
            batch = Transition(*map(torch.stack, zip(*random.choices(memory, k=3), strict=True)))
            goal = batch.reward + 0.9 * target(batch.state).detach()
            loss = update(optimizer, mse_loss(policy(batch.state), goal))
            own = policy.state_dict()
            target.load_state_dict({k: v.lerp(own[k], 0.1) for k, v in target.state_dict().items()})
        run.report(loss)
    return target.weight.tolist()


def nano_gpt(run):
    def get_batch():
        return X[at := torch.randint(40, (8,))], Y[at]

    model, context, scaler = (
        network(),
        nullcontext(),
        torch.amp.GradScaler("cpu", growth_interval=2),
    )
    optimizer, iteration, began = optim.AdamW(model.parameters()), 0, time.time()
    x, y = get_batch()
    for _ in run.epochs():
        for _ in range(3):
            optimizer.param_groups[0]["lr"] = 0.05 * math.cos((iteration := iteration + 1) / 20)
            with context:
                loss = cross_entropy(model(x), y)
            x, y = get_batch()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
            began = max(began, time.time())
        run.report(loss)
    return validate(model), scaler.get_scale()


class EarlyStopping:
    def __init__(self, path):
        self.path, self.best, self.counter = path, None, 0

    def __call__(self, value, model):
        if self.best is None or value < self.best - 0.03:
            self.best, self.counter = value, 0
            torch.save(model.state_dict(), self.path)
        else:
            self.counter += 1


def competition_notebook(run):
    model, history = network(), {"train": [], "val": []}
    optimizer, train = optim.Adam(model.parameters(), 0.05), loader()
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
    writer, stopping = SummaryWriter(run.dir / "board"), EarlyStopping(run.dir / "own.pt")
    for epoch in (bar := tqdm(run.epochs(), disable=True)):
        history["train"].append(train_epoch(tqdm(train, disable=True), model, optimizer))
        history["val"].append(value := validate(model))
        run.report(value)
        writer.add_scalar("val", value, epoch)
        bar.set_postfix(val=value)
        scheduler.step(value)
        stopping(value, model)
    writer.close()
    model.load_state_dict(torch.load(stopping.path))
    return history, stopping.counter, validate(model)


class Trainer:
    def __init__(self, run):
        self.run, self.model, self.train, self.step = run, network(), loader(), 0
        self.optimizer = optim.Adam(self.model.parameters(), 0.05)
        self.scheduler = optim.lr_scheduler.LambdaLR(self.optimizer, lambda _: 1 / (1 + self.step))
        self.average = optim.swa_utils.AveragedModel(self.model)

    def fit(self):
        for epoch in self.run.epochs():
            self.epoch, self.step = epoch, self.step + len(self.train)
            train_epoch(self.train, self.model, self.optimizer)
            self.scheduler.step()
            self.average.update_parameters(self.model)
            self.run.report(validate(self.average))
        return validate(self.average), self.epoch


def trainer_class(run):
    return Trainer(run).fit()


def fixmatch(run):
    model, labelled, unlabelled = network(), loader(16), loader(40)
    optimizer = optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True)
    shadow = {name: weights.detach().clone() for name, weights in model.named_parameters()}
    known, unknown = iter(labelled), iter(unlabelled)
    for _ in run.epochs():
        for _ in range(3):
            try:
                x, y = next(known)
            except StopIteration:
                x, y = next(known := iter(labelled))
            try:
                u, _ = next(unknown)
            except StopIteration:
                u, _ = next(unknown := iter(unlabelled))
            guess = model(u).argmax(1)
            loss = update(optimizer, cross_entropy(model(x), y) + cross_entropy(model(u), guess))
            for name, weights in model.named_parameters():
                shadow[name] = 0.9 * shadow[name] + 0.1 * weights.detach()
        run.report(loss)
    return shadow["0.bias"].tolist()


LOOPS = [
    *(quickstart, transfer_learning, dcgan, word_language_model, imagenet, dqn, nano_gpt),
    *(competition_notebook, trainer_class, fixmatch),
]


@pytest.mark.parametrize("loop", LOOPS)
def test_it_resumes_exactly_and_repeats_no_epoch(loop):
    def train(folder, *observers):
        options = {"direction": "minimize", "tensorboard": False, "observers": observers}
        with attempt(Path(folder).absolute()) as context:
            seed_trial(0)
            with trialyard.observe(None, epochs=5, **options) as run:
                return loop(run), context.runs[0].curve

    expected, heard = train("whole"), Recorder()
    for epoch in (2, 5):
        with suppress(KeyboardInterrupt):
            train("cut", heard, StopAt(epoch))
    assert train("cut", heard) == expected
    assert [progress.epoch for progress in heard.of("epoch")] == [1, 2, 3, 4, 5]
