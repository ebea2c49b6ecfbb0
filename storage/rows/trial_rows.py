"""Reading and writing trials in Optuna's tables. Every write is safe to repeat."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from sys import intern
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from ..sql import encoding
from ..sql.connection import Row, Session
from ..sql.encoding import load_distribution, load_float, load_json, store_attrs, store_float

HEADS = "SELECT trial_id, number, state, datetime_start, datetime_complete FROM trials"
"""A trial's own row. Read it first: if it says that the trial has ended, the rest is final."""

_STUDYS_PARAMS = "trial_params JOIN trials USING (trial_id) WHERE study_id = :id"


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


def list_trials(session: Session, study_id: int) -> list[tuple[int, int, TrialState]]:
    """Each trial's id, number and state, by number."""
    sql = "SELECT trial_id, number, state FROM trials WHERE study_id = :id ORDER BY number"
    return [
        (id_, number, TrialState[state]) for id_, number, state in session.all(sql, id=study_id)
    ]


def find_trial(session: Session, study_id: int, number: int) -> int:
    sql = "SELECT trial_id FROM trials WHERE study_id = :id AND number = :number"
    if (trial_id := session.value(sql, id=study_id, number=number)) is None:
        raise KeyError(f"The study with id {study_id} has no trial {number}.")
    return int(trial_id)


def system_attr_values(session: Session, study_id: int, key: str) -> list[tuple[TrialState, Any]]:
    """For each trial that has this system attribute: its state, and the value."""
    sql = """SELECT state, value_json FROM trials JOIN trial_system_attributes USING (trial_id)
        WHERE study_id = :id AND "key" = :key"""
    rows = session.all(sql, id=study_id, key=key)
    return [(TrialState[state], load_json(text)) for state, text in rows]


def first_distribution(session: Session, study_id: int, name: str) -> BaseDistribution | None:
    sql = f"SELECT distribution_json FROM {_STUDYS_PARAMS} AND param_name = :name LIMIT 1"
    text = session.value(sql, id=study_id, name=name)
    return None if text is None else load_distribution(text)


def all_distributions(session: Session, study_id: int) -> list[tuple[str, BaseDistribution]]:
    """Each parameter with each distribution that it has had, in the order of their first use."""
    sql = f"""SELECT param_name, distribution_json FROM {_STUDYS_PARAMS}
        GROUP BY param_name, distribution_json ORDER BY min(param_id)"""
    return [(name, load_distribution(text)) for name, text in session.all(sql, id=study_id)]


def read_study(session: Session, study_id: int, *, curves: bool = True) -> list[FrozenTrial]:
    """All of its trials, by number."""
    return read_trials(session, [row[0] for row in list_trials(session, study_id)], curves=curves)


def read_trials(
    session: Session, trial_ids: Collection[int], *, curves: bool = True
) -> list[FrozenTrial]:
    """Those that exist, in the order of ``trial_ids``."""
    heads = {head[0]: head for head in session.among(f"{HEADS} WHERE trial_id IN IDS", trial_ids)}
    ordered = [heads[trial_id] for trial_id in trial_ids if trial_id in heads]
    return build_trials(session, ordered, curves_of=heads if curves else ())


def build_trials(
    session: Session, heads: Sequence[Row], *, curves_of: Collection[int]
) -> list[FrozenTrial]:
    found = {head[0]: _empty_trial(*head) for head in heads}

    def rows(table: str, columns: str, ids: Collection[int], order: str = "") -> list[Row]:
        sql = f"SELECT trial_id, {columns} FROM trial_{table} WHERE trial_id IN IDS"
        return session.among(f"{sql} ORDER BY {order}" if order else sql, ids)

    columns = "param_name, param_value, distribution_json"
    for trial_id, name, value, text in rows("params", columns, found, "param_id"):
        trial, distribution = found[trial_id], load_distribution(text)
        trial.distributions[intern(name)] = distribution
        trial.params[intern(name)] = distribution.to_external_repr(value)
    for trial_id, key, value in _decoded(rows("user_attributes", '"key", value_json', found)):
        found[trial_id].user_attrs[key] = value
    for trial_id, key, value in _decoded(rows("system_attributes", '"key", value_json', found)):
        found[trial_id].system_attrs[key] = value
    ended = [trial_id for trial_id, trial in found.items() if trial.state.is_finished()]
    for trial_id, value, kind in rows("values", "value, value_type", ended, "objective"):
        trial = found[trial_id]
        trial.values = [*(trial.values or ()), load_float(value, kind)]
    columns, ids = "step, intermediate_value, intermediate_value_type", found.keys() & curves_of
    for trial_id, step, value, kind in rows("intermediate_values", columns, ids, "trial_id, step"):
        found[trial_id].intermediate_values[step] = load_float(value, kind)
    return list(found.values())


def lock_trial(session: Session, trial_id: int) -> tuple[TrialState, int, int]:
    """Its state, study id and number."""
    sql = "SELECT state, study_id, number FROM trials WHERE trial_id = :id FOR UPDATE"
    if (row := session.first(sql, id=trial_id)) is None:
        raise KeyError(f"No trial has the id {trial_id}.")
    return TrialState[row[0]], row[1], row[2]


def insert_trial(
    session: Session,
    study_id: int,
    template: FrozenTrial | None = None,
    now: datetime | None = None,
    first_number: int = 0,
) -> tuple[int, int]:
    """Returns its id and number. Lock the study's row first. ``now`` is as in ``write_trial``."""
    last = session.value("SELECT max(number) FROM trials WHERE study_id = :id", id=study_id)
    number = max(first_number, 0 if last is None else last + 1)
    session.run(
        """INSERT INTO trials (study_id, number, state, datetime_start, datetime_complete)
        VALUES (:id, :number, :state, :start, :end)""",
        id=study_id,
        number=number,
        state=template.state.name if template else "RUNNING",
        start=encoding.store_time(template.datetime_start) if template else _date(session, now),
        end=encoding.store_time(template.datetime_complete) if template else None,
    )
    trial_id = find_trial(session, study_id, number)
    if template:
        spaces = template.distributions
        contents = Changes(
            params={
                k: (spaces[k].to_internal_repr(v), spaces[k]) for k, v in template.params.items()
            },
            user_attrs=store_attrs(template.user_attrs),
            system_attrs=store_attrs(template.system_attrs),
            reports=template.intermediate_values,
            values=template.values,
        )
        write_trial(session, trial_id, contents)
    return trial_id, number


def write_trial(
    session: Session, trial_id: int, changes: Changes, now: datetime | None = None
) -> None:
    """Its row must be locked. ``now`` dates its start or end, in place of the database's clock."""

    def upsert(table: str, columns: str, rows: Sequence[Row]) -> None:
        if rows:
            records = (dict(zip(columns.split(), row, strict=True)) for row in rows)
            session.upsert(f"trial_{table}", records, trial_id=trial_id)

    params = [
        (name, float(value), encoding.store_distribution(distribution))
        for name, (value, distribution) in changes.params.items()
    ]
    upsert("params", "param_name param_value distribution_json", params)
    upsert("user_attributes", "key value_json", [*changes.user_attrs.items()])
    upsert("system_attributes", "key value_json", [*changes.system_attrs.items()])
    if changes.drop_reports_from is not None:
        sql = "DELETE FROM trial_intermediate_values WHERE trial_id = :id AND step >= :step"
        session.run(sql, id=trial_id, step=changes.drop_reports_from)
    reports = [(step, *store_float(value)) for step, value in changes.reports.items()]
    upsert("intermediate_values", "step intermediate_value intermediate_value_type", reports)
    values = [(index, *store_float(value)) for index, value in enumerate(changes.values or ())]
    upsert("values", "objective value value_type", values)
    if changes.state is TrialState.WAITING:
        session.run("UPDATE trials SET state = 'WAITING' WHERE trial_id = :id", id=trial_id)
    elif changes.state is not None:
        date = "datetime_complete" if changes.state.is_finished() else "datetime_start"
        sql = f"UPDATE trials SET state = :state, {date} = :now WHERE trial_id = :id"
        session.run(sql, id=trial_id, state=changes.state.name, now=_date(session, now))


def _date(session: Session, now: datetime | None) -> str | None:
    return encoding.store_time(now or datetime.fromtimestamp(session.now()))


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
        datetime_start=encoding.load_time(start),
        datetime_complete=encoding.load_time(end),
        params={},
        distributions={},
        user_attrs={},
        system_attrs={},
        intermediate_values={},
        trial_id=trial_id,
    )
