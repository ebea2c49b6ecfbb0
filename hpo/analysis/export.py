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
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain, count
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import FIXED_PARAMS, constraints_of, is_feasible, trial_id_of
from ...storage.overview import rank, trial_status
from ...storage.rows.trial_rows import list_trials, read_in_order
from ...storage.trial_folders import EPOCH_CSV
from ..study.locator import StudyLocator
from ..study.param_values import PARAMETER_PREFIX, is_tidy, quoted, spell
from .importance import curve_of
from .results import TrialResult, finite, located, one_or_several, read_ranked, result_of

if TYPE_CHECKING:
    import pandas as pd

_BATCH = 500
_PLACE = ("number", "fold", "epoch")
_BEFORE = ("number", "state", "outcome")
_AFTER = ("best_epoch", "epochs", "seconds", "reason", "best_value")
_LAST = ("seed", "feasible", "code_version")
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
        front = locator.read(partial(rank, study_id=locator.key.study_id)).best
        best = [result_of(locator, trial) for trial in read_ranked(locator, front)]
        curves: list[_EpochRows] = []
        columns, rows = _flattened(locator, list(_records(locator, curves)))
        return Results(pd.DataFrame(rows, columns=columns), _curve_frame(curves), best)


def write_json(locator: StudyLocator, out: TextIO) -> None:
    """One list, with a trial on each line."""
    lines = (json.dumps(finite(record)) for record in _records(locator))
    out.write("[" + ",".join(f"\n{line}" for line in lines) + "\n]\n")


def write_csv(locator: StudyLocator, out: TextIO) -> None:
    columns, rows = _flattened(locator, list(_records(locator)))
    writer = csv.DictWriter(out, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: spell(value) for column, value in row.items()} for row in rows)


def each_trial(locator: StudyLocator) -> Iterator[FrozenTrial]:
    """By number, without their curves."""
    return (trial for batch in _batches(locator) for trial in batch)


def _batches(locator: StudyLocator) -> Iterator[list[FrozenTrial]]:
    ids = [row[0] for row in locator.read(partial(list_trials, study_id=locator.key.study_id))]
    return (read_ranked(locator, ids[at : at + _BATCH]) for at in range(0, len(ids), _BATCH))


class _EpochRows(NamedTuple):
    """Rows of numbers, kept as CSV text, which NumPy parses far faster than Python does."""

    number: int
    fold: int
    columns: tuple[str, ...]
    rows: list[str]


def _records(locator: StudyLocator, curves: list[_EpochRows] | None = None) -> Iterator[_Record]:
    """Each trial as JSON shows it. If ``curves`` is given, each trial's are added to it."""
    storage, study_id = locator.opened, locator.key.study_id
    directions = storage.get_study_directions(study_id)
    names = storage.get_study_system_attrs(study_id).get(attrs.METRIC_NAMES, ())
    metric = str(names[0]) if len(names) == 1 else "value"
    for batch in _batches(locator):
        logged = {trial.number: list(_logged_curves(locator, trial)) for trial in batch}
        lacking = [
            trial_id_of(trial)
            for trial in batch
            if (curves is not None and not logged[trial.number]) or _lacks_best(trial)
        ]
        again = locator.read(partial(read_in_order, trial_ids=lacking))
        reports = {trial.number: curve_of(trial) for trial in again}
        for trial in batch:
            own, reported = logged[trial.number], reports.get(trial.number, {})
            if _lacks_best(trial):
                given = attrs.known_objectives(trial, len(directions))
                direction = directions[given.index(None) if None in given else 0]
                best_of = max if direction is StudyDirection.MAXIMIZE else min
                values = filter(math.isfinite, reported.values())
                trial.user_attrs[attrs.BEST] = best_of(values, default=None)
            if curves is not None:
                curves += own or _reported_curves(trial, metric, reported)
            yield _record(trial, own[0] if own else None)


def _lacks_best(trial: FrozenTrial) -> bool:
    """A trial of stock Optuna or of an earlier release has its best report only in its curve."""
    noted = trial.user_attrs
    had_one = trial.state is TrialState.PRUNED or attrs.BEST_EPOCH in noted
    return had_one and attrs.BEST not in noted and attrs.FOLDS not in noted


def _record(trial: FrozenTrial, curve: _EpochRows | None) -> _Record:
    status, noted = trial_status(trial), trial.user_attrs
    queued = {} if trial.state.is_finished() else trial.system_attrs.get(FIXED_PARAMS, {})
    is_judged = trial.state in (TrialState.COMPLETE, TrialState.PRUNED) or constraints_of(trial)
    return {
        "number": trial.number,
        "state": status.state,
        "outcome": status.outcome or None,
        "value": one_or_several(status.values),
        "params": queued | trial.params,
        "best_epoch": noted.get(attrs.BEST_EPOCH),
        "epochs": status.epochs_trained,
        "seconds": status.seconds,
        "reason": status.reason,
        "best_value": noted.get(attrs.BEST),
        "user_attrs": attrs.users_own(noted),
        "seed": noted.get(attrs.SEED),
        "feasible": is_feasible(trial) if is_judged else None,
        "code_version": trial.system_attrs.get(attrs.CODE_VERSION),
        "metrics": _metrics_at(curve, noted.get(attrs.BEST_EPOCH)) if curve else {},
    }


def _flattened(
    locator: StudyLocator, records: Sequence[_Record]
) -> tuple[list[str], list[_Record]]:
    """The columns, and each trial's cells in them. A value that is unknown has no cell."""
    objectives = len(locator.opened.get_study_directions(locator.key.study_id))
    values = ["value"] if objectives == 1 else [f"values_{index}" for index in range(objectives)]
    prefixes = {"params": PARAMETER_PREFIX, "user_attrs": "attrs_", "metrics": "metrics_"}
    params, own, metrics = headings = [
        {
            name: prefix + (name if is_tidy(name) and name[0] != '"' else quoted(name))
            for name in dict.fromkeys(name for record in records for name in record[key])
        }
        for key, prefix in prefixes.items()
    ]
    facts, rows = (*_BEFORE, *_AFTER, *_LAST), []
    for record in records:
        value = record["value"]
        row = {name: record[name] for name in facts if record[name] is not None}
        if value is not None:
            row |= zip(values, value if isinstance(value, list) else [value], strict=False)
        for key, heading in zip(prefixes, headings, strict=True):
            row |= {heading[name]: cell for name, cell in record[key].items()}
        rows.append(row)
    columns = [*_BEFORE, *values, *params.values(), *_AFTER, *_LAST]
    return [*columns, *own.values(), *metrics.values()], rows


def _logged_curves(locator: StudyLocator, trial: FrozenTrial) -> Iterator[_EpochRows]:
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
                yield _EpochRows(trial.number, fold, _unquoted(*names), rows)


@cache
def _unquoted(*names: str) -> tuple[str, ...]:
    """``EpochCSV`` puts an apostrophe before a name that a spreadsheet would run."""
    return tuple(re.sub(r"^'(?=[-=+@\t\r])", "", name) for name in names)


def _reported_curves(
    trial: FrozenTrial, metric: str, reports: dict[int, float]
) -> list[_EpochRows]:
    """A fold that has no epochs is one row, with the fold's value."""
    if folds := trial.user_attrs.get(attrs.FOLD_VALUES):
        pairs = enumerate(folds, 1)
        return [
            _EpochRows(trial.number, k, ("epoch", metric), [f"nan,{value}"]) for k, value in pairs
        ]
    rows = [f"{step},{value!r}" for step, value in reports.items()]
    return [_EpochRows(trial.number, 1, ("epoch", metric), rows)] if rows else []


def _metrics_at(curve: _EpochRows, epoch: int | None) -> dict[str, float]:
    """At that epoch. One that was logged only at the very end, such as a test score, counts too."""
    best = next((row for row in curve.rows if row.startswith(f"{epoch},")), "").split(",")
    last, found = curve.rows[-1].split(","), {}
    for index, name in _metric_columns(curve.columns):
        cell = best[index] if best[1:] else ""
        if not cell and not any(row.split(",")[index] for row in curve.rows[:-1]):
            cell = last[index]
        with suppress(ValueError):
            found[name] = float(cell)
    return found


@cache
def _metric_columns(columns: tuple[str, ...]) -> list[tuple[int, str]]:
    best_averages = [name for name in columns if re.fullmatch(r".+/best_.+_ema", name)]
    averages = {*best_averages, *(name.replace("/best_", "/", 1) for name in best_averages)}
    named = enumerate(columns)
    return [(i, name) for i, name in named if name not in averages and not _READING.fullmatch(name)]


def _curve_frame(curves: Iterable[_EpochRows]) -> pd.DataFrame:
    import pandas as pd

    by_columns = defaultdict(list)
    for curve in curves:
        by_columns[curve.columns].append(curve)
    frames = []
    for columns, group in by_columns.items():
        wanted = [(0, "epoch"), *_metric_columns(columns)]
        filled = chain.from_iterable(_without_blanks(curve.rows) for curve in group)
        cells = np.loadtxt(filled, delimiter=",", ndmin=2, usecols=[index for index, _ in wanted])
        names = [f"metrics_{name}" if name in _PLACE[:2] else name for _, name in wanted]
        lengths = [len(curve.rows) for curve in group]
        places = np.repeat([(curve.number, curve.fold) for curve in group], lengths, axis=0)
        frames.append(pd.DataFrame(np.hstack([places, cells]), columns=[*_PLACE[:2], *names]))
    frame = pd.concat(frames or [pd.DataFrame(columns=list(_PLACE))])
    frame = frame.astype({name: int for name in _PLACE if frame[name].notna().all()})
    frame = frame.sort_values(["number", "fold"], kind="stable", ignore_index=True)
    return frame if (frame["fold"] > 1).any() else frame.drop(columns="fold")


def _without_blanks(rows: list[str]) -> list[str]:
    text = "\n".join([*rows, ""])
    if ",," not in text and ",\n" not in text:
        return rows
    return text.replace(",,", ",nan,").replace(",,", ",nan,").replace(",\n", ",nan\n").splitlines()
