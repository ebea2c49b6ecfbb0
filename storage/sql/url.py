"""Database URLs: reading them, choosing a driver, and keeping their passwords out of sight."""

import hashlib
import operator
import os
import re
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError

from ..errors import StorageError
from ..secrets import MASK, is_secret_name, mask_urls, remember

# For each kind of database: the extra that installs a driver, and each driver's module.
_DRIVERS = {
    "sqlite": ("", {"pysqlite": "sqlite3"}),
    "postgresql": ("postgres", {"psycopg": "psycopg", "psycopg2": "psycopg2"}),
    "mysql": ("mysql", {"pymysql": "pymysql", "mysqldb": "MySQLdb"}),
}
# SQLAlchemy's mysql dialect finds out which of the two it talks to; its mariadb one refuses MySQL.
_ALIASES = {"postgres": "postgresql", "mariadb": "mysql"}
_PASSWORD_VARIABLES = {"PGPASSWORD": "postgresql", "MYSQL_PWD": "mysql"}
_KEY_VARIABLE = "_TRIALYARD_SEAL"  # `import trialyard` sets it.
_NONCE_BYTES = 16
_remembered: set[URL] = set()
_EXAMPLES = "sqlite:///runs/studies.db, postgresql://USER@HOST/NAME or mysql://USER@HOST/NAME"


def parse_url(text: str | URL) -> URL:
    """The URL with an installed driver named, and an SQLite path made absolute."""
    try:
        url = make_url(text.strip() if isinstance(text, str) else text)
    except (ArgumentError, ValueError):
        # The text is not repeated: where its password begins and ends cannot be told.
        raise StorageError(f"The storage is not a database URL. Write it as {_EXAMPLES}.") from None
    kind, _, driver = url.drivername.lower().partition("+")
    kind = _ALIASES.get(kind, kind)
    if kind not in _DRIVERS:
        raise StorageError(f"{kind!r} databases are not supported. Use {_EXAMPLES}.")
    if kind == "sqlite":
        return _sqlite_url(url)
    cut_short = url.password and not url.database and "@" in repr(dict(url.query))
    if cut_short or "@" in f"{url.host}{url.database}":
        raise StorageError("The storage URL has more than one '@'. In a password, write it as %40.")
    return url.set(drivername=f"{kind}+{_choose_driver(kind, driver)}")


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path.absolute()))


def sqlite_file(url: URL) -> Path | None:
    """``None`` for a server, and for SQLite in memory."""
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        return None
    return Path(str(url.database))


def shown(url: URL) -> str:
    """The URL as messages may show it."""
    query = {key: MASK if _is_secret(key) else value for key, value in url.query.items()}
    return url.set(query=query).render_as_string(hide_password=True).replace(quote(MASK), MASK)


def has_secret(url: URL) -> bool:
    return bool(_secrets(url))


def environment_without_passwords() -> dict[str, str]:
    """For a program that needs no database: this one's, less what gives away a study's password."""
    kinds = {url.get_backend_name() for url in _remembered if not _secrets(url)}
    secrets = {
        form for url in _remembered for s in _secrets(url) for form in (s, quote(s, safe=""))
    }

    def gives_away(name: str, value: str) -> bool:
        if name == _KEY_VARIABLE or (name == "TRIALYARD_STORAGE" and mask_urls(value) != value):
            return True
        return _PASSWORD_VARIABLES.get(name) in kinds or any(
            f":{secret}@" in value
            or f"password={secret}" in value
            or (value == secret and is_secret_name(name))
            for secret in secrets
        )

    return {name: value for name, value in os.environ.items() if not gives_away(name, value)}


def remember_secrets(url: URL) -> None:
    """From now on, this process masks the URL's passwords."""
    _remembered.add(url)
    for secret in _secrets(url):
        is_word = re.fullmatch(r"[A-Za-z]{,15}\d{,4}|\d+", secret)
        remember(secret, is_word=bool(is_word) or secret in (url.username, url.database))


def seal(url: URL) -> tuple[URL, bytes]:
    """The URL without its secrets, and the whole in a form that only this command can read."""
    if not _secrets(url):
        return url, b""
    bare = url.difference_update_query(list(filter(_is_secret, url.query)))._replace(password=None)
    nonce = os.urandom(_NONCE_BYTES)
    return bare, nonce + _encrypted(url.render_as_string(hide_password=False).encode(), nonce)


def unseal(bare: URL, sealed: bytes) -> URL:
    """Outside that command's processes, it gives the URL without its secrets."""
    text = _encrypted(sealed[_NONCE_BYTES:], sealed[:_NONCE_BYTES])
    return make_url(text.decode()) if text.startswith(f"{bare.drivername}://".encode()) else bare


def _encrypted(data: bytes, nonce: bytes) -> bytes:
    """Done twice, it gives the data back."""
    key = os.environ.setdefault(_KEY_VARIABLE, os.urandom(32).hex()).encode()
    return bytes(map(operator.xor, data, hashlib.shake_256(key + nonce).digest(len(data))))


def _secrets(url: URL) -> list[str]:
    in_query = (values for key, values in url.normalized_query.items() if _is_secret(key))
    return [secret for secret in chain([url.password], *in_query) if secret]


def _is_secret(option: str) -> bool:
    """PyMySQL's ``ssl_key`` names a file."""
    return is_secret_name(option) and option != "ssl_key"


def _sqlite_url(url: URL) -> URL:
    if url.host or url.username or url.port:
        raise StorageError(
            "An SQLite URL has three slashes before a relative path (sqlite:///runs/studies.db) "
            "and four before an absolute one."
        )
    file = sqlite_file(url)
    return sqlite_url(file.expanduser()) if file else URL.create("sqlite")


def _choose_driver(kind: str, wanted: str) -> str:
    extra, modules = _DRIVERS[kind]
    if wanted and wanted not in modules:
        raise StorageError(
            f"The driver {wanted!r} is not supported. Begin the URL with {kind}:// "
            f"to use whichever of {' and '.join(modules)} is installed."
        )
    for driver in [wanted] if wanted else modules:
        if find_spec(modules[driver]):
            return driver
    remedy = f"Install trialyard with its [{extra}] extra"
    if wanted:
        raise StorageError(
            f"The driver {wanted!r} is not installed. {remedy} and begin the URL with {kind}://."
        )
    raise StorageError(f"No driver for {kind} is installed. {remedy}.")
