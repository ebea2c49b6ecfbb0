"""Turning a driver's error into one of ours, with advice on what to do.

It goes by the error's text, because PostgreSQL's drivers give no code for a failed connection.
"""

import re

from sqlalchemy.engine import URL
from sqlalchemy.exc import DBAPIError

from ..errors import AccessDenied, StorageError, Unavailable
from ..secrets import mask
from .dialects import BACKENDS
from .url import shown

_CROWDED = (
    r"too many (connections|clients)|connection slots are reserved|no more connections allowed"
    r"|max_user_connections"
)
_READ_ONLY = r"read.?only (database|transaction|mode)|--(super-)?read-only"
_NO_PRIVILEGE = r"permission denied for|must be owner|command denied|no schema has been selected"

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
_USUAL_FOR_A_FILE = "Check that the file is a writable SQLite database, or name another."
_USUAL_FOR_A_SERVER = "Check the URL, and that the server is running and has that database."


def translate(url: URL, error: Exception, *, opening: bool = False) -> StorageError:
    """With ``opening``, it may also be the driver's complaint about its own arguments."""
    backend, from_server = BACKENDS[url.get_backend_name()], not opening
    if isinstance(error, DBAPIError) and isinstance(error.orig, Exception):
        error, from_server = error.orig, True
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    cause, name = mask(line).rstrip("."), f"The database {shown(url)}"
    if backend.code_of(error) in backend.locked_codes:
        return Unavailable(f"{name} is locked: {cause}.", locked=True)
    usual = _USUAL_FOR_A_FILE if backend.name == "sqlite" else _USUAL_FOR_A_SERVER
    cause = f"{cause}. {_advice(url, cause, from_server) or (usual if opening else '')}".rstrip()
    is_down = from_server and backend.is_down(error)
    # During a study, a server that has turned read-only is taken to be failing over.
    if re.search(f"{_READ_ONLY}|{_NO_PRIVILEGE}", line, re.I) and (opening or not is_down):
        return AccessDenied(f"{name} cannot be used: {cause}")
    if (crowded := bool(re.search(_CROWDED, line, re.I))) or is_down:
        return Unavailable(f"{name} is unavailable: {cause}", crowded=crowded)
    return StorageError(f"{name} cannot be used: {cause}")


def _advice(url: URL, cause: str, from_server: bool) -> str | None:
    kind = url.get_backend_name()
    if kind == "mysql" and not from_server and "cryptography" not in cause:
        is_other_option = "unexpected keyword" in cause and not re.search("ssl|tls", cause, re.I)
        if any(re.search("ssl|tls", key, re.I) for key in url.query) and not is_other_option:
            return _MYSQL_TLS
    rules = {"postgresql": _ON_POSTGRESQL, "mysql": _ON_MYSQL}.get(kind, {})
    for pattern, advice in ({_CROWDED: MORE_CONNECTIONS} | rules | _ANYWHERE).items():
        if re.search(pattern, cause, re.I):
            return advice.format(user=url.username or "USER", database=url.database or "NAME")
    return None
