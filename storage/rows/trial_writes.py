"""Writing trials to Optuna's tables. Doing any of it twice leaves what doing it once does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import bindparam, func, select

from ..sql import tables
from ..sql.connection import Session, Statement, upsert
from ..sql.encoding import store_distribution, store_float, store_json, store_time
from ..sql.tables import reports, trials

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
