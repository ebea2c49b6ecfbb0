"""What to do about a database's error.

It goes by the error's text, because PostgreSQL's drivers give no code for a failed connection.
"""

import re

from sqlalchemy.engine import URL

CROWDED = re.compile(
    r"too many (connections|clients)|connection slots are reserved|no more connections allowed"
    r"|max_user_connections",
    re.IGNORECASE,
)
_READ_ONLY = r"read.?only (database|transaction|mode)|--(super-)?read-only"
_NO_PRIVILEGE = r"permission denied for|must be owner|command denied|no schema has been selected"
DENIED = re.compile(f"{_READ_ONLY}|{_NO_PRIVILEGE}", re.IGNORECASE)

MORE_CONNECTIONS = (
    "A runner needs one connection for each worker, and one more. Use fewer --workers, raise the "
    "limit of the server or the role, or go through a pooler such as PgBouncer."
)
_LOGIN = "Check the user and the password in the URL. In a password, write @ as %40."
_NO_DATABASE = "Create that database, or correct its name at the end of the URL."
_ON_POSTGRESQL = {
    r"for schema|no schema has been": "The role may not create tables, which since PostgreSQL 15 "
    "no ordinary role may. Have the database's owner run: GRANT USAGE, CREATE ON SCHEMA public "
    "TO {user};",
    r"must be owner": "The tables need an upgrade that only their owner may make. Run any "
    "trialyard command once as that role.",
    r"for database": "Have its owner run: GRANT CONNECT ON DATABASE {database} TO {user};",
    _NO_PRIVILEGE: "Have the tables' owner run: GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES "
    "IN SCHEMA public TO {user}; GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {user}; "
    "SELECT alone is enough for the commands that only read.",
    r"\b(ssl|tls)|certificate|no encryption": "PostgreSQL's TLS options are ?sslmode=require, or "
    "?sslmode=verify-full&sslrootcert=CA_FILE. For a server without TLS, leave them out.",
    r"pg_hba": "The server's pg_hba.conf must let this user in from this host.",
    r"authentication failed|no password supplied|role .* does not exist|no such user": _LOGIN,
    r"database .* does not exist|no such database": _NO_DATABASE,
}
_MYSQL_TLS = (
    "PyMySQL's TLS options are ?ssl_ca=CA_FILE, with &ssl_check_hostname=false if the certificate "
    "names another host. It takes neither ssl=true nor ssl-mode. Without TLS, leave them out."
)
_ON_MYSQL = {
    r"'cryptography' package": "MySQL's default login needs a package: pip install 'pymysql[rsa]'",
    rf"{_NO_PRIVILEGE}|denied for user .* to database": "Have an administrator run: GRANT SELECT, "
    "INSERT, UPDATE, DELETE, CREATE, ALTER, INDEX, REFERENCES ON {database}.* TO {user}; "
    "SELECT alone is enough for the commands that only read.",
    r"\b(ssl|tls)|certificate|insecure transport": _MYSQL_TLS,
    r"access denied": f"{_LOGIN} If the account requires TLS, add ?ssl_ca=CA_FILE.",
    # MySQL answers an unknown user with a way of logging in that it picks at random.
    r"plugin .* is not loaded": f"{_LOGIN} Or the server has switched its way of login off.",
    r"unknown database|no database selected": _NO_DATABASE,
}
_ANYWHERE = {
    _READ_ONLY: "It can be read but not changed. To change it, use a role, a server or a copy "
    "that allows writing.",
    r"unexpected keyword|invalid connection option": "Remove that option from the URL.",
}


def advice_for(url: URL, cause: str, *, from_server: bool) -> str | None:
    """``from_server`` is false for an error that the driver raised over its own arguments."""
    kind = url.get_backend_name()
    if kind == "mysql" and not from_server and "cryptography" not in cause:
        is_other_option = "unexpected keyword" in cause and not re.search("ssl|tls", cause, re.I)
        if any(re.search("ssl|tls", key, re.I) for key in url.query) and not is_other_option:
            return _MYSQL_TLS
    rules = {"postgresql": _ON_POSTGRESQL, "mysql": _ON_MYSQL}.get(kind, {})
    for pattern, advice in ({CROWDED.pattern: MORE_CONNECTIONS} | rules | _ANYWHERE).items():
        if re.search(pattern, cause, re.IGNORECASE):
            return advice.format(user=url.username or "USER", database=url.database or "NAME")
    return None


def usual_advice(url: URL) -> str:
    """For a database that does not open, where nothing better is known."""
    if url.get_backend_name() == "sqlite":
        return "Check that the file is a writable SQLite database, or name another."
    return "Check the URL, and that the server is running and has that database."
