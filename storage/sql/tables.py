"""The tables: Optuna's, as far as we use them, and ours beside them.

Ours are keyed by the study's UUID and have no foreign key into Optuna's, so that stock Optuna
can delete, copy and rename studies without knowing about them.
"""

from typing import Any

from sqlalchemy import Column, Double, Index, Integer, MetaData, String, Table, Text

# For each: the columns that tell its rows apart, and the others. Each may refer to earlier ones.
OPTUNA_TABLES = {
    "studies": ("study_name", "study_id"),
    "study_directions": ("study_id objective", "direction"),
    "study_user_attributes": ("study_id key", "value_json"),
    "study_system_attributes": ("study_id key", "value_json"),
    "trials": ("trial_id", "study_id number state datetime_start datetime_complete"),
    "trial_user_attributes": ("trial_id key", "value_json"),
    "trial_system_attributes": ("trial_id key", "value_json"),
    "trial_params": ("trial_id param_name", "param_id param_value distribution_json"),
    "trial_values": ("trial_id objective", "value value_type"),
    "trial_intermediate_values": ("trial_id step", "intermediate_value intermediate_value_type"),
    "trial_heartbeats": ("trial_id", ""),
}

# As a negation, which leaves the planner free to take trials in order from the index of numbers.
IS_WAITING = "state NOT IN ('RUNNING', 'COMPLETE', 'PRUNED', 'FAIL')"
HAS_ENDED = "state IN ('COMPLETE', 'PRUNED', 'FAIL')"

metadata = MetaData()


def key_of(table: str) -> list[str]:
    if table in OPTUNA_TABLES:
        return OPTUNA_TABLES[table][0].split()
    return [column.name for column in metadata.tables[table].primary_key]


def columns_of(optuna_table: str) -> set[str]:
    return set(" ".join(OPTUNA_TABLES[optuna_table]).split())


def _ours(name: str, *parts: Column[Any] | Index) -> Table:
    return Table(name, metadata, *parts, mysql_charset="utf8mb4")


def _counter(name: str) -> Column[int]:
    return Column(name, Integer, nullable=False, server_default="0")


_ours("yard_version", Column("version", Integer, primary_key=True, autoincrement=False))

# Times are seconds since 1970 by the database's clock.
_ours(
    "yard_studies",
    Column("study", String(32), primary_key=True),
    Column("study_id", Integer, nullable=False),
    _counter("next_worker"),
    Column("epilogue_at", Double),
)

_ours(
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
_ours(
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
_ours(
    "yard_submissions",
    Column("token", String(32), primary_key=True),
    Column("job", String(32), primary_key=True),
    Column("job_name", Text, nullable=False),
    Column("study_name", Text, nullable=False),
    Column("deadline", Double),
    _counter("state"),
    _counter("stalls"),
)
