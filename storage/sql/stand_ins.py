"""Reading a database that lacks some of our tables or columns, and in which we may not add them.

That is one of stock Optuna or of an earlier release, on a read-only disk or under a read-only role.
A common table expression in front of each statement stands in for what is missing.
"""

from __future__ import annotations

from typing import Any

from sqlalchemy import Column, Connection, String, Table, inspect

from ..errors import StorageError
from . import tables


def stand_ins_for(connection: Connection, denial: StorageError) -> str:
    """The ``WITH`` clause. Raises the denial if not even Optuna's tables are there."""
    inspector = inspect(connection)
    names = set(inspector.get_table_names())
    if not {tables.studies.name, tables.trials.name} <= names:
        raise denial
    quote, parts = connection.dialect.identifier_preparer.quote, []
    for table in tables.metadata.sorted_tables:
        found = inspector.get_columns(table.name) if table.name in names else []
        if missing := _missing(table, {column["name"] for column in found}):
            added = ", ".join(f"{_blank(column)} AS {quote(column.name)}" for column in missing)
            real = f"{quote(str(inspector.default_schema_name))}.{table.name}"
            body = f"older.*, {added} FROM {real} AS older"
            parts.append(
                f"{table.name} AS (SELECT {body if found else f'{added} FROM studies WHERE 1 = 0'})"
            )
    return f"WITH {', '.join(parts)} " if parts else ""


def _missing(table: Table, present: set[str]) -> list[Column[Any]]:
    return [column for column in table.c if column.name not in present]


def _blank(column: Column[Any]) -> str:
    return "''" if isinstance(column.type, String) else "0"
