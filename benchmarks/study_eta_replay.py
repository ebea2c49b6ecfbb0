"""The study's ETA and its range, on recorded learning curves in virtual time.

    python benchmarks/study_eta_replay.py [FOLDER ...] [--seeds 0 1] [--keep DIR]

The real sampler, pruner and scheduler run a study on each table, for each seed and each kind of
budget, with and without pausing. The number of workers (1, 2 or 4) and the budget's size are drawn
for each study. So is each trial's time for an epoch, since the tables have none. The host's pace
never changes, which flatters the ETA: study_eta.py measures real training.

A study is read at 40 even steps of its time, and judged after the first quarter.
"""

from __future__ import annotations

import argparse
import itertools
import math
import pickle
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

import optuna

from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.hpo.analysis.eta import study_eta
from trialyard.hpo.pausing import BudgetLeft, PauseScheduler
from trialyard.storage import attrs
from trialyard.storage.overview import RECENT
from trialyard.storage.snapshots import (
    Budget,
    Counts,
    LiveProgress,
    Overview,
    TrialStatus,
    WorkerStatus,
)

EPOCHS = Path(__file__).parent / "epochs"
sys.path.insert(0, str(EPOCHS))

from replay import Table  # noqa: E402
from simulate import Rows, Setting, Simulation, Training  # noqa: E402

READINGS = 40
STEPS = 100
PACE_SPREAD = 0.35  # The standard deviation of the logarithm of a trial's time for an epoch.
SET_UP_SECONDS = 0.3  # For a start or a resume. The median epoch takes a second.
SIZES = {"trials": (30, 50, 70, 100), "epochs": (5, 10, 15), "timeout": (5, 10, 15)}

Readings = list[tuple[float, Overview]]  # The time that was really left, and the study then.


@dataclass(frozen=True)
class Case:
    budget: str
    pause: bool
    workers: int
    size: int  # In trials, or for the other budgets in full trials.
    seed: int


@dataclass(frozen=True)
class Turn:
    """One epoch of one trial."""

    number: int
    epoch: int
    pace: float
    seconds: float  # The trial's time when the epoch ends.
    end: float


class TimedSimulation(Simulation):
    """The epoch that ends first is reported first, and the study is noted after each."""

    def __init__(self, path: Path, case: Case) -> None:
        table = Table.load(path)
        length = table.curves.shape[1]
        study = optuna.create_study(sampler=CurveSampler(case.seed), pruner=CurvePruner(length))
        counted = case.budget == "trials"
        setting = Setting(
            workers=case.workers,
            trials=case.size if counted else None,
            work=None if counted else case.size,
            shows_rates=True,
        )
        rows = Rows(table, path, case.seed, fresh=True, mirror=False)
        super().__init__(table, rows, study, PauseScheduler if case.pause else None, setting)
        self.timeout: float | None = None
        if case.budget == "timeout":
            self.timeout, self.limit = case.size * length / case.workers, None
            self.storage.set_study_system_attr(study._study_id, attrs.BUDGET, {})
        self.budget = Budget(trials=setting.trials, epochs=self.limit)
        self.now, self.seed = 0.0, case.seed
        self.turns: dict[int, Turn] = {}  # Each trial's latest.
        self.ended: list[TrialStatus] = []
        self.waiting: dict[int, TrialStatus] = {}
        self.moments: list[tuple[float, Overview, list[Turn]]] = []

    def run(self) -> None:
        while True:
            if self.timeout is not None and self.now >= self.timeout:
                self.limit = 0
            for _ in range(self.setting.workers - len(self.running)):
                self._claim()
            if not self.running:
                return
            turns = [self.turns[training.trial.number] for training in self.running]
            self.moments.append((self.now, self._overview(), turns))
            first = min(turns, key=lambda turn: turn.end)
            self.now, training = first.end, self.running.pop(turns.index(first))
            self._train_epoch(training)
            if training in self.running:
                self._take_turn(training, 0.0)
            elif first.number in self.paused:
                self.waiting[first.number] = self._status(training, "waiting", "paused")

    def readings(self) -> Readings:
        readings = []
        for step in range(READINGS):
            now = self.now * (step + 0.5) / READINGS
            _, overview, turns = next(m for m in reversed(self.moments) if m[0] <= now)
            activities = itertools.zip_longest(
                range(self.setting.workers), (self._activity(turn, now) for turn in turns)
            )
            workers = tuple(WorkerStatus(id=i, host="a", activity=each) for i, each in activities)
            left = None if self.timeout is None else max(self.timeout - now, 0.0)
            readings.append((self.now - now, replace(overview, workers=workers, seconds_left=left)))
        return readings

    def _budget(self) -> BudgetLeft:
        if self.timeout is None:
            return super()._budget()
        return BudgetLeft(seconds=self.timeout - self.now, workers=self.setting.workers)

    def _begin(self, training: Training) -> None:
        super()._begin(training)
        if self.timeout is not None:
            training.trial.set_user_attr(attrs.EPOCH_SECONDS, 1.0)
            training.trial.set_user_attr(attrs.START_SECONDS, float(SET_UP_SECONDS))
        self.waiting.pop(training.trial.number, None)
        self._take_turn(training, SET_UP_SECONDS)

    def _take_turn(self, training: Training, set_up: float) -> None:
        number = training.trial.number
        pace = random.Random(f"{self.seed} {training.row}").lognormvariate(0, PACE_SPREAD)
        before = self.turns[number].seconds if number in self.turns else 0.0
        seconds = set_up + pace
        end = self.now + seconds
        self.turns[number] = Turn(number, training.epoch + 1, pace, before + seconds, end)

    def _end(self, training: Training, value: float | None) -> None:
        super()._end(training, value)
        self.waiting.pop(training.trial.number, None)
        state, outcome = ("pruned", "pruned") if value is None else ("complete", "finished")
        self.ended.append(self._status(training, state, outcome))

    def _status(self, training: Training, state: str, outcome: str) -> TrialStatus:
        return TrialStatus(
            number=training.trial.number,
            state=state,
            outcome=outcome,
            seconds=self.turns[training.trial.number].seconds,
            epochs_trained=training.epoch,
            epochs_planned=self.max_epochs,
        )

    def _activity(self, turn: Turn, now: float) -> LiveProgress:
        rest = turn.end - now
        return LiveProgress(
            trial=turn.number,
            epoch=turn.epoch,
            epochs=self.max_epochs,
            step=int(STEPS * max(1 - rest / turn.pace, 0)),
            steps=STEPS,
            elapsed_seconds=turn.seconds - rest,
            eta_seconds=rest + turn.pace * (self.max_epochs - turn.epoch),
        )

    def _overview(self) -> Overview:
        complete = sum(trial.state == "complete" for trial in self.ended)
        return Overview(
            study=self.table.name,
            directions=("minimize",),
            budget=self.budget,
            epochs_spent=int(self.epochs),
            timeout_seconds=self.timeout,
            counts=Counts(
                complete=complete,
                pruned=len(self.ended) - complete,
                running=len(self.running),
                waiting=len(self.waiting),
            ),
            recent=tuple(self.ended[-RECENT:]),
            paused=tuple(status for _, status in sorted(self.waiting.items())),
        )


def draw_case(path: Path, budget: str, pause: bool, seed: int) -> Case:
    draws = random.Random(f"{path.stem} {budget} {pause} {seed}")
    return Case(budget, pause, draws.choice((1, 2, 4)), draws.choice(SIZES[budget]), seed)


def replayed(path: Path, case: Case, keep: Path | None) -> Readings:
    kept = keep and keep / f"{path.stem} {case.budget} {case.pause} {case.seed}.pickle"
    if kept and kept.exists():
        return list(pickle.loads(kept.read_bytes()))
    simulation = TimedSimulation(path, case)
    simulation.run()
    readings = simulation.readings()
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(pickle.dumps(readings))
    return readings


def figures(studies: Sequence[Readings]) -> str:
    """An unknown ETA is infinitely wrong, and its range holds nothing."""
    errors, over, under, widths = [], [], [], []
    for left, overview in itertools.chain(*(study[READINGS // 4 :] for study in studies)):
        low, eta, high = study_eta(overview) or (math.inf,) * 3
        errors.append(abs(eta / left - 1))
        over.append(left > high)
        under.append(left < low)
        widths.append(high / low if 0 < low < math.inf else math.inf)
    shares = (median(errors), 1 - fmean(over) - fmean(under), fmean(under), fmean(over))
    cells = [str(len(studies)), *(f"{share:.0%}" for share in shares), f"{median(widths):.2f}"]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="*", default=[EPOCHS / "tables"])
    parser.add_argument("--tables", nargs="+", default=[""], help="parts of their names")
    parser.add_argument("--budgets", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 103))
    parser.add_argument("--keep", type=Path, help="save the readings here, and reuse those found")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    paths = [path for folder in options.folders for path in sorted(folder.glob("*.npz"))]
    paths = [path for path in paths if any(part in path.stem for part in options.tables)]
    if not paths:
        parser.error("There is no such table.")
    print("| Budget | Studies | Median error | In the range | Sooner | Later | High over low |")
    print("|---" * 7 + "|")
    for budget, pause in itertools.product(options.budgets, (False, True)):
        studies = [
            replayed(path, draw_case(path, budget, pause, seed), options.keep)
            for path, seed in itertools.product(paths, options.seeds)
        ]
        print(f"| {budget}{', pausing' * pause} | {figures(studies)} |", flush=True)


if __name__ == "__main__":
    main()
