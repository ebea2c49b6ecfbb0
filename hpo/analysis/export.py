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
from dataclasses import dataclass, replace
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
    study: str | optuna.Study | None = None,
    *,
    dir: str | os.PathLike[str] = "runs",
    storage: str | None = None,
) -> Results:
    """All trials of a study and their curves, as pandas data frames. The study may be running.

    ::

        results = trialyard.load_results()
        results.trials.groupby("params_optimizer")["value"].median()
        results.curves.pivot(index="epoch", columns="number", values="val_loss").plot()

    Args:
        study: Its name, or what ``optimize`` has returned. That gives the storage, but not ``dir``.
        dir, storage: As the commands' ``--dir`` and ``--storage``.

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
        trials = each_trial(locator)
        logged = {trial.number: list(_logged_curves(locator, trial)) for trial in trials}
        read = _with_reports(locator, trials, also={n for n, own in logged.items() if not own})
        curves = (c for t in read.trials for c in logged[t.number] or _reported_curves(read, t))
        columns, rows = _flattened(read, (_record(read, t, logged[t.number]) for t in read.trials))
        frame = pd.DataFrame(rows, columns=columns)
        numeric = list(frame.dropna(axis=1, how="all").select_dtypes("number"))
        for name in map(str, frame.drop(columns=numeric).filter(like=PARAMETER_PREFIX)):
            # As text, since pandas would take the choice None for a missing value.
            is_none = np.array([row.get(name, 0) is None for row in rows], bool)
            if is_none.any():
                frame[name] = frame[name].astype(object).mask(is_none, "None")
        best = [result_of(locator, trial) for trial in read.best]
        return Results(frame, _curve_frame(curves), best)


def write_export(locator: StudyLocator, form: str, out: TextIO) -> StudyResults:
    """As CSV, or as one JSON list with a trial on each line."""
    study = _with_reports(locator, each_trial(locator))
    records = (_record(study, t, list(_logged_curves(locator, t))) for t in study.trials)
    if form == "json":
        out.write("[" + ",".join(f"\n{json.dumps(finite(each))}" for each in records) + "\n]\n")
    else:
        columns, rows = _flattened(study, records)
        writer = csv.DictWriter(out, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    return study


def each_trial(locator: StudyLocator) -> list[FrozenTrial]:
    """By number, without their reports, which would take most of the time."""
    return locator.read(partial(read_study, study_id=locator.key.study_id, curves=False))


def _with_reports(
    locator: StudyLocator, trials: list[FrozenTrial], also: Iterable[int] = ()
) -> StudyResults:
    """Reports are read for the leaders, for those that noted no best one, and ``also`` these."""
    study = StudyResults.of(optuna.Study(locator.key.name, locator.opened), trials)
    also = {*also, *(trial.number for trial in study.leaders)}

    def needs_reports(trial: FrozenTrial) -> bool:
        noted = trial.user_attrs
        lacks_best = attrs.BEST not in noted and (attrs.EPOCH in noted or attrs.WORKER not in noted)
        return lacks_best or _is_pruned_with_folds(trial) or trial.number in also

    wanted = list(map(trial_id_of, filter(needs_reports, trials)))
    whole = {trial.number: trial for trial in locator.read(partial(read_trials, trial_ids=wanted))}
    return replace(study, trials=[whole.get(trial.number, trial) for trial in trials])


def _cell(value: Any) -> str:
    """A number stays one, ``-inf`` included, or its whole column would be read as text."""
    return repr(value) if isinstance(value, float) else spell(finite(value))


class _Curve(NamedTuple):
    """Rows of numbers, kept as CSV text, which NumPy parses far faster than Python does."""

    number: int
    fold: int
    columns: tuple[str, ...]
    rows: list[str]


def _record(study: StudyResults, trial: FrozenTrial, logged: list[_Curve]) -> _Record:
    """The trial as JSON shows it."""
    status, noted = study.statuses[trial.number], trial.user_attrs
    reports = {} if attrs.FOLDS in noted else _by_epoch(trial)
    sound = (epoch for epoch, value in reports.items() if math.isfinite(value))
    best = min(sound, key=lambda epoch: study.curve_sign * reports[epoch], default=None)
    queued = {} if trial.state.is_finished() else trial.system_attrs.get(FIXED_PARAMS, {})
    # Optuna takes a pruned trial's last report for its value.
    as_value = float if trial.state is TrialState.COMPLETE else study.as_value
    value = one_or_several(list(map(as_value, status.values))) if as_value else None
    if _is_pruned_with_folds(trial) and study.has_one_objective:
        value = study.score(trial)  # One fold may be far easier than the others.
    # The call whose weights the trial keeps has earned its value.
    weights, *_ = noted.get(attrs.FOLD_CHECKPOINTS) or [noted.get(attrs.CHECKPOINT)]
    call = re.search(r"/call-(\d+)/best", str(weights))
    if call and trial.state is TrialState.COMPLETE:
        logged = [curve for curve in logged if curve.fold == int(call[1])]
    # One that is pruned may not have come to its constraints.
    is_judged = trial.state in ([TrialState.COMPLETE] if study.has_constraints else JUDGED)
    return {
        "number": trial.number,
        "state": status.state,
        "outcome": status.outcome or None,
        "value": value,
        "params": queued | trial.params,
        "best_epoch": noted.get(attrs.BEST_EPOCH, best),
        "epochs": status.epochs_trained,
        "seconds": status.seconds,
        "reason": status.reason,
        "best_value": noted.get(attrs.BEST, None if best is None else reports[best]),
        "user_attrs": attrs.users_own(noted),
        "seed": noted.get(attrs.SEED),
        "feasible": is_feasible(trial) if is_judged or constraints_of(trial) else None,
        "code_version": trial.system_attrs.get(attrs.CODE_VERSION),
        "metrics": _metrics_at(logged[0], noted.get(attrs.BEST_EPOCH)) if logged else {},
    }


def _is_pruned_with_folds(trial: FrozenTrial) -> bool:
    return trial.state is TrialState.PRUNED and attrs.FOLDS in trial.user_attrs


def _by_epoch(trial: FrozenTrial) -> dict[int, float]:
    """Its reports. The runner counts those of ``trial.report`` from 1, whatever their steps."""
    reports = curve_of(trial)
    is_counted = trial.user_attrs.get(attrs.EPOCH) == len(reports)
    return dict(enumerate(reports.values(), 1)) if is_counted else reports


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


def _reported_curves(study: StudyResults, trial: FrozenTrial) -> list[_Curve]:
    """A fold that has no epochs is one row, with the fold's value."""
    name = study.metrics[0] if study.has_one_objective else "value"
    if folds := study.fold_values(trial):
        values = enumerate(folds, 1)
        return [_Curve(trial.number, fold, ("epoch", name), [f"nan,{v}"]) for fold, v in values]
    steps, reports = list(curve_of(trial)), _by_epoch(trial)
    columns = ("epoch", name) if steps == list(reports) else ("epoch", name, "step")
    cells = zip(reports, reports.values(), steps, strict=True)
    rows = [",".join(map(repr, row[: len(columns)])) for row in cells]
    return [_Curve(trial.number, 1, columns, rows)] if rows else []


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
