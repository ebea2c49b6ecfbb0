"""A study on a table, with pausing, several workers, budgets, an earlier study and a real space.

Workers take turns, an epoch each, and every worker's epochs are paid for.
A scheduler is asked what the runner asks it, about a real Optuna study.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import task
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState, create_trial
from replay import CAP, MAX_TRIALS, TARGETS, Policy, Table

from trialyard.hpo.pausing import BudgetLeft
from trialyard.hpo.policy.history import EARLIER_SETTINGS
from trialyard.hpo.policy.pruner import Ruling
from trialyard.storage import attrs
from trialyard.trials.context import Decision
from trialyard.trials.objectives import set_objective

EARLIER_WORK = 15  # The budget of an earlier study, in full trials. It is not charged.


@dataclass(frozen=True)
class Setting:
    workers: int = 1
    rows: str = "fresh"
    trials: int | None = None  # Run exactly this many, and tell the policy so.
    work: float | None = None  # Or spend this many full trials. With neither, reach the targets.
    shows_rates: bool = False  # Whether trials say that they have a schedule, as `fit` does.
    set_up: float = 0  # Epochs charged for each start and resume. The budget is then one of time.
    earlier: Path | None = None  # The table of a study to start from,
    misleading: bool = False  # with its axes mirrored.
    costs: bool = False  # Whether an epoch's time follows the model's size. So does the budget.
    shows_costs: bool = True  # Whether trials store what they cost, as under `--timeout`.
    size: str | None = None  # The model's size is an "objective", or a "constraint" at its median.


class Rows:
    """Suggests a trial's parameters and rounds them to a row of the table."""

    def __init__(self, table: Table, path: Path, seed: int, fresh: bool, mirror: bool) -> None:
        with np.load(path) as data:
            settings = json.loads(data["settings"].item()) if "settings" in data else None
        self._mixed = settings is not None
        if settings is None:
            self._points = 1 - table.layout(seed) if mirror else table.layout(seed)
        else:
            self._space: dict[str, BaseDistribution] = {}
            for params in {tuple(params): params for params in settings}.values():
                probe = optuna.trial.FixedTrial(params)
                task.suggest(probe)
                self._space |= probe.distributions
            self._points = np.array([self._place(params) for params in settings])
            if mirror:
                self._points = self._points[::-1]  # No mirror fits categories, so mix the rows.
        self.sizes = _sizes(table, settings)
        spread = self.sizes.argsort(kind="stable").argsort() / len(self.sizes)
        self.seconds = 10**spread / np.mean(10**spread)  # For an epoch, from 1 to 10 times.
        self._fresh = fresh
        self._used = np.zeros(len(self._points), dtype=bool)
        self._row_of: dict[tuple[float, ...], int] = {}

    def _place(self, params: dict[str, Any]) -> list[float]:
        """Numbers on their own scale in [0, 1]; categories far enough apart never to be mixed."""
        point = []
        for name, space in self._space.items():
            if name not in params:
                point.append(0.5)
            elif isinstance(space, CategoricalDistribution):
                point.append(10.0 * space.choices.index(params[name]))
            else:
                low, high, x = map(math.log if space.log else float, _span(space, params[name]))
                point.append((x - low) / (high - low))
        return point

    def pick(self, trial: optuna.Trial) -> int:
        if self._mixed:
            x = tuple(self._place(task.suggest(trial)))
        else:
            x = tuple(trial.suggest_float(f"x{i}", 0, 1) for i in range(self._points.shape[1]))
        if x not in self._row_of:
            distance = ((self._points - x) ** 2).sum(axis=1)
            if self._fresh and not self._used.all():
                distance[self._used] = np.inf
            self._row_of[x] = int(distance.argmin())
        self._used[self._row_of[x]] = True
        return self._row_of[x]


def _sizes(table: Table, settings: list[dict[str, Any]] | None) -> np.ndarray:
    """Each row's number of weights. A table that lacks it gets one that trades against its value.

    That one grows a hundredfold along the two parameters that the final values follow most.
    """
    if settings is not None:
        return np.array([(200 + (s["layers"] - 1) * s["width"]) * s["width"] for s in settings])
    finals = np.nan_to_num(table.curves, nan=np.inf).min(axis=1)
    ranks = np.column_stack([table.params, finals]).argsort(axis=0).argsort(axis=0) / len(finals)
    slopes = np.corrcoef(ranks.T)[-1, :-1]
    strongest = np.argsort(-np.abs(slopes))[:2]
    return 10 ** (-ranks[:, strongest] @ np.sign(slopes[strongest]))


def _span(space: Any, value: float) -> tuple[float, float, float]:
    return space.low, space.high, value


def targets(table: Table) -> list[float]:
    minima = table.minima()
    return [minima[math.ceil(len(minima) * (1 - 0.5 ** (1 / n))) - 1] for n in TARGETS]


@dataclass
class Training:
    trial: optuna.Trial
    row: int
    epoch: int = 0
    best: float = math.inf
    best_epoch: int = 0


class Simulation:
    """One study. ``scheduler`` makes one like ``PauseScheduler``, or is None for no pausing."""

    def __init__(
        self,
        table: Table,
        rows: Rows,
        study: optuna.Study,
        scheduler: Any,
        setting: Setting,
    ) -> None:
        self.table, self.rows, self.study, self.setting = table, rows, study, setting
        self.scheduler = scheduler and scheduler()
        self.storage, self.max_epochs = study._storage, table.curves.shape[1]
        self.limit = None if setting.trials else round((setting.work or CAP) * self.max_epochs)
        self.is_timed = bool(setting.set_up or setting.costs)
        budget = {"trials": setting.trials, "epochs": None if self.is_timed else self.limit}
        self.storage.set_study_system_attr(study._study_id, attrs.BUDGET, budget)
        self.queue: list[dict[str, Any]] = []
        self.running: list[Training] = []
        self.paused: dict[int, Training] = {}
        self.ends: list[tuple[float, float]] = []  # Work and best value so far, as each trial ends.
        self.completed: list[tuple[float, float]] = []  # Value and size.
        self.epochs, self.started, self.resumes, self.best = 0.0, 0, 0, math.inf

    def run(self) -> None:
        exhaustive = self.setting.trials or self.setting.work
        goal = -math.inf if exhaustive else min(targets(self.table))
        while self.best > goal:
            if len(self.running) < self.setting.workers:
                self._claim()
            if not self.running:
                return
            self._train_epoch(self.running.pop(0))

    def _budget(self) -> BudgetLeft:
        workers = self.setting.workers
        if self.limit is None:
            return BudgetLeft(trials=self.setting.trials - self.started, workers=workers)
        if not self.is_timed:
            return BudgetLeft(epochs=self.limit - int(self.epochs), workers=workers)
        return BudgetLeft(seconds=(self.limit - self.epochs) / workers, workers=workers)

    def _claim(self) -> None:
        if self.scheduler and not self.queue:
            plan = self.scheduler.next_work(self.study, self._budget(), lambda number: True)
            self._prune_paused(plan.prune)
            if plan.resume is not None:
                training = self.paused.pop(plan.resume)
                self._set_state(training, TrialState.RUNNING, "resumed")
                self.resumes += 1
                self._begin(training)
                return
        is_spent = self.limit is not None and self.epochs >= self.limit
        if is_spent or self.started == (self.setting.trials or MAX_TRIALS):
            return
        # Not study.ask, which would take a paused trial.
        fixed = {"fixed_params": self.queue.pop(0)} if self.queue else {}
        template = create_trial(state=TrialState.RUNNING, system_attrs=fixed) if fixed else None
        self.study._thread_local.cached_all_trials = None
        trial_id = self.storage.create_new_trial(self.study._study_id, template)
        trial = optuna.Trial(self.study, trial_id)
        self.started += 1
        row = self.rows.pick(trial)
        if self.setting.size == "objective":
            set_objective(trial, 1, self.rows.sizes[row])
        elif self.setting.size == "constraint":
            trial.set_constraint("size", self.rows.sizes[row] - np.median(self.rows.sizes))
        self._begin(Training(trial, row))

    def _begin(self, training: Training) -> None:
        self.epochs += self.setting.set_up
        self.running.insert(0, training)

    def _train_epoch(self, training: Training) -> None:
        value, rates = float(self.table.curves[training.row, training.epoch]), self.table.lr_factor
        seconds = float(self.rows.seconds[training.row]) if self.setting.costs else 1.0
        self.epochs += seconds
        if self.is_timed and self.setting.shows_costs and not training.epoch:
            training.trial.set_user_attr(attrs.EPOCH_SECONDS, seconds)
            training.trial.set_user_attr(attrs.START_SECONDS, float(self.setting.set_up))
        training.epoch = epoch = training.epoch + 1
        if self.setting.shows_rates and rates is not None:
            training.trial.set_user_attr(attrs.LR_SCHEDULED, True)
            training.trial.set_user_attr(
                attrs.LR_RATIO, float(rates[epoch - 1] / max(rates[:epoch]))
            )
        training.trial.report(value, epoch)
        if value < training.best:
            training.best, training.best_epoch = value, epoch
        plateaued = epoch - training.best_epoch >= self.table.patience
        if math.isnan(value) or plateaued or epoch == self.max_epochs:
            self._end(training, training.best if training.best_epoch else None)
            return
        ruling = self._decide(training.trial)
        self._prune_paused(ruling.prune)
        if ruling.decision is Decision.PRUNE:
            self._end(training, None)
        elif ruling.decision is Decision.PAUSE:
            self._set_state(training, TrialState.WAITING, attrs.Outcome.PAUSED)
            self.paused[training.trial.number] = training
        else:
            self.running.append(training)

    def _decide(self, trial: optuna.Trial) -> Ruling:
        if self.scheduler is None:
            return Ruling(Decision.PRUNE if trial.should_prune() else Decision.CONTINUE)
        frozen = self.storage.get_trial(trial._trial_id)
        return self.scheduler.on_result(self.study, frozen, self._budget())

    def _set_state(self, training: Training, state: TrialState, outcome: str) -> None:
        training.trial.set_user_attr(attrs.OUTCOME, outcome)
        self.storage.set_trial_state_values(training.trial._trial_id, state)

    def _prune_paused(self, reasons: Mapping[int, str]) -> None:
        for number in reasons:
            training = self.paused.pop(number)
            self._set_state(training, TrialState.RUNNING, attrs.Outcome.PRUNED)
            self._end(training, None)

    def _end(self, training: Training, value: float | None) -> None:
        if value is None:
            self.study.tell(training.trial, state=TrialState.PRUNED)
        else:
            size = float(self.rows.sizes[training.row])
            self.study.tell(training.trial, [value, size][: len(self.study.directions)])
            self.completed.append((value, size))
            if self.setting.size != "constraint" or size <= np.median(self.rows.sizes):
                self.best = min(self.best, value)
        self.ends.append((self.epochs / self.max_epochs, self.best))

    def start_from(self, earlier: optuna.Study) -> None:
        """As ``--from`` does: its best completed settings come first."""
        self.storage.set_study_system_attr(self.study._study_id, attrs.FROM, earlier.study_name)
        complete = earlier.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        best = sorted(complete, key=lambda trial: trial.value)[:EARLIER_SETTINGS]
        self.queue = [trial.params for trial in best]


def _hypervolume(simulation: Simulation) -> float:
    """Of the completed trials, as a share of the whole table's.

    The reference point is the median row's value and the largest size.
    """
    table, sizes = simulation.table, simulation.rows.sizes
    finals = np.nan_to_num(np.minimum.accumulate(table.curves, axis=1), nan=np.inf).min(axis=1)
    worst = np.median(finals)

    def volume(values: np.ndarray, of_sizes: np.ndarray) -> float:
        order = of_sizes.argsort()
        heights = worst - np.minimum.accumulate(values[order]).clip(max=worst)
        return float(heights @ np.diff(of_sizes[order], append=sizes.max()))

    return volume(*np.array(simulation.completed).T) / volume(finals, sizes)


def simulate(
    path: Path, policy: Policy, seed: int, setting: Setting, scheduler: Any = None
) -> dict[str, Any]:
    """Run one study. Work is in full trials, and regret is replay.py's."""
    table, storage = Table.load(path), optuna.storages.InMemoryStorage()

    def prepare(source: Path, study_seed: int, setting: Setting, mirror: bool) -> Simulation:
        # The name fixes the order and direction of the axes.
        laid_out = replace(Table.load(source), name=table.name)
        rows = Rows(laid_out, source, seed, setting.rows == "fresh", mirror)
        sampler, pruner = policy.build(study_seed, laid_out.curves.shape[1])
        study = optuna.create_study(
            storage=storage,
            study_name=f"replay-{study_seed}",
            sampler=sampler,
            pruner=pruner,
            directions=["minimize"] * (1 + (setting.size == "objective")),
        )
        return Simulation(laid_out, rows, study, scheduler, setting)

    simulation = prepare(path, seed, setting, False)
    if setting.earlier:
        before = Setting(work=EARLIER_WORK)
        earlier = prepare(setting.earlier, seed + 10**6, before, setting.misleading)
        earlier.run()
        simulation.start_from(earlier.study)
    simulation.run()

    minima, ends = table.minima(), simulation.ends
    regret = (simulation.best - minima[0]) / (minima[len(minima) // 2] - minima[0])
    return {
        "costs": [min([CAP, *(w for w, best in ends if best <= goal)]) for goal in targets(table)],
        "work": [round(work, 4) for work, _ in ends],
        "regret": round(float(min(1.0, regret)), 5),
        "starts": simulation.started,
        "resumes": simulation.resumes,
        "hypervolume": _hypervolume(simulation) if setting.size == "objective" else None,
    }
