"""The tables: Optuna's, as far as we use them, and ours beside them.

Ours are keyed by the study's UUID and have no foreign key into Optuna's, so that stock Optuna
can delete, copy and rename studies without knowing about them.
"""

from __future__ import annotations

from typing import Any

from optuna.trial import TrialState
from sqlalchemy import (
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    TableClause,
    Text,
    column,
    literal_column,
    table,
)


def _optuna(name: str, columns: str) -> TableClause:
    return table(name, *map(column, columns.split()))


studies = _optuna("studies", "study_id study_name")
directions = _optuna("study_directions", "study_id objective direction")
study_user_attrs = _optuna("study_user_attributes", "study_id key value_json")
study_system_attrs = _optuna("study_system_attributes", "study_id key value_json")
trials = _optuna("trials", "trial_id study_id number state datetime_start datetime_complete")
user_attrs = _optuna("trial_user_attributes", "trial_id key value_json")
system_attrs = _optuna("trial_system_attributes", "trial_id key value_json")
params = _optuna("trial_params", "param_id trial_id param_name param_value distribution_json")
values = _optuna("trial_values", "trial_id objective value value_type")
reports = _optuna(
    "trial_intermediate_values",
    "trial_intermediate_value_id trial_id step intermediate_value intermediate_value_type",
)
heartbeats = _optuna("trial_heartbeats", "trial_id")

STUDY_PARTS = (directions, study_user_attrs, study_system_attrs)
TRIAL_PARTS = (user_attrs, system_attrs, params, values, reports, heartbeats)


def literal(text: str) -> ColumnElement[Any]:
    """One of our own constants. PostgreSQL would not compare a bound string with an enum."""
    return literal_column(f"'{text}'")


def state_is(*states: TrialState) -> ColumnElement[bool]:
    return trials.c.state.in_([literal(state.name) for state in states])


# As a negation, which leaves the planner free to take trials in order from the index of numbers.
is_waiting = ~state_is(*(state for state in TrialState if state is not TrialState.WAITING))

metadata = MetaData()


def _ours(name: str, *parts: Column[Any] | Index) -> Table:
    return Table(name, metadata, *parts, mysql_charset="utf8mb4")


def _counter(name: str) -> Column[int]:
    return Column(name, Integer, nullable=False, server_default="0")


version = _ours("yard_version", Column("version", Integer, primary_key=True, autoincrement=False))

# Times are seconds since 1970 by the database's clock.
yard_studies = _ours(
    "yard_studies",
    Column("study", String(32), primary_key=True),
    Column("study_id", Integer, nullable=False),
    _counter("next_worker"),
    Column("epilogue_at", Double),
)

runners = _ours(
    "yard_runners",
    Column("runner", String(32), primary_key=True),
    Column("study", String(32), nullable=False),
    Column("host", String(255), nullable=False),
    Column("process", Text, nullable=False),
    Column("job", String(255)),
    Column("lease_seconds", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("timeout_seconds", Double),
    Column("deadline", Double),
    _counter("stop"),
    Column("workers_json", Text, nullable=False),
)

# A row outlives its lease: it remembers the trial's attempts.
leases = _ours(
    "yard_leases",
    Column("study", String(32), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    _counter("attempt"),
    Column("runner", String(32)),  # NULL while nobody holds the trial.
    Column("worker", Integer),
    _counter("sampling"),
    _counter("ended"),
    _counter("epochs"),
    _counter("crashes"),
    _counter("epochs_at_crash"),
    _counter("steps"),  # As of its last checkpoint within an epoch.
    _counter("steps_at_crash"),
    _counter("paused"),  # 1 while it waits for the policy to choose it, and not for any worker.
    Index("yard_leases_holder", "study", "runner"),
)

# A Slurm job array. It is older than its study, and so knows it by name.
submissions = _ours(
    "yard_submissions",
    Column("token", String(32), primary_key=True),
    Column("job", String(32), primary_key=True),
    Column("job_name", Text, nullable=False),
    Column("study_name", Text, nullable=False),
    Column("deadline", Double),
    _counter("state"),
    _counter("stalls"),
)
