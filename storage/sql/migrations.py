"""Bringing our tables from an earlier version to the present one."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Column, Connection, inspect
from sqlalchemy.schema import CreateColumn

from .tables import leases

# The columns that each version added. Each has a default, so that runners of an earlier release
# that are at work in the same database can finish.
_ADDED: dict[int, list[Column[Any]]] = {
    2: [leases.c.steps, leases.c.steps_at_crash, leases.c.paused]
}

VERSION = max(_ADDED)


def migrate(connection: Connection) -> None:
    """Under the schema's lock. It can be repeated, since MySQL cannot roll these steps back."""
    for column in (column for added in _ADDED.values() for column in added):
        table = column.table.name
        if column.name not in {found["name"] for found in inspect(connection).get_columns(table)}:
            definition = CreateColumn(column).compile(dialect=connection.dialect)
            connection.exec_driver_sql(f"ALTER TABLE {table} ADD COLUMN {definition}")
