"""Reading and writing trials in Optuna's tables. Every write is safe to repeat."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from sys import intern
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import Select, TableClause, bindparam, func, select

from ..optuna_private import trial_id_of
from ..sql import tables
from ..sql.connection import IDS, Row, Session, Statement, upsert
from ..sql.encoding import (
    load_distribution,
    load_float,
    load_json,
    load_time,
    store_distribution,
    store_float,
    store_json,
    store_time,
)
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
    return [(TrialState[state], load_json(text)) for state, text in rows]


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
    values = load_json(f"[{','.join(row[2] for row in rows)}]")
    if isinstance(values, str) or len(values) != len(rows):
        values = [load_json(row[2]) for row in rows]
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


_is_trial = trials.c.trial_id == bindparam("trial_id")
_in_study = trials.c.study_id == bindparam("study_id")
_LOCK = Statement(
    select(trials.c.state, trials.c.study_id, trials.c.number).where(_is_trial).with_for_update()
)
_LAST_NUMBER = Statement(select(func.max(trials.c.number)).where(_in_study))
_ID = Statement(select(trials.c.trial_id).where(_in_study, trials.c.number == bindparam("number")))
_INSERT = Statement(
    trials.insert().values({c.name: bindparam(c.name) for c in trials.c if c.name != "trial_id"})
)
_set_state = trials.update().where(_is_trial).values(state=bindparam("state"))
_SET_STATE = Statement(_set_state)
_START = Statement(_set_state.values(datetime_start=bindparam("now")))
_END = Statement(_set_state.values(datetime_complete=bindparam("now")))
_PARAM = upsert(tables.params, ["trial_id", "param_name"], ["param_value", "distribution_json"])
_USER_ATTR = upsert(tables.user_attrs, ["trial_id", "key"], ["value_json"])
_SYSTEM_ATTR = upsert(tables.system_attrs, ["trial_id", "key"], ["value_json"])
_VALUE = upsert(tables.values, ["trial_id", "objective"], ["value", "value_type"])
_REPORT = upsert(reports, ["trial_id", "step"], ["intermediate_value", "intermediate_value_type"])
_DROP_REPORTS = Statement(
    reports.delete().where(
        reports.c.trial_id == bindparam("trial_id"), reports.c.step >= bindparam("step")
    )
)


@dataclass(kw_only=True)
class Changes:
    """What is to be written to one trial. Attributes are JSON text already."""

    params: dict[str, tuple[float, BaseDistribution]] = field(default_factory=dict)
    user_attrs: dict[str, str] = field(default_factory=dict)
    system_attrs: dict[str, str] = field(default_factory=dict)
    drop_reports_from: int | None = None
    reports: dict[int, float] = field(default_factory=dict)
    values: Sequence[float] | None = None
    state: TrialState | None = None


def lock_trial(session: Session, trial_id: int) -> tuple[TrialState, int, int]:
    """Its state, study id and number."""
    row = session.first(_LOCK, trial_id=trial_id)
    if row is None:
        raise KeyError(f"No trial has the id {trial_id}.")
    return TrialState[row[0]], row[1], row[2]


def find_trial(session: Session, study_id: int, number: int) -> int | None:
    row = session.first(_ID, study_id=study_id, number=number)
    return None if row is None else int(row[0])


def insert_trial(
    session: Session,
    study_id: int,
    template: FrozenTrial | None,
    now: datetime,
    first_number: int = 0,
) -> tuple[int, int]:
    """Returns its id and number. The study's row must be locked."""
    last = session.all(_LAST_NUMBER, study_id=study_id)[0][0]
    number = max(first_number, 0 if last is None else last + 1)
    session.run(
        _INSERT,
        study_id=study_id,
        number=number,
        state=(template.state if template else TrialState.RUNNING).name,
        datetime_start=store_time(template.datetime_start if template else now),
        datetime_complete=store_time(template.datetime_complete if template else None),
    )
    trial_id = int(session.all(_ID, study_id=study_id, number=number)[0][0])
    if template:
        write_trial(session, trial_id, _contents(template), now)
    return trial_id, number


def write_trial(session: Session, trial_id: int, changes: Changes, now: datetime) -> None:
    """The trial's row must be locked. ``now`` dates a change of state."""
    key = {"trial_id": trial_id}
    for name, (value, distribution) in changes.params.items():
        text = store_distribution(distribution)
        session.run(
            _PARAM, **key, param_name=name, param_value=float(value), distribution_json=text
        )
    for statement, attrs in (
        (_USER_ATTR, changes.user_attrs),
        (_SYSTEM_ATTR, changes.system_attrs),
    ):
        if attrs:
            session.run_each(statement, ({**key, "key": k, "value_json": attrs[k]} for k in attrs))
    if changes.drop_reports_from is not None:
        session.run(_DROP_REPORTS, **key, step=changes.drop_reports_from)
    for step, value in changes.reports.items():
        stored, kind = store_float(value)
        session.run(
            _REPORT, **key, step=step, intermediate_value=stored, intermediate_value_type=kind
        )
    for objective, value in enumerate(changes.values or ()):
        stored, kind = store_float(value)
        session.run(_VALUE, **key, objective=objective, value=stored, value_type=kind)
    if changes.state is not None:
        dated = changes.state is not TrialState.WAITING
        set_state(session, trial_id, changes.state, now if dated else None)


def set_state(session: Session, trial_id: int, state: TrialState, now: datetime | None) -> None:
    """Without ``now``, the trial keeps its dates."""
    if now is None:
        session.run(_SET_STATE, trial_id=trial_id, state=state.name)
    else:
        statement = _END if state.is_finished() else _START
        session.run(statement, trial_id=trial_id, state=state.name, now=store_time(now))


def _contents(trial: FrozenTrial) -> Changes:
    spaces = trial.distributions
    return Changes(
        params={k: (spaces[k].to_internal_repr(v), spaces[k]) for k, v in trial.params.items()},
        user_attrs={key: store_json(value) for key, value in trial.user_attrs.items()},
        system_attrs={key: store_json(value) for key, value in trial.system_attrs.items()},
        reports=trial.intermediate_values,
        values=trial.values,
    )
