"""Connections, tables, migrations, and what differs between the databases."""
