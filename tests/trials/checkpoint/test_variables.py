"""A resumed trial is the same experiment, whatever its loop carries."""

import copy
import csv
import ctypes
import functools
import gzip
import hashlib
import importlib
import itertools
import logging
import math
import multiprocessing
import os
import queue
import random
import re
import shutil
import sqlite3
import sys
import tempfile
import textwrap
import threading
import time
import uuid
import weakref
import zlib
from array import array
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import optuna
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from tqdm import tqdm
from training import Ledger, Recorder, StopAt, attempt, batches, data, network, quick_fit

import trialyard
from trialyard.hpo.worker.run_trial import run_trial
from trialyard.trials.batches import devices_in
from trialyard.trials.checkpoint import loop_snapshot
from trialyard.trials.checkpoint.objects import load_state
from trialyard.trials.context import Decision, Interrupted
from trialyard.trials.seeding import seed_trial

SHARED_LOADER = DataLoader(data(), 8, shuffle=True, generator=torch.Generator())


def forever(items):
    while True:
        yield from items


def loader_of_nodes(items):
    from torchdata import nodes  # The check of a fresh install runs this file without it.

    return nodes.Loader(nodes.IterableWrapper(items))


class Noisy(Dataset):
    def __init__(self):
        self.rng, self.data = np.random.default_rng(), data(16)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.data[index][0] + self.rng.normal(), self.data[index][1]


class Stopper:
    best, waited = math.inf, 0

    def is_done(self, value):
        self.best, self.waited = (value, 0) if value < self.best else (self.best, self.waited + 1)
        return self.waited > 1


# Each habit: its code before the loop, in each step, after the steps, and its result.
HABITS = {
    "warm-up": (
        "step = 0\ngroup = optimizer.param_groups[0]",
        "step += 1\ngroup['lr'] = 0.01 * min(step, 5)",
        "",
        "step",
    ),
    "best so far": (
        "best, kept = math.inf, None",
        "",
        "if value < best: best, kept = value, copy.deepcopy(model.state_dict())",
        "best, kept['0.bias'].tolist()",
    ),
    "state that is no copy": (
        "",
        "",
        "if epoch == 1: live = model.state_dict()",
        "live['0.bias'].tolist()",
    ),
    "history": (
        "history = defaultdict(list)\nrecent = deque(maxlen=2)\nnote = recent.append",
        "history['steps'].append(loss.item())",
        "note(value)",
        "dict(history), list(recent)",
    ),
    "average of the weights": (
        "ema = copy.deepcopy(model)",
        "for e, p in zip(ema.parameters(), model.parameters()): e.data.lerp_(p.data, 0.1)",
        "",
        "ema[0].bias.tolist()",
    ),
    "scheduler": (
        "cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)",
        "",
        "cosine.step()",
        "cosine.last_epoch",
    ),
    "new optimizer": (
        "",
        "",
        "if epoch == 2: optimizer = torch.optim.RMSprop(model.parameters(), 0.01)",
        "type(optimizer).__name__",
    ),
    "new group": (
        "scale = nn.Parameter(torch.ones(()))",
        "(scale * loss.item()).backward()",
        "if epoch == 1: optimizer.add_param_group({'params': [scale]})",
        "scale.item()",
    ),
    "frozen layer": ("", "", "model[0].bias.requires_grad_(epoch > 2)", "0"),
    "cycle": (
        "stream, cycled = itertools.cycle(DataLoader(range(7), shuffle=True)), []",
        "cycled.append(int(next(stream)))",
        "",
        "cycled",
    ),
    "endless generator": (
        "endless, drawn = forever(DataLoader(range(5), shuffle=True)), []",
        "",
        "drawn += map(int, itertools.islice(endless, 3))",
        "drawn",
    ),
    "iterator that is made again": (
        "other, taken = DataLoader(range(4), shuffle=True), []\nrest = iter(other)",
        "try: item = next(rest)\nexcept StopIteration: item = next(rest := iter(other))\n"
        "taken.append(int(item))",
        "",
        "taken",
    ),
    "generators without a seed": (
        "rng, own = np.random.default_rng(), random.Random()\nnoise = rng.random()",
        "noise += rng.random() + own.random() + np.random.default_rng().random()",
        "",
        "noise",
    ),
    "shuffled in place": (
        "rows, order = [[i] for i in range(300)], np.arange(9)",
        "",
        "random.shuffle(rows)\nnp.random.shuffle(order)",
        "rows[:5], order.tolist()",
    ),
    "dataset's generator": (
        "noisy, sums = Noisy(), 0",
        "sums += noisy[0][0].sum().item()",
        "",
        "sums",
    ),
    "the script's loader": (
        "SHARED_LOADER.generator.manual_seed(0)",
        "",
        "first = next(iter(SHARED_LOADER))[0].sum().item()",
        "first",
    ),
    "own early stopping": (
        "stopper = Stopper()",
        "",
        "if stopper.is_done(epoch): break",
        "stopper.waited",
    ),
    "closure": (
        "calls = 0\ndef bump():\n    nonlocal calls\n    calls += 1",
        "bump()",
        "",
        "calls",
    ),
    "gradients without an optimizer": (
        "bare = torch.ones(2, requires_grad=True)",
        "(bare * loss.item()).sum().backward()",
        "",
        "bare.grad.tolist()",
    ),
    "gradients that are never cleared": (
        "free = nn.Parameter(torch.ones(()))\nplain = torch.optim.SGD([free], 0.1)",
        "free.square().backward()\nplain.step()",
        "",
        "free.item()",
    ),
    "hooks": (
        "doubles = model[1].register_forward_hook(lambda *given: 2 * given[-1])",
        "",
        "if epoch == 1: blocks = model[3].bias.register_hook(torch.zeros_like)\n"
        "if epoch == 3: blocks.remove(), doubles.remove()",
        "model[3].bias.tolist()",
    ),
    "pruned weights": (
        "prune.l1_unstructured(side := nn.Linear(9, 9), 'weight', 0.1)",
        "",
        "prune.l1_unstructured(side, 'weight', 0.1)",
        "side.weight_mask.tolist()",
    ),
    "attributes of a parameter": (
        "model[3].weight.age, model[3].weight.ages = 0, []",
        "model[3].weight.age += 1",
        "model[3].weight.ages.append(model[3].weight.age)",
        "model[3].weight.ages",
    ),
    "views": (
        "flat, base = np.zeros(6), torch.zeros(2)",
        "",
        "if epoch == 1: views = [flat[1::2], base.numpy(), (new := np.zeros(3))[1:]]\n"
        "if epoch == 1: views += [(made := torch.zeros(3))[1:]]\n"
        "for view in views: view += 1",
        "flat.tolist(), base.tolist(), new.tolist(), made.tolist()",
    ),
    "queue": (
        "waiting, served = queue.Queue(), []",
        "waiting.put(loss.item())",
        "served.append(waiting.get_nowait())",
        "served",
    ),
    "NumPy's global generator": (
        "",
        "",
        "if epoch == 1: global_rng = np.random.random.__self__\n"
        "mixed = global_rng.rand() + np.random.rand()",
        "mixed",
    ),
    "lambdas": (
        "nested = defaultdict(lambda: defaultdict(lambda: 1.0))",
        "",
        "nested['loss'][epoch] += value",
        "dict(nested['loss'])",
    ),
    "spawned generators": (
        "parent, spawned = np.random.default_rng(0), 0",
        "",
        "spawned += parent.spawn(1)[0].random()",
        "spawned",
    ),
    "a few of many clients": (
        "clients = [{'weights': np.zeros(2), 'seen': []} for _ in range(300)]",
        "",
        "clients[epoch]['weights'] += 1\nclients[299 - epoch]['seen'].append(epoch)",
        "sum(each['weights'][0] + len(each['seen']) for each in clients)",
    ),
    "services": (
        "bar, logger = tqdm(total=9, file=open(os.devnull, 'w')), logging.getLogger('own')\n"
        "lock = threading.Lock()",
        "with lock: bar.update()",
        "logger.debug(value)\nfinished = tqdm(range(2), disable=True)",
        "finished.close()",
    ),
    "steps counted by a bar": (
        "counter = tqdm(file=open(os.devnull, 'w'))",
        "counter.update()",
        "",
        "counter.n",
    ),
    "folder named by the clock": (
        "(out := root / str(time.time_ns())).mkdir()\nnotes = open(out / 'notes', 'w')",
        "print(loss.item(), file=notes)",
        "if epoch == 1: torch.save(value, out / 'best.pt')",
        "torch.load(out / 'best.pt'), notes.close(), (out / 'notes').read_text()",
    ),
    "file named at random": (
        "config = {'name': uuid.uuid4().hex}",
        "",
        "if epoch == 1: np.save(root / f'{config[\"name\"]}.npy', value)",
        "np.load(root / f'{config[\"name\"]}.npy').item()",
    ),
    "temporary files": (
        "scratch, single = tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile()",
        "",
        "if epoch == 1: torch.save(value, f'{scratch.name}/best'), torch.save(value, single.name)",
        "torch.load(f'{scratch.name}/best'), torch.load(single.name)",
    ),
    "renamed file and appended log": (
        "(dated := root / uuid.uuid4().hex).mkdir()\nadded = open(dated / 'log', 'a')",
        "print(loss.item(), file=added)",
        "if epoch == 1: torch.save(value, dated / 'new'), (dated / 'new').replace(dated / 'best')",
        "torch.load(dated / 'best'), added.close(), (dated / 'log').read_text()",
    ),
    "renamed folder": (
        "(drafts := Path(tempfile.mkdtemp(dir=root), 'new')).mkdir()",
        "",
        "if epoch == 1: (drafts / 'a').write_text(str(value)), drafts.rename(f'{drafts}er')",
        "Path(f'{drafts}er/a').read_text()",
    ),
    "mapped file": (
        "mapped = np.memmap(root / 'mapped', np.float32, 'w+', shape=4)",
        "",
        "mapped[epoch - 1] = value",
        "mapped.tolist()",
    ),
    "database in memory": (
        "sql = sqlite3.connect(':memory:').cursor()\nsql.execute('create table t (loss)')",
        "sql.execute('insert into t values (?)', [loss.item()])",
        "",
        "sql.execute('select * from t').fetchall()",
    ),
    "shared count and events": (
        "mp_count = multiprocessing.Value('i')\nflags = threading.Event(), multiprocessing.Event()",
        "mp_count.value += 1 + sum(flag.is_set() for flag in flags)",
        "if epoch < 3: flags[epoch - 1].set()",
        "mp_count.value",
    ),
    "attributes of the trial": (
        "trial.set_user_attr('losses', [])",
        "trial.set_user_attr('losses', [*trial.user_attrs['losses'], loss.item()])",
        "",
        "trial.user_attrs['losses']",
    ),
    "attribute of the run": ("", "run.total = vars(run).get('total', 0) + 1", "", "run.total"),
    "scripted model's mode": (
        "scripted, kept_sum = torch.jit.script(nn.Sequential(nn.Dropout())), 0",
        "kept_sum += scripted(x).sum().item()",
        "if epoch == 1: scripted.eval()",
        "kept_sum",
    ),
    "open log": (
        "table = csv.writer(log := open(root / 'log.csv', 'w'))\ntable.writerow(['loss'])",
        "table.writerow([loss.item()])",
        "",
        "log.close(), (root / 'log.csv').read_text()",
    ),
    "log that is appended to": (
        "(root / 'epochs.txt').write_text('epochs')",
        "",
        "with open(root / 'epochs.txt', 'a') as file: print(epoch, file=file)",
        "(root / 'epochs.txt').read_text()",
    ),
}
LOOP = """
def objective(trial, root):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    train = DataLoader(Subset(data(), np.random.default_rng().permutation(40)[:24]), 8, True)
{0}
    with trialyard.observe(trial, epochs=4, {options}, **QUIET) as run:
        for epoch in run.epochs():
            for x, y in run.steps(train):
                (loss := cross_entropy(model(x), y)).backward()
                UPDATES.append(None)
                if random.random() < 0.7:  # Otherwise the gradients are carried on.
                    optimizer.step()
                    optimizer.zero_grad()
{1}
            run.report(value := loss.item())
{2}
    return run.best, model[3].weight.tolist(), {3}
"""
QUIET = {"progress": False, "tensorboard": False, "csv": False}
UPDATES, STARTS = [], []


def run_attempt(objective, root, **options):
    """Returns the objective's result and its curve, or ``None`` if it was interrupted."""
    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    with attempt(root, **options), suppress(Interrupted):
        seed_trial(1)
        return objective(study.ask(), root), study.trials[0].intermediate_values
    return None


def loop_with(names, options):
    parts = zip(*((HABITS | STATES)[name] for name in names), strict=True)
    code = [textwrap.indent("\n".join(next(parts)), " " * depth) for depth in (4, 16, 12)]
    path = Path(f"loop{len(list(Path().iterdir()))}.py").absolute()
    path.write_text(LOOP.format(*code, ", ".join(next(parts)), options=options))
    namespace = globals() | {"__file__": str(path)}
    exec(compile(path.read_text(), path, "exec"), namespace)
    return namespace["objective"]


USED_BY_THE_LOOPS = (copy, csv, itertools, logging, threading, defaultdict, Subset, tqdm, prune)
USED_BY_THE_LOOPS += (multiprocessing, sqlite3, tempfile, time, uuid, array, OrderedDict)
USED_BY_THE_LOOPS += (ContextVar,)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:.*torch.jit.script")
@pytest.mark.parametrize("seed", range(12))
def test_a_loop_of_many_habits_is_the_same_wherever_it_is_stopped(seed, tmp_path, caplog):
    draw = random.Random(seed)
    names = sorted(
        {*list(HABITS)[seed::12], *draw.sample(sorted(HABITS), 5)}, key=list(HABITS).index
    )
    named = ["True", "{'model': model}", "{'model': model, 'optimizer': optimizer}"][seed % 3]
    by_steps = seed % 2
    objective = loop_with(names, f"checkpoint={named}, resume_steps={by_steps}")
    UPDATES.clear()
    expected, updates = run_attempt(objective, tmp_path / "whole"), len(UPDATES)
    UPDATES.clear()
    for stops in range(20):
        check = draw.randint(5, 9) + 4 * stops  # A replay asks too, for each item.
        if found := run_attempt(objective, tmp_path / "cut", stop_at_check=check):
            break
    assert found == expected, names
    assert stops
    assert len(UPDATES) <= updates + (0 if by_steps else 3 * stops), "Finished epochs ran again."
    assert not [record for record in caplog.records if record.name == "trialyard"]


def assert_resumes(objective, root, stop_at_check):
    expected = run_attempt(objective, root / "whole")
    assert run_attempt(objective, root / "cut", stop_at_check=stop_at_check) is None
    assert run_attempt(objective, root / "cut") == expected


class Totals(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, self.get(key, 0) + value)


class Slotted:
    __slots__ = ("__count", "__extra__")

    def __init__(self):
        self.__count, self.__extra__ = 0, []

    def add(self):
        self.__count += 1
        self.__extra__.append(self.__count)


class CountingRandom(random.Random):
    count = 0


# These are laid out like the habits, but are tried alone, since some would disturb the others.
STATES = {
    "keyed by id": (
        "by_id, sums = {id(p): [] for p in model.parameters()}, defaultdict(int)",
        "for p in model.parameters(): by_id[id(p)].append(epoch); sums[p.data_ptr()] += 1",
        "",
        "list(by_id.values()), list(sums.values())",
    ),
    "order of keys": (
        "plain, ordered = dict.fromkeys('abcde'), OrderedDict.fromkeys('abcde')",
        "",
        "key = next(iter(plain)); plain[key] = plain.pop(key); ordered.move_to_end(key)",
        "list(plain), list(ordered)",
    ),
    "data frames": (
        "import pandas as pd\nmoved = pd.DataFrame({'a': range(9)})\n"
        "long = pd.DataFrame({'a': np.zeros(60001), 'b': 'x'})",
        "",
        "moved.index += 1; long.loc[1 + 7 * epoch, 'a'] = value",
        "moved.to_dict(), long.a.sum()",
    ),
    "mask, bytes and sparse tensor": (
        "masked, numbers = np.ma.zeros(5), array('d', [0] * 99)\n"
        "sparse, rows = torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()",
        "numbers[90] += 1",
        "masked[epoch] = np.ma.masked; sparse.mul_(2); rows.mul_(2)",
        "masked.tolist(), list(numbers), sparse.to_dense().tolist(), rows.values().tolist()",
    ),
    "of a thread or a context": (
        "own, context = threading.local(), ContextVar('count', default=0)\nown.count = 0",
        "own.count += 1; context.set(context.get() + 1)",
        "own.late = getattr(own, 'late', 0) + epoch",
        "own.count, own.late, context.get()",
    ),
    "picture": (
        "from PIL import Image, ImageDraw\npen = ImageDraw.Draw(canvas := Image.new('L', (5, 1)))",
        "",
        "pen.point((epoch, 0), epoch)",
        "canvas.tobytes()",
    ),
    "sum of losses that keeps its graph": (
        "total = 0",
        "total += loss",
        "",
        "total.item(), total.requires_grad",
    ),
    "subclasses": (
        "totals, drawn = Totals(steps=1), CountingRandom(1)",
        "totals['steps'] = 1; drawn.count += 1",
        "",
        "dict(totals), drawn.count",
    ),
    "weights in a vector": (
        "",
        "",
        "if epoch == 1: flat = nn.utils.parameters_to_vector(model.parameters()).detach()\n"
        "if epoch == 1: nn.utils.vector_to_parameters(flat, model.parameters())\nflat.mul_(0.9)",
        "flat.tolist()",
    ),
    "tied later": (
        "twin = copy.deepcopy(model)",
        "",
        "if epoch == 1: twin[0].weight.data = model[0].weight.data",
        "twin[0].weight.tolist()",
    ),
    "untied later": (
        "first = model.state_dict()",
        "",
        "model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3)",
        "first['0.weight'].tolist()",
    ),
    "another dtype": (
        "",
        "",
        "if epoch == 1: optimizer = torch.optim.SGD(model.double().parameters(), 0.1)\n"
        "if epoch == 1: train = DataLoader([(a.double(), b) for a, b in train.dataset], 8)",
        "0",
    ),
    "generator of ever longer pieces": (
        "def starts(at=0):\n"
        "    while True: yield (at := at + sizes['piece']), model[0].bias.dtype\n"
        "sizes, pieces = {'piece': 1}, starts()",
        "start = next(pieces)",
        "sizes['piece'] += 1",
        "start",
    ),
    "id that breaks ties": (
        "top = []",
        "",
        "top.append((value, id(kept := [epoch]), kept))",
        "[kept for *_, kept in top]",
    ),
    "moment of the optimizer": (
        "",
        "",
        "if epoch == 1: moment = optimizer.state[model[3].bias]['exp_avg']\nmoment.mul_(0.5)",
        "moment.tolist()",
    ),
    "state of one parameter": (
        "",
        "",
        "if epoch == 1: own = optimizer.state[model[3].bias]\nown['exp_avg'] = own['exp_avg'] / 2",
        "0",
    ),
    "optimizer's hook": (
        "def shrink(*_): model[3].weight.data.mul_(0.5)",
        "",
        "if epoch == 1: optimizer.register_step_post_hook(shrink)",
        "0",
    ),
    "iterator that is reset": (
        "cells, read = np.nditer(np.arange(50)), []",
        "read.append(int(next(cells)))",
        "if epoch == 1: cells.reset()",
        "read",
    ),
    "private slots": ("slotted = Slotted()", "slotted.add()", "", "slotted.__extra__"),
    "expanded": ("one = torch.zeros(1)\nmany = one.expand(3)", "one += 1", "", "many.tolist()"),
    "rate as a tensor": (
        "optimizer = torch.optim.Adam(model.parameters(), rate := torch.tensor(0.05))",
        "rate.mul_(0.9)",
        "",
        "0",
    ),
}


@pytest.mark.parametrize("named", ["True", "{'model': model, 'optimizer': optimizer}"])
@pytest.mark.parametrize("name", STATES)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_state_that_equal_items_do_not_show_is_resumed(name, named, tmp_path, caplog):
    assert_resumes(loop_with([name], f"checkpoint={named}"), tmp_path, 10)
    assert not [record for record in caplog.records if record.name == "trialyard"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("check", [3, 8])
def test_a_librarys_loader_that_is_its_own_iterator_starts_each_pass_anew(check, tmp_path):
    from lightning.pytorch.utilities import CombinedLoader

    def objective(trial, root):
        both, seen = CombinedLoader([DataLoader(range(3), shuffle=True)]), []
        with trialyard.observe(trial, epochs=3, resume_steps=True, **QUIET) as run:
            for epoch in run.epochs():
                for (index,), *_ in run.steps(both):
                    seen.append(int(index))
                run.report(epoch)
        assert sorted(seen) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
        return seen

    assert_resumes(objective, tmp_path, check)


def test_an_iterator_of_a_named_loader_of_nodes_goes_on_from_its_place(tmp_path):
    def objective(trial, root):
        items, seen = iter(loader := loader_of_nodes(range(9))), []
        with trialyard.observe(trial, epochs=3, checkpoint={"data": loader}, **QUIET) as run:
            for epoch in run.epochs():
                seen.append(next(items))
                run.report(epoch)
        return seen

    assert_resumes(objective, tmp_path, 2)


def test_a_class_that_a_library_makes_on_first_use_is_made_again(tmp_path, caplog):
    def objective(trial, root):
        model = network()
        with trialyard.observe(trial, epochs=3, **QUIET) as run:
            for epoch in run.epochs():
                vars(model).setdefault("output_class", make_class("torch"))
                run.report(epoch)

    def make_class(module):
        return type("Output", (), {"__module__": module, "__qualname__": "make.<locals>.Output"})

    assert_resumes(objective, tmp_path, 2)
    assert "not resumable" not in caplog.text


def test_a_tensor_that_the_loop_replaces_may_start_with_another_value(tmp_path, caplog):
    """As a metric's sum does, which Lightning has restored by then."""
    starts = iter([0.0, 0.0, 5.0])

    def objective(trial, root):
        meter = SimpleNamespace(total=torch.tensor(next(starts)))
        with trialyard.observe(trial, epochs=3, **QUIET) as run:
            for epoch in run.epochs():
                meter.total = meter.total + epoch
                run.report(meter.total)

    assert_resumes(objective, tmp_path, 2)


def test_an_import_in_the_objective_leaves_the_trials_draws_alone(tmp_path, monkeypatch):
    def objective(trial):
        importlib.import_module("seeds_and_draws")
        with FakeTensorMode():  # torch.compile imports modules while it traces.
            importlib.import_module("empty")
        return random.random() + np.random.rand() + torch.rand(()).item()

    def value():
        with attempt(tmp_path) as context:
            context.info = replace(context.info, seed=1)
            return run_trial(objective, optuna.create_study().ask(), context)[0].values

    text = "import numpy, random, torch\nrandom.random(), numpy.random.seed(3), torch.rand(1)"
    (tmp_path / "seeds_and_draws.py").write_text(text)
    (tmp_path / "empty.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    first = value()
    assert first
    assert value() == first


COMPILES = """
import torch, trialyard

def objective(trial):
    model = torch.compile(torch.nn.Linear(2, 1), backend="aot_eager")
    data = [(torch.ones(4, 2), torch.ones(4, 1))]
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss()
    return trialyard.fit(trial, model, optimizer, train=data, val=data, loss=loss, epochs=2)
"""


def test_a_workers_first_trial_can_import_all_that_torch_compile_needs(yard):
    yard.write("tune.py", COMPILES)
    yard("run", "tune.py", "--direction=minimize", "--trials=1")
    assert [trial.state.name for trial in yard.trials()] == ["COMPLETE"]


def test_epochs_may_be_taken_by_next_and_through_an_iterators_class(tmp_path):
    class Wrapper:
        def __init__(self, items):
            self.items = items

        def __next__(self):
            return next(self.items)

    def objective(trial, root):
        seen = []
        with trialyard.observe(trial, epochs=4) as run:
            epochs = Wrapper(run.epochs())
            while epoch := next(epochs, None):
                seen.append(epoch)
                trained.append(epoch)
        return seen

    trained = Ledger()
    assert_resumes(objective, tmp_path, 3)
    assert trained == [1, 2, 3, 4] * 2


def test_torchs_settings_are_as_the_loop_left_them(tmp_path):
    def objective(trial, root):
        kinds = []
        try:
            with trialyard.observe(trial, epochs=4) as run:
                for _ in run.epochs():
                    kinds.append((torch.ones(1).dtype, torch.backends.cudnn.benchmark))
                    if len(kinds) == 1:
                        torch.set_default_dtype(torch.float64)
                        torch.backends.cudnn.benchmark = True
        finally:
            torch.set_default_dtype(torch.float32)
            torch.backends.cudnn.benchmark = False
        return kinds

    assert_resumes(objective, tmp_path, 3)


def test_the_environment_is_as_the_loop_left_it(tmp_path, monkeypatch):
    def objective(trial, root):
        monkeypatch.setenv("STAGE", "warm-up")
        monkeypatch.setenv("FROZEN", "1")
        monkeypatch.setenv("SLOT", slots.pop())
        seen = []
        with trialyard.observe(trial, epochs=4) as run:
            for epoch in run.epochs():
                seen.append((os.environ["STAGE"], os.getenv("FROZEN")))
                if epoch == 1:
                    os.environ.update(STAGE="main")
                    del os.environ["FROZEN"]
        return seen, os.environ["SLOT"]

    slots = ["second", "first", "second"]  # What the loop has not changed stays the attempt's own.
    assert_resumes(objective, tmp_path, 3)


def test_a_sum_over_folds_includes_those_that_had_finished(tmp_path):
    def fold(trial, offset):
        with trialyard.observe(trial, epochs=3) as run:
            for epoch in run.epochs():
                run.report(loss := offset + 1 / epoch)
                if offset == 1 and epoch == 2:
                    return 10 * loss
        return loss

    assert_resumes(lambda trial, _: sum(fold(trial, i) for i in range(3)), tmp_path, 7)


def test_a_loop_without_torch_is_paused_and_resumed(tmp_path):
    from sklearn.linear_model import SGDClassifier

    x, y = (each.numpy() for each in data().tensors)

    def objective(trial, root):
        model, weights = SGDClassifier(), np.zeros(4)
        with trialyard.observe(trial, epochs=4) as run:
            for _ in run.epochs():
                UPDATES.append(None)
                weights += model.partial_fit(x, y, classes=[0, 1]).coef_[0]
                run.report(weights.sum())
        return weights.tolist()

    expected = run_attempt(objective, tmp_path / "whole")
    UPDATES.clear()
    with attempt(tmp_path / "cut") as context, pytest.raises(Interrupted):
        context.judge = lambda result: Decision.PAUSE if result.run.can_pause else Decision.CONTINUE
        seed_trial(1)
        objective(optuna.create_study().ask(), None)
    assert (run_attempt(objective, tmp_path / "cut"), len(UPDATES)) == (expected, 4)


def test_data_that_does_not_change_is_not_saved_and_the_last_batch_neither():
    def loop(rows):
        with trialyard.observe(None, epochs=2, direction="minimize", dir="run") as run:
            for _ in run.epochs():
                for batch in rows.clone().split(500):
                    part = rows[: len(batch)]
                run.report(1.0)
        return part

    assert len(loop(torch.zeros(1000, 1000))) == 500
    assert max(path.stat().st_size for path in Path("run").rglob("resume-*")) < 50_000


def test_what_the_set_up_deletes_is_put_back(tmp_path):
    def objective(trial, root):
        shutil.rmtree(folder := root / "out", ignore_errors=True)
        folder.mkdir()
        with trialyard.observe(trial, epochs=3) as run:
            for epoch in run.epochs():
                torch.save(epoch, folder / f"{epoch}.pt")
                os.utime(folder / f"{epoch}.pt", (0, 0))
                run.report(1.0)
        return sorted(path.name for path in folder.iterdir())

    assert_resumes(objective, tmp_path, 3)


def test_a_header_that_the_set_up_appends_is_there_once(tmp_path):
    def objective(trial, root):
        root.mkdir(exist_ok=True)
        with (root / "log").open("a") as log, trialyard.observe(trial, epochs=4) as run:
            print("epoch", file=log)
            for epoch in run.epochs():
                print(epoch, file=log)
                run.report(1.0)
        return (root / "log").read_text()

    assert_resumes(objective, tmp_path, 3)


def test_a_folder_that_the_trial_removes_in_the_end_is_there_for_its_resume(tmp_path):
    def objective(trial, root):
        (folder := root / "scratch").mkdir()
        try:
            with trialyard.observe(trial, epochs=3) as run:
                for epoch in run.epochs():
                    torch.save(epoch, folder / f"{epoch}.pt")
                    run.report(1.0)
            return [torch.load(path) for path in sorted(folder.iterdir())]
        finally:
            shutil.rmtree(folder)

    assert_resumes(objective, tmp_path, 3)


def test_a_temporary_folder_holds_what_it_held_and_a_kept_path_leads_there(tmp_path):
    def objective(trial, root):
        with (
            tempfile.TemporaryDirectory(dir=root) as folder,
            trialyard.observe(trial, epochs=4) as run,
        ):
            best = Path(folder, "none")
            for epoch in run.epochs():
                if epoch < 3:
                    best.unlink(missing_ok=True)
                    (best := Path(folder, f"best-{epoch}")).write_text(str(epoch))
                run.report(1.0)
            return best.read_text(), [path.name for path in Path(folder).iterdir()]

    for name in ("whole", "cut"):
        (tmp_path / name).mkdir()
    assert_resumes(objective, tmp_path, 4)


def test_a_file_that_c_code_writes_into_a_temporary_folder_is_kept(tmp_path):
    # Not at the top, since the check of the bare wheel imports this file.
    from safetensors.torch import load_file, save_file

    def objective(trial, root):
        with tempfile.TemporaryDirectory() as folder, trialyard.observe(trial, epochs=4) as run:
            for epoch in run.epochs():
                if epoch == 1:
                    save_file({"weight": torch.ones(1)}, f"{folder}/model.safetensors")
            return load_file(f"{folder}/model.safetensors")["weight"].item()

    assert_resumes(objective, tmp_path, 3)


def test_the_files_of_finished_folds_are_kept(tmp_path):
    def objective(trial, root):
        root.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as folder, (root / "log").open("w") as log:

            def train_fold(fold):
                print(fold, file=log)
                return Path(folder, f"fold{fold}").write_text("weights")

            trialyard.cross_validate(trial, train_fold, folds=4)
            saved = sorted(file.name for file in Path(folder).iterdir())
        return saved, (root / "log").read_text()

    assert_resumes(objective, tmp_path, 3)


def test_an_object_that_makes_its_handle_on_first_use_is_no_obstacle(tmp_path):
    def objective(trial, root):
        table = SimpleNamespace(handle=None)
        with trialyard.observe(trial, epochs=4) as run:
            for _ in run.epochs():
                table.handle = table.handle or ctypes.c_void_p(1)
        return table.handle.value

    assert_resumes(objective, tmp_path, 3)


@pytest.mark.parametrize("opened", [partial(gzip.open, mode="wt"), partial(ZipFile, mode="w")])
def test_a_trial_that_writes_an_archive_starts_again(opened, tmp_path, caplog):
    def objective(trial, root):
        with opened("log.z") as archive, trialyard.observe(trial, epochs=4) as run:
            for epoch in run.epochs():
                trained.append((epoch, archive))

    trained = Ledger()
    assert_resumes(objective, tmp_path, 3)
    assert [epoch for epoch, _ in trained[4:]] == [1, 2, 1, 2, 3, 4]
    assert "`archive` can't be saved" in caplog.text


def test_a_list_that_all_trials_add_to_is_not_put_back(tmp_path):
    def objective(trial):
        own = []
        with trialyard.observe(trial, epochs=2) as run:
            for epoch in run.epochs():
                results.append(epoch), own.append(epoch)
                run.report(1.0)
        return len(own)

    results, study = [], optuna.create_study()
    with attempt(tmp_path, stop_at_check=2) as context, pytest.raises(Interrupted):
        run_trial(objective, study.ask(), context)
    results.append("another trial's")
    with attempt(tmp_path) as context:
        assert run_trial(objective, study.ask(), context)[0].values == [2]
    assert results == [1, "another trial's", 2]


SCRIPT = """
class Config:
    rate = 0.0

args, rows, rng, table = SimpleNamespace(), [], np.random.default_rng(0), np.zeros(50_000)

@functools.cache
def load(epoch):
    return epoch

def train():
    global step, kept
    step, kept = step + 1, copy.deepcopy(args)
    args.rate *= 0.5
    Config.rate += rng.random() + next(stream).item()
    table[random.randrange(50_000)] += 1

def objective(trial):
    global step, stream
    step, args.rate, stream = 0, 1.0, itertools.cycle(DataLoader(range(9), shuffle=True))
    with trialyard.observe(trial, epochs=4) as run:
        for epoch in run.epochs():
            train()
            rows.append(load(epoch))
            run.report(step + args.rate + Config.rate + kept.rate + table.sum())
    return run.best
"""


def test_what_the_loop_does_to_the_scripts_variables_is_put_back_in_a_new_process(
    tmp_path, monkeypatch, caplog
):
    def run_script(root, earlier_rows, **options):
        monkeypatch.setattr(loop_snapshot, "_INTERPRETER", os.urandom(8))
        exec(SCRIPT, script := globals() | {"SimpleNamespace": SimpleNamespace})
        script["rows"] += earlier_rows
        with attempt(root, seed=1, **options) as context, suppress(Interrupted):
            result, _ = run_trial(script["objective"], optuna.create_study().ask(), context)
            return result.values, script["rows"], len(context.counted)
        return None

    values, _, _ = run_script(tmp_path / "whole", [])
    assert run_script(tmp_path / "cut", ["first"], stop_at_check=3) is None
    assert run_script(tmp_path / "cut", ["a", "b"]) == (values, ["a", "b", 1, 2, 3, 4], 3)
    assert "not resumable" not in caplog.text


@pytest.mark.parametrize(("check", "kept"), [(3, None), (7, 1), (15, 2)])
def test_an_observer_keeps_what_it_made_at_its_start_and_since(check, kept, tmp_path, caplog):
    def objective(trial, root):
        class Steers(trialyard.Observer):
            def on_start(self, progress):
                STARTS.append(progress.epoch)
                self.first_rate, self.heard = optimizer.param_groups[0]["lr"], []
                self.log = (root / "log.csv").open("w")
                self.table = csv.writer(self.log)
                optimizer.param_groups[0]["lr"] = 0.5

            def on_epoch(self, progress):
                values.append(progress.metrics["val_loss"])
                self.heard.append(progress)
                self.table.writerow(values)
                optimizer.param_groups[0]["lr"] = self.first_rate / (1 + len(self.heard))

        values, optimizer = [], torch.optim.SGD((model := network()).parameters(), 0.1)
        try:
            quick_fit(trial, model, optimizer, observers=[observer := Steers()])
        finally:
            observer.log.close()
        return values, (root / "log.csv").read_text()

    STARTS.clear()
    assert_resumes(objective, tmp_path, check)
    assert STARTS[-1] == kept
    assert not [record for record in caplog.records if record.name == "trialyard"]


@pytest.mark.parametrize("check", [2, 6])
def test_a_caller_that_holds_a_new_list_across_the_steps_adds_to_the_right_one(check, tmp_path):
    def train_epoch(run):
        total = 0
        for number in run.steps(range(3)):
            total += number
        return total

    def objective(trial, root):
        history = defaultdict(list)
        with trialyard.observe(trial, epochs=3, resume_steps=True) as run:
            for _ in run.epochs():
                history["loss"].append(train_epoch(run))
                run.report(len(history["loss"]))
        return history

    assert_resumes(objective, tmp_path, check)


def test_a_variable_that_is_back_at_its_first_value_within_an_epoch_resumes_with_that(tmp_path):
    def objective(trial, root):
        pending, updates = 0, []
        with trialyard.observe(trial, epochs=3, resume_steps=True) as run:
            for epoch in run.epochs():
                for step in run.steps(range(3)):
                    if not (pending := (pending + 1) % 2):
                        updates.append((epoch, step))
                run.report(1.0)
        return updates

    assert_resumes(objective, tmp_path, 6)


def test_gradients_that_the_loop_always_drops_are_not_saved():
    optimizer = torch.optim.SGD((model := nn.Linear(1000, 100)).parameters(), 0.1)
    saved = {"model": model, "optimizer": optimizer}
    with trialyard.observe(
        None, epochs=1, direction="minimize", dir="run", checkpoint=saved
    ) as run:
        for _ in run.epochs():
            for x in run.steps(torch.ones(2, 1000)):
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
            run.report(1.0)
    assert next(Path("run").rglob("resume-1.pt")).stat().st_size < 100_000
    torch.save(model.bias.grad, "gradient.pt")  # Following it has left no mark on it.
    assert torch.load("gradient.pt").equal(model.bias.grad)


def test_an_observer_hears_the_true_start_if_the_checkpoint_does_not_fit(tmp_path):
    with attempt(tmp_path, stop_at_check=7), pytest.raises(Interrupted):
        quick_fit()
    with attempt(tmp_path):
        quick_fit(model=network(width=9), observers=[heard := Recorder()])
    assert [progress.epoch for progress in heard.of("start")] == [1, None]


def carries_a_new_generator(trial, root):
    numbers = None
    with trialyard.observe(trial, epochs=3) as run:
        for _ in run.epochs():
            numbers = numbers or (n * n for n in range(9))
            run.report(next(numbers))
    return run.best


def caches_what_it_draws(trial, root):
    drawn, total = functools.lru_cache(lambda key: random.random()), 0
    with trialyard.observe(trial, epochs=3) as run:
        for epoch in run.epochs():
            run.report(total := total + drawn(epoch % 2))
    return total


def cycles_in_a_tuple(trial, root):
    streams = (itertools.cycle(DataLoader(range(9))),)
    with trialyard.observe(trial, epochs=3) as run:
        for _ in run.epochs():
            run.report(next(streams[0]))
    return run.best


def fills_a_queue_of_c(trial, root):
    waiting = queue.SimpleQueue()
    with trialyard.observe(trial, epochs=3) as run:
        for epoch in run.epochs():
            waiting.put(epoch)
            run.report(waiting.qsize())
    return run.best


def draws_by_a_method(trial, root):
    numbers = (n * n for n in range(9))
    with trialyard.observe(trial, epochs=3) as run:
        for _ in run.epochs():
            run.report(numbers.send(None))
    return run.best


def plays_by_its_model(trial, root):
    def episodes(policy):
        seen = torch.ones(1)
        while True:
            yield (seen := policy(seen).detach())

    played = enumerate(episodes(layer := nn.Linear(1, 1)))
    with trialyard.observe(trial, epochs=3) as run:
        for _ in run.epochs():
            layer.bias.data += 1
            run.report(next(played)[1])
    return run.best


def keys_by_a_new_layer(trial, root):
    layer, steps = None, defaultdict(int)
    with trialyard.observe(trial, epochs=3) as run:
        for _ in run.epochs():
            layer = layer or nn.Linear(1, 1)
            steps[id(layer)] += 1
            run.report(steps[id(layer)])
    return run.best


def hashes_what_it_sees(trial, root):
    seen = hashlib.sha256()
    with trialyard.observe(trial, epochs=3) as run:
        for epoch in run.epochs():
            seen.update(bytes(epoch))
            run.report(seen.digest()[0])
    return run.best


def compresses_what_it_sees(trial, root):
    packer = zlib.compressobj()
    with trialyard.observe(trial, epochs=3) as run:
        for epoch in run.epochs():
            packer.compress(bytes(range(epoch)))
            run.report(epoch)
    return packer.flush()


def runs_an_inner_study(trial, root):
    inner = optuna.create_study()
    with trialyard.observe(trial, epochs=3) as run:
        for epoch in run.epochs():
            inner.tell(inner.ask(), epoch)
            run.report(len(inner.trials))
    return inner.best_value


def adds_tokens(trial, root):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.BPE())
    with trialyard.observe(trial, epochs=3) as run:
        for epoch in run.epochs():
            words.add_tokens([f"word{epoch}"])
            run.report(words.get_vocab_size())
    return run.best


def resizes_an_array(trial, root):
    values = np.zeros(1)
    with trialyard.observe(trial, epochs=3) as run:
        for epoch in run.epochs():
            values.resize(epoch + 1, refcheck=False)
            run.report(len(values))
    return run.best


def counts_its_epochs(trial, root):
    with trialyard.observe(trial, epochs=3) as run:
        for index, _ in enumerate(run.epochs()):
            run.report(index)
    return run.best


def counts_through_a_bar(trial, root):
    with trialyard.observe(trial, epochs=3) as run:
        bar = run.epochs()
        bar = tqdm(
            bar,
            disable=True,
        )
        for index, _ in enumerate(bar):
            run.report(index)
    return run.best


def collects_in_a_comprehension(trial, root):
    with trialyard.observe(trial, epochs=3) as run:
        return [run.report(epoch) or epoch for epoch in run.epochs()]


def collects_in_a_sum(trial, root):
    with trialyard.observe(trial, epochs=3) as run:
        return sum(run.report(epoch) or epoch for epoch in run.epochs())


def changes_the_class_of_a_layer(trial, root):
    layer = nn.Linear(2, 2)
    with trialyard.observe(trial, epochs=3) as run:
        for epoch in run.epochs():
            if epoch == 1:
                nn.utils.parametrizations.spectral_norm(layer)
            run.report(layer.weight.sum())
    return run.best


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (carries_a_new_generator, "`numbers`"),
        (caches_what_it_draws, "`drawn`"),
        (fills_a_queue_of_c, "`waiting`"),
        (cycles_in_a_tuple, "`streams"),
        (draws_by_a_method, "send"),
        (plays_by_its_model, "`played`"),
        (keys_by_a_new_layer, "id() of an object"),
        (hashes_what_it_sees, "`seen`"),
        (compresses_what_it_sees, "`packer`"),
        (runs_an_inner_study, "`inner"),
        pytest.param(adds_tokens, "`words", marks=pytest.mark.slow),
        (resizes_an_array, "`values`"),
        (counts_its_epochs, "enumerate"),
        (counts_through_a_bar, "enumerate"),
        (collects_in_a_comprehension, "`for` statement"),
        (collects_in_a_sum, "`for` statement"),
        (changes_the_class_of_a_layer, "`layer`"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_trial_starts_again(
    objective, cause, tmp_path, caplog
):
    with attempt(tmp_path / "said") as context:
        objective(optuna.create_study().ask(), None)
    assert not context.runs[0].can_pause
    assert (caplog.text.count("not resumable"), cause in caplog.text) == (1, True)
    assert_resumes(objective, tmp_path, 3)
    for _ in range(4):
        assert run_attempt(objective, tmp_path / "again", stop_at_check=2) is None
    with pytest.raises(RuntimeError, match=f"started again 3 times.*{re.escape(cause)}"):
        run_attempt(objective, tmp_path / "again")


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_variables_that_the_study_has_not_signed_are_not_unpickled(tmp_path, caplog):
    def objective(trial, root):
        carried = []
        with trialyard.observe(trial, epochs=3) as run:
            for epoch in run.epochs():
                carried.append(Trap())
                run.report(epoch)
        return len(carried)

    for key, is_loaded in ((b"another study's", False), (b"own", True)):
        run_attempt(objective, tmp_path / key.hex(), stop_at_check=3, secret=key)
        assert run_attempt(objective, tmp_path / key.hex(), secret=b"own")[0] == 3
        assert Path("unpickled").exists() == is_loaded
    assert caplog.text.count("not saved by this study") == 1


class Annealed(nn.Linear):
    noise = 3.0

    def forward(self, x):
        if self.training:
            self.noise *= 0.9
        return super().forward(x + self.noise * torch.randn_like(x))


class Stream(IterableDataset):
    def __init__(self):
        self.generator, self.passes, self.data = torch.Generator().manual_seed(3), 0, data(24)

    def __iter__(self):
        self.passes += 1
        order = torch.randperm(24, generator=self.generator).roll(self.passes)
        return (self.data[index] for index in order)


def with_outside_parameter():
    model, scale = network(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), scale], 0.05)
    return {
        "model": model,
        "optimizer": optimizer,
        "loss": lambda o, t: cross_entropy(o * scale, t),
    }


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        super().__init__(optimizer)

    def get_lr(self):
        self.later.step()
        return self.later.get_last_lr()


def with_inner_scheduler():
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    options = {"scheduler": WarmUp(optimizer), "scheduler_step": "epoch"}
    return {"model": model, "optimizer": optimizer, **options}


class Wrapper(torch.optim.Optimizer):
    """It shares its groups with the optimizer inside it, as Lookahead and SAM do."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.1)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


class WrapperByProperty(torch.optim.Optimizer):
    param_groups = property(lambda self: self.inner.param_groups)

    def __init__(self, parameters):
        self.inner, self.state, self.defaults = torch.optim.Adam(parameters, 0.1), {}, {}
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def step(self):
        self.inner.step()


def with_wrapped_optimizer(kind=Wrapper):
    optimizer = kind((model := network()).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def with_counting_metric():
    calls = itertools.count()
    return {"metrics": {"late": lambda o, t: next(calls)}, "monitor": "val_late"}


FITS = {
    "optimizer inside an optimizer": with_wrapped_optimizer,
    "groups that are a property": partial(with_wrapped_optimizer, WrapperByProperty),
    "metric that counts its calls": lambda: with_counting_metric() | {"direction": "minimize"},
    "scheduler inside a scheduler": with_inner_scheduler,
    "attribute, random in evaluation": lambda: {"model": Annealed(4, 2)},
    "dataset's generator": lambda: {"train": DataLoader(Noisy(), 4), "val": DataLoader(Noisy(), 8)},
    "torchdata's nodes": lambda: {"train": loader_of_nodes(batches(32))},
    "stream": lambda: {"train": DataLoader(Stream(), 6)},
    "stream in rounds": lambda: {"train": DataLoader(Stream(), 6), "steps_per_epoch": 3},
    "traced model": lambda: {"model": torch.jit.trace(network(dropout=0), torch.ones(2, 4))},
    "lazy layer": lambda: {"model": nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2))},
    "parameter outside the model": with_outside_parameter,
}


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("name", FITS)
def test_fit_saves_what_changes_on_the_model_the_loss_and_the_data(name, tmp_path, caplog):
    def objective(trial, root):
        return quick_fit(trial, **FITS[name](), **QUIET)

    for check in (2, 3, 10):
        assert_resumes(objective, tmp_path / str(check), check)
    assert "no longer fits" not in caplog.text and "not resumable" not in caplog.text


def test_fit_resumes_within_a_loader_that_accelerate_has_prepared(tmp_path):
    from accelerate.data_loader import prepare_data_loader

    def objective(trial, root):
        train = prepare_data_loader(DataLoader(data(), 8, shuffle=True), None, 1, 0)
        return quick_fit(trial, train=train, epochs=3)

    assert_resumes(objective, tmp_path, 10)


def test_fit_tells_a_stream_its_epoch():
    class Told(Stream):
        def set_epoch(self, epoch):
            told.append(epoch)

    told = []
    quick_fit(train=DataLoader(Told(), 6))
    assert told == [0, 1, 2]


GLOBAL = {"steps": 0}


class ReadsAGlobal(nn.Linear):
    def forward(self, x):
        GLOBAL["steps"] += self.training
        return super().forward(x) * GLOBAL["steps"]


def with_a_global(trial, root):
    GLOBAL["steps"] = 0
    return quick_fit(trial, ReadsAGlobal(4, 2))


def with_another_order(trial, root):
    """As with a vocabulary from a set, in a process with another hash seed."""
    order = 1 if (root / "began").exists() else -1
    (root / "began").touch()
    train = [(torch.arange(20)[::1].roll(order), torch.arange(20) % 2)]
    nn.init.zeros_((model := nn.Embedding(20, 2)).weight)
    return round(quick_fit(trial, model, train=train, val=train), 5)


@pytest.mark.parametrize("objective", [with_a_global, with_another_order])
def test_a_resume_that_is_not_the_same_starts_again_and_ends_the_pausing(
    objective, tmp_path, caplog
):
    expected, _ = run_attempt(objective, tmp_path / "whole")
    assert run_attempt(objective, tmp_path / "cut", stop_at_check=7) is None
    with attempt(tmp_path / "cut") as context:
        context.stop_pausing = (reasons := []).append
        seed_trial(1)
        assert objective(None, tmp_path / "cut") == expected
    assert (len(reasons), context.runs[0].can_pause) == (1, False)
    assert "Starting again" in caplog.text


def test_a_resume_that_needs_a_graph_from_before_its_checkpoint_starts_again(tmp_path, caplog):
    def objective(trial, root):
        weight, total = torch.ones((), requires_grad=True), 0
        with trialyard.observe(trial, epochs=3, **QUIET) as run:
            for epoch in run.epochs():
                total = total + epoch * weight
                if epoch == 3:
                    total.backward()
                run.report(epoch)
        return weight.grad.item()

    assert run_attempt(objective, tmp_path, stop_at_check=2) is None
    assert run_attempt(objective, tmp_path) is None
    assert "detach()" in caplog.text
    assert run_attempt(objective, tmp_path)[0] == 6


def test_the_parameters_that_pyro_keeps_in_a_global_are_saved(tmp_path, monkeypatch, caplog):
    def objective(trial, root):
        store.clear()
        with trialyard.observe(trial, epochs=3, **QUIET) as run:
            for _ in run.epochs():
                mean = sys.modules["pyro"].get_param_store().setdefault("mean", torch.ones(()))
                run.report(vars(mean).setdefault("unconstrained", weakref.ref(mean))().mul_(2))

    store = {}
    monkeypatch.setitem(sys.modules, "pyro", SimpleNamespace(get_param_store=lambda: store))
    assert_resumes(objective, tmp_path, 2)
    assert "not resumable" not in caplog.text


def test_the_check_does_not_rescale_an_embedding():
    def weights(checkpoint):
        torch.manual_seed(0)
        model, rows = nn.Embedding(4, 2, max_norm=0.1), [(torch.arange(4), torch.arange(4) % 2)]
        optimizer = torch.optim.SGD(model.parameters(), 1, weight_decay=0.1)
        trained = [(x[part], y[part]) for x, y in rows for part in (slice(2), slice(2, 4))]
        options = {"epochs": 2, "eval_every": 2, "checkpoint": checkpoint, "loss": cross_entropy}
        trialyard.fit(None, model, optimizer, train=trained, val=rows, **options, **QUIET)
        return model.weight.tolist(), model.max_norm

    assert weights(True) == weights(False)


def test_a_model_that_changes_as_it_validates_is_not_run_more_often_for_the_check():
    class Counts(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    quick_fit(model=(model := Counts(4, 2)))
    assert model.calls == 3 * (len(batches()) + len(batches(20)))


def test_an_objects_tensors_come_back_on_the_devices_of_those_that_it_has():
    class Average:
        def __init__(self):
            self.state = {"shadow": [torch.ones(2, device="meta")], "decay": 0.5}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    load_state(average := Average(), {"shadow": [torch.zeros(2)], "decay": 0.9})
    assert (average.state["shadow"][0].is_meta, average.state["decay"]) == (True, 0.9)


def test_tensors_without_a_twin_come_back_on_the_devices_that_they_had(monkeypatch):
    """The meta device stands for a GPU."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr("trialyard.trials.batches.default_device", lambda: torch.device("meta"))
    devices = devices_in({"shadow": [torch.ones(2), torch.ones(2, device="meta")], "decay": 0.5})
    assert devices == {"shadow": {0: "cpu", 1: ""}}
    average = SimpleNamespace(state_dict=dict, load_state_dict=(loaded := {}).update)
    load_state(average, {"shadow": [torch.zeros(2), torch.zeros(2)], "decay": 0.9}, devices)
    assert [each.is_meta for each in loaded["shadow"]] == [False, True]


def test_an_optimizer_that_packs_its_state_unpacks_it_by_itself():
    class Packing(torch.optim.Adam):
        def state_dict(self):
            state = copy.deepcopy(super().state_dict())
            state["state"][0]["exp_avg"] = state["state"][0]["exp_avg"].bfloat16()
            return state

    optimizer = Packing([weights := nn.Parameter(torch.ones(2))])
    weights.sum().backward()
    optimizer.step()
    load_state(optimizer, optimizer.state_dict())
    assert optimizer.state[weights]["exp_avg"].dtype == torch.float32


def test_a_loop_at_the_top_of_a_script_resumes():
    script = """
total = 0
with trialyard.observe(None, epochs=4, direction="minimize", dir="run", observers=stops) as run:
    for epoch in run.epochs():
        total += epoch
        run.report(total)
print(total)
"""
    with pytest.raises(KeyboardInterrupt):
        exec(script, {"trialyard": trialyard, "stops": [StopAt(3)]})
    exec(script, namespace := {"trialyard": trialyard, "stops": [StopAt(1)]})
    assert namespace["total"] == 10


class Replay(deque):
    added = 0


@pytest.mark.parametrize("make", [lambda n: [0] * n, np.zeros, torch.zeros])
def test_sparse_changes_and_histories_last_when_epochs_are_raised(make):
    def train(epochs):
        class Config:
            step = 0

        counts, table = [0] * 5000, dict.fromkeys(range(3000), 0)
        q_values = {state: np.zeros(2) for state in range(3000)}
        history, replay, trained = make(epochs), Replay(), []
        with trialyard.observe(None, epochs=epochs, dir="run", direction="maximize") as run:
            numbers = run.epochs()
            while epoch := next(numbers, None):
                counts[1] += 1
                table[2999] += 1
                q_values[2999][0] += 1
                Config.step += 1
                replay.added += 1
                history[epoch - 1] = epoch
                trained.append(epochs)
                run.report(epoch)
        totals = {counts[1], table[2999], q_values[2999][0], Config.step, replay.added}
        return totals, list(history), trained

    train(2)
    assert train(4) == ({4}, [1, 2, 3, 4], [2, 2, 4, 4])
