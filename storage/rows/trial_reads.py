"""Building Optuna's ``FrozenTrial`` objects from its tables."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from sys import intern
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import Select, TableClause, bindparam, func, select

from ..optuna_private import trial_id_of
from ..sql import tables
from ..sql.connection import IDS, Row, Session, Statement
from ..sql.encoding import load_distribution, load_float, load_time
from ..sql.tables import params, reports, trials

HEAD = select(
    trials.c.trial_id,
    trials.c.number,
    trials.c.state,
    trials.c.datetime_start,
    trials.c.datetime_complete,
)
"""A trial's own row. Read it first: if it says that the trial has ended, the rest is final."""


def _parts(table: TableClause, *columns: str) -> Select[*Row]:
    chosen = (table.c[name] for name in ("trial_id", *columns))
    return select(*chosen).where(table.c.trial_id.in_(IDS))


_HEADS = Statement(HEAD.where(trials.c.trial_id.in_(IDS)).order_by(trials.c.trial_id))
_PARAMS = Statement(
    _parts(params, "param_name", "param_value", "distribution_json").order_by(params.c.param_id)
)
_USER_ATTRS = Statement(_parts(tables.user_attrs, "key", "value_json"))
_SYSTEM_ATTRS = Statement(_parts(tables.system_attrs, "key", "value_json"))
_VALUES = Statement(
    _parts(tables.values, "value", "value_type").order_by(tables.values.c.objective)
)
_REPORTS = Statement(
    _parts(reports, "step", "intermediate_value", "intermediate_value_type").order_by(
        reports.c.trial_id, reports.c.step
    )
)
_DISTRIBUTION = Statement(
    select(params.c.distribution_json)
    .join_from(params, trials, params.c.trial_id == trials.c.trial_id)
    .where(trials.c.study_id == bindparam("study_id"), params.c.param_name == bindparam("name"))
    .limit(1)
)
_SEEN = Statement(
    select(params.c.param_name, params.c.distribution_json)
    .join_from(params, trials, params.c.trial_id == trials.c.trial_id)
    .where(trials.c.study_id == bindparam("study_id"))
    .group_by(params.c.param_name, params.c.distribution_json)
    .order_by(func.min(params.c.param_id))
)
_STATES = Statement(
    select(trials.c.trial_id, trials.c.number, trials.c.state)
    .where(trials.c.study_id == bindparam("study_id"))
    .order_by(trials.c.number)
)
_WITH_ATTR = Statement(
    select(trials.c.state, tables.system_attrs.c.value_json)
    .join_from(trials, tables.system_attrs, tables.system_attrs.c.trial_id == trials.c.trial_id)
    .where(
        trials.c.study_id == bindparam("study_id"), tables.system_attrs.c.key == bindparam("key")
    )
)


def system_attr_values(session: Session, study_id: int, key: str) -> list[tuple[TrialState, Any]]:
    """For each trial that has this system attribute: its state, and the value."""
    rows = session.all(_WITH_ATTR, study_id=study_id, key=key)
    return [(TrialState[state], json.loads(text)) for state, text in rows]


def list_trials(session: Session, study_id: int) -> list[tuple[int, int, TrialState]]:
    """Each trial's id, number and state, by number."""
    rows = session.all(_STATES, study_id=study_id)
    return [(trial_id, number, TrialState[state]) for trial_id, number, state in rows]


def read_trials(
    session: Session, trial_ids: Collection[int], *, curves: bool = True
) -> list[FrozenTrial]:
    heads = session.among(_HEADS, sorted(trial_ids))
    return build_trials(session, heads, curves_of=trial_ids if curves else ())


def read_study(session: Session, study_id: int, *, curves: bool = True) -> list[FrozenTrial]:
    """All of its trials, by number."""
    return read_in_order(session, [row[0] for row in list_trials(session, study_id)], curves=curves)


def read_in_order(
    session: Session, trial_ids: Sequence[int], *, curves: bool = True
) -> list[FrozenTrial]:
    by_id = {trial_id_of(trial): trial for trial in read_trials(session, trial_ids, curves=curves)}
    return [by_id[trial_id] for trial_id in trial_ids if trial_id in by_id]


def build_trials(
    session: Session, heads: Sequence[Row], *, curves_of: Collection[int]
) -> list[FrozenTrial]:
    found = {head[0]: _empty_trial(*head) for head in heads}
    for trial_id, name, value, text in session.among(_PARAMS, found):
        trial, distribution = found[trial_id], load_distribution(text)
        trial.distributions[intern(name)] = distribution
        trial.params[intern(name)] = distribution.to_external_repr(value)
    for trial_id, key, value in _decoded(session.among(_USER_ATTRS, found)):
        found[trial_id].user_attrs[key] = value
    for trial_id, key, value in _decoded(session.among(_SYSTEM_ATTRS, found)):
        found[trial_id].system_attrs[key] = value
    ended = [trial_id for trial_id, trial in found.items() if trial.state.is_finished()]
    for trial_id, value, kind in session.among(_VALUES, ended):
        trial = found[trial_id]
        trial.values = [*(trial.values or ()), load_float(value, kind)]
    for trial_id, step, value, kind in session.among(_REPORTS, found.keys() & curves_of):
        found[trial_id].intermediate_values[step] = load_float(value, kind)
    return list(found.values())


def first_distribution(session: Session, study_id: int, name: str) -> BaseDistribution | None:
    row = session.first(_DISTRIBUTION, study_id=study_id, name=name)
    return None if row is None else load_distribution(row[0])


def all_distributions(session: Session, study_id: int) -> list[tuple[str, BaseDistribution]]:
    """Each parameter with each distribution that it has had, in the order of their first use."""
    return [(name, load_distribution(text)) for name, text in session.all(_SEEN, study_id=study_id)]


def _decoded(rows: Sequence[Row]) -> Iterable[Row]:
    # One call of the parser for all rows costs a fifth of one call for each.
    values = json.loads(f"[{','.join(row[2] for row in rows)}]")
    return ((row[0], intern(row[1]), value) for row, value in zip(rows, values, strict=True))


def _empty_trial(trial_id: int, number: int, state: str, start: str, end: str) -> FrozenTrial:
    return FrozenTrial(
        number=number,
        state=TrialState[state],
        value=None,
        datetime_start=load_time(start),
        datetime_complete=load_time(end),
        params={},
        distributions={},
        user_attrs={},
        system_attrs={},
        intermediate_values={},
        trial_id=trial_id,
    )
