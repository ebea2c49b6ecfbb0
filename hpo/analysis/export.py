"""Every trial of a study as CSV or JSON, a few hundred at a time."""

from __future__ import annotations

import csv
import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TextIO

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs
from ...storage.optuna_private import FIXED_PARAMS, trial_id_of
from ...storage.overview import trial_status
from ...storage.rows.trial_rows import list_trials, read_trials
from ..study.locator import StudyLocator
from ..study.param_values import KnownParams, is_tidy, quoted, spell
from .results import finite, one_or_several

PARAMETER_PREFIX = "params_"  # As in Optuna's `trials_dataframe`.
_BATCH = 500
_BEFORE = ("number", "state", "outcome")
_AFTER = ("best_epoch", "epochs", "seconds", "reason", "best_value")


def write_json(locator: StudyLocator, out: TextIO) -> None:
    """One list, with a trial on each line."""
    found = each_trial(locator)
    out.write("[")
    for index, trial in enumerate(found):
        out.write(("," if index else "") + "\n" + json.dumps(finite(_record(trial))))
    out.write("\n]\n")


def write_csv(locator: StudyLocator, out: TextIO) -> None:
    study_id = locator.key.study_id
    # In this order, the header has every name of every row, though the study goes on meanwhile.
    listed = locator.read(partial(list_trials, study_id=study_id))
    ids = [trial_id for trial_id, _, _ in listed]
    open_ids = [trial_id for trial_id, _, state in listed if not state.is_finished()]
    unfinished = {trial_id_of(trial): trial for trial in _read(locator, open_ids)}
    names = dict.fromkeys(locator.read(lambda session: KnownParams.read(session, study_id)).names)
    names |= {name: None for trial in unfinished.values() for name in _params(trial)}
    objectives = len(locator.opened.get_study_directions(study_id))
    values = ["value"] if objectives == 1 else [f"values_{i}" for i in range(objectives)]

    writer = csv.writer(out, lineterminator="\n")
    writer.writerow([*_BEFORE, *values, *map(_heading, names), *_AFTER])
    for read in _read(locator, ids):
        trial = unfinished.get(trial_id_of(read), read)
        record = _record(trial)
        writer.writerow(
            [
                *(_cell(record[key]) for key in _BEFORE),
                *map(_cell, trial.values or [None] * objectives),
                *(spell(record["params"][n]) if n in record["params"] else "" for n in names),
                *(_cell(record[key]) for key in _AFTER),
            ]
        )


def each_trial(locator: StudyLocator) -> Iterator[FrozenTrial]:
    """By number, without their curves."""
    listed = locator.read(partial(list_trials, study_id=locator.key.study_id))
    return _read(locator, [trial_id for trial_id, _, _ in listed])


def _read(locator: StudyLocator, ids: Sequence[int]) -> Iterator[FrozenTrial]:
    for start in range(0, len(ids), _BATCH):
        batch = locator.read(
            partial(read_trials, trial_ids=ids[start : start + _BATCH], curves=False)
        )
        _fill_in_best(locator, batch)
        yield from sorted(batch, key=lambda trial: trial.number)


def _fill_in_best(locator: StudyLocator, trials: Sequence[FrozenTrial]) -> None:
    """From its curve, for a trial of stock Optuna or of an earlier release."""
    lacking = {
        trial_id_of(trial): trial
        for trial in trials
        if attrs.BEST not in trial.user_attrs
        and (trial.state is TrialState.PRUNED or attrs.BEST_EPOCH in trial.user_attrs)
    }
    if not lacking:
        return
    direction = locator.opened.get_study_directions(locator.key.study_id)[0]
    best_of = max if direction is StudyDirection.MAXIMIZE else min
    for read in locator.read(partial(read_trials, trial_ids=list(lacking))):
        if values := list(filter(math.isfinite, read.intermediate_values.values())):
            lacking[trial_id_of(read)].user_attrs[attrs.BEST] = best_of(values)


def _record(trial: FrozenTrial) -> dict[str, Any]:
    status = trial_status(trial)
    return {
        "number": trial.number,
        "state": status.state,
        "outcome": status.outcome or None,
        "value": one_or_several(status.values),
        "params": _params(trial),
        "best_epoch": trial.user_attrs.get(attrs.BEST_EPOCH),
        "epochs": trial.user_attrs.get(attrs.TOTAL_EPOCH, status.epochs_trained),
        "seconds": status.seconds,
        "reason": status.reason,
        "best_value": trial.user_attrs.get(attrs.BEST),
        "user_attrs": attrs.users_own(trial.user_attrs),
    }


def _params(trial: FrozenTrial) -> dict[str, Any]:
    """One that has not ended shows what it was queued with."""
    queued = {} if trial.state.is_finished() else trial.system_attrs.get(FIXED_PARAMS, {})
    return queued | trial.params


def _heading(name: str) -> str:
    return PARAMETER_PREFIX + (name if is_tidy(name) and name[0] != '"' else quoted(name))


def _cell(value: Any) -> str:
    return "" if value is None else spell(value)
