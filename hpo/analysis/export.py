"""Every trial of a study as data: CSV, JSON, or the data frames of ``load_results``.

A trial's facts come from the database. Its metrics come from its ``epochs.csv``; where that is
missing, as for stock Optuna or on another host, its curve is the one that it reported.
"""

from __future__ import annotations

import csv
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import FIXED_PARAMS, constraints_of, is_feasible, trial_id_of
from ...storage.rows.trial_rows import read_study, read_trials
from ...storage.trial_folders import EPOCH_CSV
from ..study.locator import StudyLocator
from ..study.param_values import PARAMETER_PREFIX, is_tidy, quoted, spell
from .importance import curve_of
from .results import TrialResult, finite, located, one_or_several, result_of
from .study_results import JUDGED, StudyResults

if TYPE_CHECKING:
    import pandas as pd

_PLACE = ("number", "fold", "epoch")
# The keys of a trial's JSON, in the order of their columns. Three have a column for each name.
_KEYS = (
    *("number", "state", "outcome", "value", "params", "best_epoch", "epochs", "seconds"),
    *("reason", "best_value", "seed", "feasible", "code_version", "user_attrs", "metrics"),
)
_PREFIXES = {"params": PARAMETER_PREFIX, "user_attrs": "attrs_", "metrics": "metrics_"}
# What the loop measures itself, beside the logged metrics and early stopping's two averages.
_READING = re.compile(r"epoch|lr/group_\d+|(throughput|early_stopping|gpu)/.*|loss/train_val_gap")

_Record = dict[str, Any]


@dataclass(frozen=True)
class Results:
    """What ``load_results`` returns."""

    trials: pd.DataFrame
    """A row for each trial, with the columns of ``trialyard export``."""
    curves: pd.DataFrame
    """A row for each trial and epoch: ``number``, ``epoch``, and every logged metric.

    If trials trained several times, ``fold`` counts those from 1.
    """
    best: list[TrialResult]
    """The best feasible trial, or the Pareto front. It is empty until a trial is complete."""


def load_results(
    study: str | None = None, *, dir: str | os.PathLike[str] = "runs", storage: str | None = None
) -> Results:
    """All trials of a study and their curves, as pandas data frames. The study may be running.

    ::

        results = trialyard.load_results()
        results.trials.groupby("params_optimizer")["value"].median()
        results.curves.pivot(index="epoch", columns="number", values="val_loss").plot()

    Args:
        study, dir, storage: As the commands' ``--study``, ``--dir`` and ``--storage``.

    Raises:
        LookupError: There is no such study.
    """
    if find_spec("pandas") is None:
        raise ModuleNotFoundError(
            "load_results needs pandas. Install trialyard with its `pandas` extra, or run: "
            "pip install pandas"
        )
    import pandas as pd

    with located(study, dir, storage) as locator:
        study_results = _read(locator)
        trials, metrics = study_results.trials, study_results.metrics
        logged = [list(_logged_curves(locator, trial)) for trial in trials]
        reports = _reports(locator, (t for t, own in zip(trials, logged, strict=True) if not own))
        header, curves = ("epoch", "value" if metrics[1:] else metrics[0]), []
        for trial, own in zip(trials, logged, strict=True):
            curves += own or _reported_curves(trial, header, reports.get(trial.number, {}))
        columns, rows = _flattened(study_results, _records(locator, study_results, logged))
        best = [result_of(locator, trial) for trial in study_results.best]
        return Results(pd.DataFrame(rows, columns=columns), _curve_frame(curves), best)


def write_export(locator: StudyLocator, form: str, out: TextIO) -> StudyResults:
    """As CSV, or as one JSON list with a trial on each line."""
    study = _read(locator)
    records = _records(locator, study, (list(_logged_curves(locator, t)) for t in study.trials))
    if form == "json":
        out.write("[" + ",".join(f"\n{json.dumps(finite(each))}" for each in records) + "\n]\n")
    else:
        columns, rows = _flattened(study, records)
        writer = csv.DictWriter(out, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({column: spell(value) for column, value in row.items()} for row in rows)
    return study


def each_trial(locator: StudyLocator) -> list[FrozenTrial]:
    """By number, without their reports, which would take most of the time."""
    return locator.read(partial(read_study, study_id=locator.key.study_id, curves=False))


def _read(locator: StudyLocator) -> StudyResults:
    return StudyResults.of(optuna.Study(locator.key.name, locator.opened), each_trial(locator))


def _reports(locator: StudyLocator, trials: Iterable[FrozenTrial]) -> dict[int, dict[int, float]]:
    again = locator.read(partial(read_trials, trial_ids=list(map(trial_id_of, trials))))
    return {trial.number: curve_of(trial) for trial in again}


class _Curve(NamedTuple):
    """Rows of numbers, kept as CSV text, which NumPy parses far faster than Python does."""

    number: int
    fold: int
    columns: tuple[str, ...]
    rows: list[str]


def _records(
    locator: StudyLocator, study: StudyResults, logged: Iterable[list[_Curve]]
) -> Iterator[_Record]:
    """Each trial as JSON shows it. ``logged`` has each one's curves."""
    reports = _reports(locator, filter(_lacks_best, study.trials))
    for trial, curves in zip(study.trials, logged, strict=True):
        status, noted = study.statuses[trial.number], trial.user_attrs
        given = attrs.known_objectives(trial, len(study.metrics))
        best_of = max if study.maximize[given.index(None) if None in given else 0] else min
        reported = filter(math.isfinite, reports.get(trial.number, {}).values())
        queued = {} if trial.state.is_finished() else trial.system_attrs.get(FIXED_PARAMS, {})
        is_judged = trial.state in JUDGED or constraints_of(trial)
        yield {
            "number": trial.number,
            "state": status.state,
            "outcome": status.outcome or None,
            "value": one_or_several(status.values),
            "params": queued | trial.params,
            "best_epoch": noted.get(attrs.BEST_EPOCH),
            "epochs": status.epochs_trained,
            "seconds": status.seconds,
            "reason": status.reason,
            "best_value": noted.get(attrs.BEST, best_of(reported, default=None)),
            "user_attrs": attrs.users_own(noted),
            "seed": noted.get(attrs.SEED),
            "feasible": is_feasible(trial) if is_judged else None,
            "code_version": trial.system_attrs.get(attrs.CODE_VERSION),
            "metrics": _metrics_at(curves[0], noted.get(attrs.BEST_EPOCH)) if curves else {},
        }


def _lacks_best(trial: FrozenTrial) -> bool:
    """A trial of stock Optuna or of an earlier release has its best report only in its curve."""
    noted = trial.user_attrs
    had_one = trial.state is TrialState.PRUNED or attrs.BEST_EPOCH in noted
    return had_one and attrs.BEST not in noted and attrs.FOLDS not in noted


def _flattened(study: StudyResults, records: Iterable[_Record]) -> tuple[list[str], list[_Record]]:
    """The columns, and each trial's cells in them. A value that is unknown has no cell."""
    headings = {key: {} if key in _PREFIXES else {key: None} for key in _KEYS}
    if not study.has_one_objective:
        headings["value"] = dict.fromkeys(f"values_{index}" for index in range(len(study.metrics)))
    rows = []
    for record in records:
        if isinstance(record["value"], list):
            record |= dict(zip(headings["value"], record.pop("value"), strict=False))
        row = {key: v for key, v in record.items() if v is not None and key not in _PREFIXES}
        for key, prefix in _PREFIXES.items():
            row |= (cells := {_heading(prefix, name): v for name, v in record[key].items()})
            headings[key] |= dict.fromkeys(cells)
        rows.append(row)
    return [column for columns in headings.values() for column in columns], rows


@cache
def _heading(prefix: str, name: str) -> str:
    return prefix + (name if is_tidy(name) and name[0] != '"' else quoted(name))


def _logged_curves(locator: StudyLocator, trial: FrozenTrial) -> Iterator[_Curve]:
    """One for each time that the trial trained. A row that is still being written is left out."""
    folder = locator.within_root(trial.user_attrs.get(attrs.DIR))
    with suppress(OSError, csv.Error):
        for fold in count(1) if folder else ():
            path = f"{folder}/call-{fold}/{EPOCH_CSV}" if fold > 1 else f"{folder}/{EPOCH_CSV}"
            with open(path, encoding="utf-8-sig", errors="replace") as file:  # noqa: PTH123
                names = next(csv.reader(file), [])
                rows = file.read().split("\n")[:-1]
            rows = [row for row in rows if row.count(",") == len(names) - 1]
            if rows and names[0] == "epoch":
                yield _Curve(trial.number, fold, tuple(names), rows)


def _reported_curves(
    trial: FrozenTrial, columns: tuple[str, str], reports: dict[int, float]
) -> list[_Curve]:
    """A fold that has no epochs is one row, with the fold's value."""
    folds = [[f"nan,{value}"] for value in trial.user_attrs.get(attrs.FOLD_VALUES, ())]
    folds = folds or [[f"{step},{value!r}" for step, value in reports.items()]]
    return [_Curve(trial.number, fold, columns, rows) for fold, rows in enumerate(folds, 1) if rows]


def _metrics_at(curve: _Curve, epoch: int | None) -> dict[str, float]:
    """At that epoch. One that was logged only at the very end, such as a test score, counts too."""
    best = next((row for row in curve.rows if row.startswith(f"{epoch},")), "").split(",")
    last, found = curve.rows[-1].split(","), {}
    for index, name in _metric_columns(curve.columns).items():
        cell = best[index] if best[1:] else ""
        if not cell and not any(row.split(",")[index] for row in curve.rows[:-1]):
            cell = last[index]
        with suppress(ValueError):
            found[name] = float(cell)
    return found


@cache
def _metric_columns(columns: tuple[str, ...]) -> dict[int, str]:
    """By index. ``EpochCSV`` puts an apostrophe before a name that a spreadsheet would run."""
    names = [re.sub(r"^'(?=[-=+@\t\r])", "", name) for name in columns]
    best_averages = [name for name in names if re.fullmatch(r".+/best_.+_ema", name)]
    averages = {*best_averages, *(name.replace("/best_", "/", 1) for name in best_averages)}
    return {i: n for i, n in enumerate(names) if n not in averages and not _READING.fullmatch(n)}


def _curve_frame(curves: Iterable[_Curve]) -> pd.DataFrame:
    import pandas as pd

    groups, frames = defaultdict(list), []
    for curve in curves:
        groups[curve.columns].append(curve)
    for columns, group in groups.items():
        metrics = _metric_columns(columns)
        rows = (f"{number},{fold},{row}," for number, fold, _, rows in group for row in rows)
        filled = (row.replace(",,", ",nan,").replace(",,", ",nan,") for row in rows)
        used = [0, 1, 2, *(2 + index for index in metrics)]
        names = [*_PLACE, *(f"metrics_{n}" if n in _PLACE else n for n in metrics.values())]
        cells = np.loadtxt(filled, delimiter=",", ndmin=2, usecols=used)
        frames.append(pd.DataFrame(cells, columns=names))
    frame = pd.concat(frames or [pd.DataFrame(columns=list(_PLACE))])
    frame = frame.astype({name: int for name in _PLACE if frame[name].notna().all()})
    frame = frame.sort_values(["number", "fold"], kind="stable", ignore_index=True)
    return frame if (frame["fold"] > 1).any() else frame.drop(columns="fold")
