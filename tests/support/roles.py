"""Database users with fewer rights than the tests' own."""

import uuid

import sqlalchemy
from servers import execute

PASSWORD = "r0le-Secret"


def new_role(url, privileges, connections=None):
    """The URL of a new user who has these privileges in this URL's database."""
    name, parsed = f"u{uuid.uuid4().hex[:12]}", sqlalchemy.make_url(url)
    if parsed.get_backend_name() == "postgresql":
        statements = [
            f"CREATE ROLE {name} LOGIN CONNECTION LIMIT {connections or -1}",
            f"GRANT {privileges} ON ALL TABLES IN SCHEMA public TO {name}",
            *[f"GRANT ALL ON SCHEMA public TO {name}"] * (privileges == "ALL"),
        ]
    else:
        limit = f"WITH MAX_USER_CONNECTIONS {connections or 0}"
        statements = [
            f"CREATE USER {name} IDENTIFIED BY '{PASSWORD}' {limit}",
            f"GRANT {privileges} ON {parsed.database}.* TO {name}",
        ]
    for statement in statements:
        execute(url, statement)
    return parsed.set(username=name, password=PASSWORD).render_as_string(hide_password=False)
