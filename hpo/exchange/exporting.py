"""Every trial of a study as CSV or JSON, a few hundred at a time."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TextIO

from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import bindparam, select

from ...storage import attrs
from ...storage.database import Statement
from ...storage.overview import trial_facts
from ...storage.tables import state_is, trials
from ...storage.trial_reads import read_trials
from ..place import Place
from ..results import finite, one_or_several
from .space import Space
from .spelling import is_tidy, quoted, spell

PARAMETER_PREFIX = "params_"  # As in Optuna's `trials_dataframe`.
_BATCH = 500
_BEFORE, _AFTER = ("number", "state", "outcome"), ("best_epoch", "epochs", "seconds", "reason")

_ids = select(trials.c.trial_id).where(trials.c.study_id == bindparam("study_id"))
_ALL = Statement(_ids.order_by(trials.c.number))
_OPEN = Statement(_ids.where(state_is(TrialState.WAITING, TrialState.RUNNING)))


def write_json(place: Place, out: TextIO) -> None:
    """One list, with a trial on each line."""
    found = each_trial(place)
    out.write("[")
    for index, trial in enumerate(found):
        out.write(("," if index else "") + "\n" + json.dumps(finite(_record(trial))))
    out.write("\n]\n")


def write_csv(place: Place, out: TextIO) -> None:
    study_id = place.key.study_id
    # In this order, the header has every name of every row, though the study goes on meanwhile.
    ids = _trial_ids(place, _ALL)
    unfinished = {trial._trial_id: trial for trial in _read(place, _trial_ids(place, _OPEN))}
    names = dict.fromkeys(place.read(lambda session: Space.read(session, study_id)).names)
    names |= {name: None for trial in unfinished.values() for name in _params(trial)}
    objectives = len(place.opened.get_study_directions(study_id))
    values = ["value"] if objectives == 1 else [f"values_{i}" for i in range(objectives)]

    writer = csv.writer(out, lineterminator="\n")
    writer.writerow([*_BEFORE, *values, *map(_heading, names), *_AFTER])
    for read in _read(place, ids):
        trial = unfinished.get(read._trial_id, read)
        record = _record(trial)
        writer.writerow(
            [
                *(_cell(record[key]) for key in _BEFORE),
                *map(_cell, trial.values or [None] * objectives),
                *(spell(record["params"][n]) if n in record["params"] else "" for n in names),
                *(_cell(record[key]) for key in _AFTER),
            ]
        )


def each_trial(place: Place) -> Iterator[FrozenTrial]:
    """By number, without their curves."""
    return _read(place, _trial_ids(place, _ALL))


def _trial_ids(place: Place, which: Statement) -> list[int]:
    study_id = place.key.study_id
    return [row[0] for row in place.read(lambda session: session.all(which, study_id=study_id))]


def _read(place: Place, ids: Sequence[int]) -> Iterator[FrozenTrial]:
    for start in range(0, len(ids), _BATCH):
        batch = place.read(
            partial(read_trials, trial_ids=ids[start : start + _BATCH], curves=False)
        )
        yield from sorted(batch, key=lambda trial: trial.number)


def _record(trial: FrozenTrial) -> dict[str, Any]:
    facts = trial_facts(trial)
    return {
        "number": trial.number,
        "state": facts.state,
        "outcome": facts.outcome or None,
        "value": one_or_several(facts.values),
        "params": _params(trial),
        "best_epoch": trial.user_attrs.get(attrs.BEST_EPOCH),
        "epochs": facts.epochs_trained,
        "seconds": facts.seconds,
        "reason": facts.reason,
        "user_attrs": {k: v for k, v in trial.user_attrs.items() if not k.startswith("yard:")},
    }


def _params(trial: FrozenTrial) -> dict[str, Any]:
    """One that has not ended shows what it was queued with."""
    queued = {} if trial.state.is_finished() else trial.system_attrs.get("fixed_params", {})
    return queued | trial.params


def _heading(name: str) -> str:
    return PARAMETER_PREFIX + (name if is_tidy(name) and name[0] != '"' else quoted(name))


def _cell(value: Any) -> str:
    return "" if value is None else spell(value)
