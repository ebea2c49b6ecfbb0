"""The other tuners, each behind ask and tell, and the two workers that train for them.

    python peers.py PEER SEED SECONDS        # as run.py starts it

A peer keeps its study in memory, and pays only for its own decisions and for the checkpoints of
the trials that it may come back to.
"""

from __future__ import annotations

import itertools
import math
import multiprocessing
import os
import sys
import time
from bisect import insort
from dataclasses import dataclass
from datetime import datetime
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import job
import optuna
import torch
from task import EPOCHS

WORKERS = 2
DIVERGED = 10.0  # The loss that a peer is told in place of NaN.


@dataclass(frozen=True)
class Work:
    key: Any  # It names the trial's checkpoint.
    params: dict[str, Any]
    until: int = EPOCHS  # Short of the last epoch, the trial is saved there.


class Optuna:
    def __init__(self, seed: int, pruner: optuna.pruners.BasePruner | None = None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=seed)
        self._study = optuna.create_study(study_name=f"race-{seed}", sampler=sampler, pruner=pruner)
        self._trials: dict[int, tuple[optuna.Trial, list[float]]] = {}

    def ask(self) -> Work:
        trial = self._study.ask()
        self._trials[trial.number] = trial, []
        return Work(trial.number, job.suggest(trial))

    def tell(self, work: Work, epoch: int, loss: float) -> bool:
        """Whether the trial is to go on."""
        trial, losses = self._trials[work.key]
        losses.append(loss)
        trial.report(loss, epoch)
        if epoch == EPOCHS:
            self._study.tell(trial, min(losses))
        elif trial.should_prune():
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            return False
        return True


class PromotingAsha:
    """ASHA with promotion (Li and others). Syne Tune 0.16 has only the kind that stops trials."""

    def __init__(self, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        self._rungs: dict[int, list[tuple[float, int]]] = {1: [], 3: [], 9: []}
        self._paused: dict[tuple[int, int], Work] = {}  # By number and epoch.

    def ask(self) -> Work:
        for epoch, results in reversed(self._rungs.items()):
            for _, number in results[: len(results) // 3]:
                if work := self._paused.pop((number, epoch), None):
                    return Work(number, work.params, 3 * epoch if epoch < 9 else EPOCHS)
        trial = self._study.ask()
        return Work(trial.number, job.suggest(trial), 1)

    def tell(self, work: Work, epoch: int, loss: float) -> bool:
        if epoch == work.until < EPOCHS:
            insort(self._rungs[epoch], (loss, work.key))
            self._paused[work.key, epoch] = work
        return True


class SyneTune:
    def __init__(self, seed: int, name: str) -> None:
        from syne_tune import config_space as kinds
        from syne_tune.optimizer import baselines

        space = {}
        for key, (low, high, log, _) in job.SPACE.items():
            linear, logarithmic = (
                (kinds.randint, kinds.lograndint)
                if isinstance(low, int)
                else (kinds.uniform, kinds.loguniform)
            )
            space[key] = (logarithmic if log else linear)(low, high)
        self._scheduler = getattr(baselines, name)(space, "loss", "epoch", EPOCHS, random_seed=seed)
        self._trials: list[Any] = []

    def ask(self) -> Work:
        from syne_tune.backend.trial_status import Trial

        trial = Trial(len(self._trials), self._scheduler.suggest().config, datetime.now())
        self._trials.append(trial)
        self._scheduler.on_trial_add(trial)
        return Work(trial.trial_id, trial.config)

    def tell(self, work: Work, epoch: int, loss: float) -> bool:
        result = {"loss": loss, "epoch": epoch}
        return self._scheduler.on_trial_result(self._trials[work.key], result) == "CONTINUE"


class PriorBand:
    def __init__(self, seed: int) -> None:
        import neps

        torch.manual_seed(seed)
        space = {"epoch": neps.HPOInteger(1, EPOCHS, is_fidelity=True)}
        for key, (low, high, log, usual) in job.SPACE.items():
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
    "hyperband": lambda seed: Optuna(seed, optuna.pruners.HyperbandPruner(1, EPOCHS)),
    "promotion": PromotingAsha,
    "syne-asha": lambda seed: SyneTune(seed, "ASHA"),
    "syne-cqr": lambda seed: SyneTune(seed, "ASHACQR"),
    "priorband": PriorBand,
}


def train(tuner: Connection, seed: int) -> None:
    torch.manual_seed(seed)
    while True:
        work: Work = tuner.recv()
        training, done = job.build(work.params), 0
        checkpoint = Path(os.environ["RACE_FOLDER"], f"{work.key}.pt")
        if checkpoint.exists():
            done, states = torch.load(checkpoint)
            for name, part in job.parts(training).items():
                part.load_state_dict(states[name])
        for epoch in range(done + 1, work.until + 1):
            loss = job.train_epoch(training)
            if epoch == work.until < EPOCHS:
                states = {name: part.state_dict() for name, part in job.parts(training).items()}
                torch.save((epoch, states), checkpoint)
            tuner.send((epoch, loss if math.isfinite(loss) else DIVERGED))
            if epoch == work.until or not tuner.recv():
                break


def main(name: str, seed: int, seconds: float) -> None:
    context, ends = multiprocessing.get_context("fork"), []
    for worker in range(WORKERS):
        ours, theirs = context.Pipe()
        context.Process(target=train, args=(theirs, WORKERS * seed + worker), daemon=True).start()
        ends.append(ours)
    peer = PEERS[name](seed)
    working = {end: peer.ask() for end in ends}
    for end, work in working.items():
        end.send(work)
    deadline = time.monotonic() + seconds
    for end in itertools.chain.from_iterable(iter(lambda: wait(ends), None)):
        if time.monotonic() > deadline:
            return
        work, (epoch, loss) = working[end], end.recv()
        goes_on = peer.tell(work, epoch, loss)
        if epoch < work.until:
            end.send(goes_on)
        if epoch == work.until or not goes_on:
            working[end] = peer.ask()
            end.send(working[end])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
