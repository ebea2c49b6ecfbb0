"""Cross-validation: each fold is trained once, and a trial that is clearly behind is pruned.

The rule that prunes lies here, and not in a pruner, so that it serves any Optuna study.
"""

from __future__ import annotations

import logging
import math
import os
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from ..observers import tensorboard
from ..storage import attrs
from ..storage.files import atomic_write, signed, verified
from ..storage.optuna_private import is_feasible, latest
from ..storage.snapshots import LiveProgress
from ..storage.trial_folders import MANIFEST, PREFIX
from . import objectives
from .checkpoint import rng
from .checkpoint.objects import UserAttrs
from .checkpoint.variables import Variables
from .context import Interrupted, TrialContext, context_of
from .early_stopping import EarlyStopping
from .paths import STANDALONE_ROOT
from .result import BadResult
from .run_factory import count_option
from .snapshot import Unsavable
from .state import RunState

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

FORMAT_VERSION = 2
MARGIN = 1.5
"""In standard errors. It was fitted on eight scikit-learn tasks, to keep the winner."""
_PRIOR_WEIGHT = 0.3  # Of the best trial's own spread over its folds, in degrees of freedom.
_RUNNERS_UP = 2
_LARGE_FOLD = 100  # With so many samples, a model that ties on three folds is as good.

_logger = logging.getLogger("trialyard")


def cross_validate(
    trial: BaseTrial | None, train_fold: Callable[[int], SupportsFloat], *, folds: int = 5
) -> float:
    """Call ``train_fold`` for each fold, from 0, and return the mean of its values.

    ::

        def train_fold(fold):
            train, valid = splits[fold]
            return SVC(C=c).fit(x[train], y[train]).score(x[valid], y[valid])

        return cross_validate(trial, train_fold, folds=5)

    Every trial must use the same folds. After each one, the trial is pruned if it is clearly behind
    the best trial on the folds so far, or only repeats an earlier trial's values. That needs a
    study of one objective whose value is this mean and whose pruner is not ``NopPruner``. Within
    the first fold, the pruner judges epochs as usual.

    Under ``trialyard run`` a finished fold is never trained again. A resumed trial gets back its
    value, the random state, and what it changed in the objective's variables, such as an array of
    out-of-fold predictions. A fold whose value is NaN or infinite ends the trial with that value.
    """
    count, context = count_option("folds", folds), context_of(trial)
    if context.amend_progress:  # Only a trial's first call is stored and judged.
        weights = getattr(trial, "user_attrs", {}).get(attrs.CHECKPOINT)
        mean = fmean(_value_of(train_fold(fold), fold) for fold in range(count))
        context.set_attrs(trial, {attrs.CHECKPOINT: None if context.ranks.rank else weights})
        return mean
    with closing(_CrossValidation(trial, context, train_fold, count)) as validation:
        return validation.run()


def is_clearly_behind(own: Sequence[float], finished: Sequence[Sequence[float]]) -> bool:
    """Whether a trial with these first values will hardly reach the best mean. Lower is better.

    ``finished`` has all the values of each complete trial, best first. Folds differ in how hard
    they are, so only differences on the same fold count. How much a difference varies from fold to
    fold is seen in the runners-up, which lets a single fold decide.
    """
    best, *others = finished[: 1 + _RUNNERS_UP]
    behind, *seen = ([a - b for a, b in zip(row, best, strict=False)] for row in (own, *others))
    weight = _PRIOR_WEIGHT if others else 1.0
    squares = weight * _squares(best) / (len(best) - 1) + sum(map(_squares, [behind, *seen]))
    variance = squares / (weight + sum(len(row) - 1 for row in [behind, *seen]))
    variance = max(variance, _step(own, finished) ** 2)  # Few samples often give equal values.
    return fmean(behind) > MARGIN * math.sqrt(variance * (1 / len(own) - 1 / len(best)))


def is_a_repeat(
    own: list[float], finished: Sequence[Sequence[float]], *, is_twin: bool = False
) -> bool:
    """Whether a trial has had exactly these first values, on too many folds for that to be chance.

    Many settings can give one and the same model, as all depths do that a tree never reaches.
    ``is_twin`` says that a finished trial had the very same parameters.
    """
    is_perfect = set(own) in ({0}, {1}, {100}) and not is_twin  # As any good model on easy folds.
    if is_perfect or not any(list(row[: len(own)]) == own for row in finished):
        return False
    if not _is_coarse(own[0]):
        return len(own) > 1
    # On small folds, different models often get the same samples right.
    is_large = 0 < _step(own, finished) * _LARGE_FOLD <= max(abs(own[0]), 1)
    return len(own) > 2 and (is_twin or is_large)


def _step(own: Sequence[float], finished: Sequence[Sequence[float]]) -> float:
    """By how much one sample changes a ratio of counts. It is 0 for other values.

    On most folds, the nearest value that is not the best trial's differs from it by one sample.
    That also holds for a balanced accuracy or an F1 score, whose denominator does not show it.
    """
    best, *others = list(dict.fromkeys(map(tuple, finished)))[:5]
    gaps = (
        [abs(row[fold] - value) for row in (own, *others) if fold < len(row)]
        for fold, value in enumerate(best)
    )
    nearest = [min((gap for gap in each if gap > 1e-9), default=0) for each in gaps]
    # In 32 bits, only a small denominator tells a ratio from any other number.
    are_ratios = all(_is_ratio(value) or _is_ratio(value, 1000, 2e-7) for value in best)
    return median(filter(None, nearest)) if any(nearest) and are_ratios else 0.0


def _is_coarse(value: float) -> bool:
    """A ratio of counts, such as an accuracy, is often equal by chance. 32 bits may hide one."""
    return _is_ratio(value) or float(np.float32(value)) == value


def _is_ratio(value: float, denominator: int = 10**5, tolerance: float = 1e-13) -> bool:
    return math.isclose(Fraction(value).limit_denominator(denominator), value, rel_tol=tolerance)


def _sign(study: optuna.Study) -> int:
    return -1 if study.direction.name == "MAXIMIZE" else 1


def _squares(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) * (value - mean) for value in values)


@dataclass
class _Finished:
    """What the finished folds leave for a later attempt. These names are part of the format."""

    params: dict[str, Any]
    count: int
    values: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    runs: list[list[dict[str, Any]]] = field(default_factory=list)
    """For each fold, the state of each of its calls of ``observe`` or its kin."""
    curve: dict[int, float] = field(default_factory=dict)
    """What the first fold has reported. Without that, each fold makes a report."""
    ranks: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)
    """Each rank's changed variables, and its random state."""
    user_attrs: dict[str, Any] = field(default_factory=dict)
    """The state of ``UserAttrs``."""
    constraints: dict[str, float] = field(default_factory=dict)
    """The database may not have had the last fold's yet."""
    drawn: dict[str, None] = field(default_factory=dict)
    earned_by: dict[int, int] = field(default_factory=dict)
    """For each fold where that is known: which of its calls has earned its value."""
    version: int = FORMAT_VERSION


class _CrossValidation:
    def __init__(
        self, trial: Any, context: TrialContext, train_fold: Callable[[int], Any], count: int
    ) -> None:
        self._context, self._train_fold, info = context, train_fold, context.info
        is_live = getattr(trial, "study", None) is not None and context.ranks.rank == 0
        self._trial = trial if is_live else None
        self._done = _Finished(dict(trial.params) if trial else {}, count)
        self._ranked: list[FrozenTrial] = []  # Complete as of the last fold's end, best first.
        self._first_run, self._began = len(context.runs), time.monotonic()
        self._file = info.attempt_folder / f"{PREFIX}folds{MANIFEST}" if info else None
        self._variables = Variables(is_main=True)
        self._user_attrs = UserAttrs(self._trial and context.stock(self._trial), context)
        self._user_attrs.end_set_up()
        if info:
            self._variables.watch({"train_fold": train_fold})

    def run(self) -> float:
        context, ranks = self._context, self._context.ranks
        context.amend_progress = self._with_fold
        self._resume()
        values, count = self._done.values, self._done.count
        self._show()
        while len(values) < count and all(map(math.isfinite, values)):
            if reason := ranks.share(self._reason_to_prune):
                noted = {attrs.OUTCOME: attrs.Outcome.PRUNED.value, attrs.REASON: reason}
                context.set_attrs(self._trial, noted)
                raise optuna.TrialPruned(reason)
            if ranks.share(context.should_interrupt):
                raise Interrupted
            self._train()
            self._show()
        return fmean(values)

    def close(self) -> None:
        self._variables.close()

    def _train(self) -> None:
        context, done, fold = self._context, self._done, len(self._done.values)
        first_run, self._began = len(context.runs), time.monotonic()
        first_weights, result = len(context.weights), self._train_fold(fold)
        done.values.append(context.ranks.share(lambda: _value_of(result, fold)))
        if earned := context.weights_for(done.values[-1:], context.weights[first_weights:]):
            done.earned_by[fold] = context.runs.index(earned.run) - first_run
        done.seconds.append(time.monotonic() - self._began)
        done.runs.append([_stored(run) for run in context.runs[first_run:]])
        self._began = time.monotonic()
        if (trial := self._trial) and not fold:
            running = trial.study.get_trials(deepcopy=False, states=(TrialState.RUNNING,))
            (own,) = (each for each in running if each.number == trial.number)
            done.curve = dict(own.intermediate_values or objectives.reports_of(own))
        if trial and self._file:
            done.user_attrs, done.drawn = self._user_attrs.state_dict(), context.drawn
            done.constraints = dict(getattr(latest(trial), "constraints", {}))
        self._save()
        self._report(fold + 1)
        context.on_progress()

    def _reason_to_prune(self) -> str | None:
        trial, own = self._trial, self._done.values
        if not (trial and own) or trial.user_attrs.get(attrs.NO_PRUNE):
            return None
        if isinstance(trial.study.pruner, optuna.pruners.NopPruner):
            return None
        if not is_feasible(latest(trial)):
            return "it breaks a constraint"
        if not self._ranked:
            return None
        rows = [other.user_attrs[attrs.FOLD_VALUES] for other in self._ranked]
        signed = [[_sign(trial.study) * value for value in row] for row in (own, *rows)]
        is_twin = any(other.params == trial.params for other in self._ranked)
        if is_a_repeat(own, rows, is_twin=is_twin):
            return f"its first {len(own)} of {self._done.count} folds repeat an earlier trial's"
        if not is_clearly_behind(signed[0], signed[1:]):
            return None
        return (
            f"{fmean(own):.4g} after {len(own)} of {self._done.count} folds, on which the best "
            f"trial (#{self._ranked[0].number}) has {fmean(rows[0][: len(own)]):.4g}"
        )

    def _is_comparable(self, trial: FrozenTrial) -> bool:
        """Not if the objective returns something else than the mean, such as 1 minus it."""
        values = trial.user_attrs.get(attrs.FOLD_VALUES, ())
        is_whole = len(values) == self._done.count and math.isfinite(trial.value or 0.0)
        return is_whole and math.isclose(fmean(values), trial.value or 0.0, rel_tol=1e-6)

    def _save(self) -> None:
        if (file := self._file) is None:
            return
        try:
            own = self._variables.state_dict(), rng.global_state()
        except Unsavable as error:
            own = None
            _logger.warning(
                "An interrupted trial would train its folds again. %s",
                str(error).replace("each epoch", "each fold"),
            )
        states = self._context.ranks.all_gather(own)
        self._done.ranks = list(filter(None, states))
        if None in states:
            self._file = None
        elif self._context.ranks.rank == 0:
            if not file.parent.is_dir():
                raise Interrupted("A later attempt has taken this trial over.")
            assert self._context.info
            with atomic_write(file, "wb") as stream:
                stream.write(signed(pickle.dumps(vars(self._done)), self._context.info.secret))

    def _resume(self) -> None:
        context, file = self._context, self._file
        data = context.ranks.share(lambda: file.read_bytes() if file and file.exists() else None)
        if data is None or context.info is None:
            return
        failure = None
        try:
            done = _Finished(**pickle.loads(verified(data, context.info.secret)))
            fits = (done.version, done.count) == (FORMAT_VERSION, self._done.count)
            if not (fits and self._done.params.items() <= done.params.items()):
                return
            variables, random_state = done.ranks[context.ranks.rank]
            self._variables.expect(variables)
            undo = self._variables.load_start()
        except Exception as error:
            failure, undo = str(error), lambda: None
        if failure := next(filter(None, context.ranks.all_gather(failure)), None):
            undo()
            _logger.warning("The finished folds cannot be restored, so they run again: %s", failure)
            return
        rng.set_global_state(random_state)
        if context.files:
            context.files.finish(has_resumed=True)
        self._variables.load_files_and_clocks()
        self._done = done
        context.drawn |= done.drawn
        self._user_attrs.load_state_dict(done.user_attrs)
        for key, value in done.constraints.items() if self._trial else ():
            context.stock(self._trial).set_constraint(key, value)
        for stored in (run for fold in done.runs for run in fold):
            # They keep their places, since a call's number names its folder.
            context.runs.append(_restored(stored))
            call = len(context.runs)
            context.folders.append(context.info.folder / (f"call-{call}" if call > 1 else ""))
        if self._trial and done.runs[0] and not self._first_run:
            context.reported_to.add(self._trial)
            context.set_attrs(self._trial, context.runs[0].trial_attrs())
        for step, value in done.curve.items() if self._trial and not self._first_run else ():
            objectives.report(context.stock(self._trial), value, step)
        for fold in range(len(done.values)):
            self._report(fold + 1)
        context.on_progress()

    def _report(self, folds: int) -> None:
        """Without a curve, report the mean that so many folds suggest, for the sampler to learn.

        That is the best trial's mean, plus the difference from it on these folds.
        """
        trial, done = self._trial, self._done
        if trial is None or len(trial.study.directions) > 1:
            return
        complete = trial.study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
        finished = list(filter(is_feasible, complete))
        ranked = self._ranked = list(filter(self._is_comparable, finished))
        ranked.sort(key=lambda other: _sign(trial.study) * other.values[0])
        # If the objective returns something else than the mean, these would mislead the sampler.
        if not (done.curve or any(done.runs)) and (ranked or not finished):
            best = ranked[0].user_attrs[attrs.FOLD_VALUES] if ranked else [0.0]
            offset = fmean(best) - fmean(best[:folds])
            self._context.stock(trial).report(fmean(done.values[:folds]) + offset, folds)

    def _show(self) -> None:
        """Store the folds with the trial, and show them live and in TensorBoard."""
        context, done, info = self._context, self._done, self._context.info
        weights, values = self._weights(), list(done.values)
        noted: dict[str, Any] = {attrs.FOLDS: done.count, attrs.FOLD_VALUES: values or None}
        noted[attrs.FOLD_CHECKPOINTS] = weights if any(weights) else None
        noted[attrs.CHECKPOINT] = (weights and weights[0]) or None
        if len(values) == done.count and (call := done.earned_by.get(0)):
            stopping = context.runs[self._first_run + call].stopping
            noted |= {attrs.BEST: stopping.best, attrs.BEST_EPOCH: stopping.best_epoch}
        context.set_attrs(self._trial, noted)
        if info is None or context.ranks.rank:
            return
        means = tuple(fmean(values[: fold + 1]) for fold in range(len(values)))
        context.publish(LiveProgress(trial=info.number, curve=means[-32:]))
        if values and "tensorboard" not in info.switched_off and info.attempt_folder.is_dir():
            points = [
                {"folds/value": v, "folds/mean": m} for v, m in zip(values, means, strict=True)
            ]
            events = [tensorboard.scalars(point, step) for step, point in enumerate(points, 1)]
            tensorboard.empty_files(info.folder, "folds")
            data = tensorboard.encode([tensorboard.header(), *events])
            tensorboard.new_file(info.folder, "folds").write_bytes(data)

    def _weights(self) -> list[str]:
        """Each finished fold's: of the call that earned its value, or else of its last one."""
        info, folders = self._context.info, iter(self._context.folders[self._first_run :])
        found = []
        for fold, runs in enumerate(self._done.runs):
            files: list[Path] = []
            for call, folder in zip(range(len(runs)), folders, strict=False):
                if call != self._done.earned_by.get(fold, call):
                    continue
                inner = info.attempt_folder / folder.relative_to(info.folder) if info else None
                files += inner.glob("best.*") if inner else folder.glob("attempt-*/best.*")
            root = info.root if info else STANDALONE_ROOT
            found.append(os.path.relpath(files[-1], root) if files else "")
        return found

    def _with_fold(self, progress: LiveProgress) -> LiveProgress:
        """With the fold under way, and an ETA that covers those after it too."""
        done, spent, eta = self._done, time.monotonic() - self._began, progress.eta_seconds
        fold = min(len(done.values) + 1, done.count)
        if done.seconds:
            each = fmean(done.seconds)
            eta = max(each - spent, 0.0) if eta is None else eta
            eta = (eta + each * (done.count - fold)) * (len(done.values) < done.count)
        elif eta is not None:
            eta += (spent + eta) * (done.count - fold)
        return replace(progress, fold=fold, folds=done.count, eta_seconds=eta)


def _value_of(result: Any, fold: int) -> float:
    try:
        return float(result.detach() if hasattr(result, "detach") else result)
    except (TypeError, ValueError, RuntimeError):
        raise BadResult(
            f"Fold {fold} returned {result!r:.80}. Return one number, such as run.best."
        ) from None


def _stored(run: RunState) -> dict[str, Any]:
    described = {"epochs": run.epochs, "direction": run.stopping.direction, "monitor": run.monitor}
    return {**described, "state": run.state_dict()}


def _restored(stored: dict[str, Any]) -> RunState:
    run = RunState(stored["epochs"], EarlyStopping(stored["direction"]), stored["monitor"])
    run.load_state_dict(stored["state"])
    return run
