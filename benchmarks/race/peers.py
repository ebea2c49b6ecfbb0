"""The other tuners, each behind ask and tell, and the two workers that train for them.

A peer keeps its study in memory, and pays only for its own decisions and for the checkpoints of
the trials that it may come back to.
"""

from __future__ import annotations

import math
import multiprocessing
import random
from bisect import insort
from dataclasses import dataclass
from datetime import datetime
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch
from jobs import Job
from optuna.pruners import BasePruner, HyperbandPruner

WORKERS = 2
DIVERGED = 10.0  # The loss that a peer is told in place of NaN.
PATIENCE = 0.02  # Seconds that a worker waits for a verdict, before it trains on without one.


@dataclass(frozen=True)
class Work:
    key: Any  # It names the trial's checkpoint.
    params: dict[str, Any]
    until: int  # Short of the last epoch, the trial is saved there.


class Optuna:
    def __init__(self, job: Job, seed: int, pruner: BasePruner | None = None) -> None:
        self._job = job
        sampler = optuna.samplers.TPESampler(seed=seed)
        self._study = optuna.create_study(study_name=f"race-{seed}", sampler=sampler, pruner=pruner)
        self._trials: dict[int, tuple[optuna.Trial, list[float]]] = {}

    def ask(self) -> Work:
        trial = self._study.ask()
        self._trials[trial.number] = trial, []
        return Work(trial.number, self._job.suggest(trial), self._job.epochs)

    def tell(self, work: Work, epoch: int, loss: float) -> bool:
        """Whether the trial is to go on."""
        trial, losses = self._trials[work.key]
        losses.append(loss)
        trial.report(loss, epoch)
        if epoch == work.until:
            self._study.tell(trial, min(losses))
        elif trial.should_prune():
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            return False
        return True


class PromotingAsha:
    """ASHA with promotion (Li and others). Syne Tune 0.16 has only the kind that stops trials."""

    def __init__(self, job: Job, seed: int) -> None:
        self._job = job
        self._study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        self._rungs: dict[int, list[tuple[float, int]]] = {1: [], 3: [], 9: []}
        self._paused: dict[tuple[int, int], Work] = {}  # By number and epoch.

    def ask(self) -> Work:
        for epoch, results in reversed(self._rungs.items()):
            for _, number in results[: len(results) // 3]:
                if work := self._paused.pop((number, epoch), None):
                    return Work(number, work.params, 3 * epoch if epoch < 9 else self._job.epochs)
        trial = self._study.ask()
        return Work(trial.number, self._job.suggest(trial), 1)

    def tell(self, work: Work, epoch: int, loss: float) -> bool:
        if epoch == work.until < self._job.epochs:
            insort(self._rungs[epoch], (loss, work.key))
            self._paused[work.key, epoch] = work
        return True


class SyneTune:
    def __init__(self, job: Job, seed: int, name: str) -> None:
        from syne_tune import config_space as kinds
        from syne_tune.optimizer import baselines

        space = {}
        for key, (low, high, log, _) in job.space.items():
            linear, logarithmic = (
                (kinds.randint, kinds.lograndint)
                if isinstance(low, int)
                else (kinds.uniform, kinds.loguniform)
            )
            space[key] = (logarithmic if log else linear)(low, high)
        self._job, kind = job, getattr(baselines, name)
        self._scheduler = kind(space, "loss", "epoch", job.epochs, random_seed=seed)
        self._trials: list[Any] = []

    def ask(self) -> Work:
        from syne_tune.backend.trial_status import Trial

        trial = Trial(len(self._trials), self._scheduler.suggest().config, datetime.now())
        self._trials.append(trial)
        self._scheduler.on_trial_add(trial)
        return Work(trial.trial_id, trial.config, self._job.epochs)

    def tell(self, work: Work, epoch: int, loss: float) -> bool:
        result = {"loss": loss, "epoch": epoch}
        return self._scheduler.on_trial_result(self._trials[work.key], result) == "CONTINUE"


class PriorBand:
    def __init__(self, job: Job, seed: int) -> None:
        import neps

        torch.manual_seed(seed)
        space = {"epoch": neps.HPOInteger(1, job.epochs, is_fidelity=True)}
        for key, (low, high, log, usual) in job.space.items():
            kind = neps.HPOInteger if isinstance(low, int) else neps.HPOFloat
            space[key] = kind(low, high, log=log, prior=usual)
        self._tuner = neps.AskAndTell(neps.algorithms.priorband(neps.SearchSpace(space)))
        self._trials: dict[str, Any] = {}

    def ask(self) -> Work:
        trial = self._tuner.ask()
        key, params = trial.id.partition("_")[0], dict(trial.config)  # The rest names the rung.
        self._trials[key], until = trial, int(params.pop("epoch"))
        return Work(key, params, until)

    def tell(self, work: Work, epoch: int, loss: float) -> bool:
        if epoch == work.until:
            self._tuner.tell(self._trials[work.key], loss)
        return True


PEERS = {
    "optuna": Optuna,
    "hyperband": lambda job, seed: Optuna(job, seed, HyperbandPruner(1, job.epochs)),
    "promotion": PromotingAsha,
    "syne-asha": lambda job, seed: SyneTune(job, seed, "ASHA"),
    "syne-cqr": lambda job, seed: SyneTune(job, seed, "ASHACQR"),
    "priorband": PriorBand,
}


def train(job: Job, tuner: Connection, seed: int) -> None:
    """A worker. The tuner sends it work, and after each epoch whether to go on."""
    torch.manual_seed(seed)
    while True:
        if not isinstance(work := tuner.recv(), Work):
            continue  # A late verdict on the work before.
        training, done = job.build(work.params), 0
        if (checkpoint := Path(f"{work.key}.pt")).exists():
            done, states = torch.load(checkpoint)
            for name, part in job.parts(training).items():
                part.load_state_dict(states[name])
        for epoch in range(done + 1, work.until + 1):
            loss = job.train_epoch(training)
            if epoch == work.until < job.epochs:
                states = {name: part.state_dict() for name, part in job.parts(training).items()}
                torch.save((epoch, states), checkpoint)
            tuner.send((work.key, epoch, loss if math.isfinite(loss) else DIVERGED))
            if epoch == work.until or _is_stopped(tuner):
                break


def _is_stopped(tuner: Connection) -> bool:
    """A tuner that is busy choosing for the other worker does not hold this one up."""
    patience = PATIENCE
    while tuner.poll(patience):
        if not tuner.recv():
            return True
        patience = 0
    return False


def tune(job: Job, name: str, seed: int) -> None:
    """It runs until it is killed."""
    context, ends = multiprocessing.get_context("fork"), []
    for worker in range(WORKERS):
        ours, theirs = context.Pipe()
        context.Process(target=train, args=(job, theirs, WORKERS * seed + worker)).start()
        ends.append(ours)
    random.seed(seed)
    np.random.seed(seed)
    peer = PEERS[name](job, seed)
    working = {end: peer.ask() for end in ends}
    for end, work in working.items():
        end.send(work)
    while True:
        for end in wait(ends):
            work, (key, epoch, loss) = working[end], end.recv()
            if key != work.key:
                continue  # It was trained before the verdict to stop arrived.
            goes_on = peer.tell(work, epoch, loss)
            if epoch < work.until:
                end.send(goes_on)
            if epoch == work.until or not goes_on:
                working[end] = peer.ask()
                end.send(working[end])
