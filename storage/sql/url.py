"""Database URLs: reading them, choosing a driver, and keeping their passwords out of sight."""

from __future__ import annotations

import re
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError

from ..errors import StorageError

# For each kind of database: the extra that installs a driver, and each driver's module.
_DRIVERS = {
    "sqlite": ("", {"pysqlite": "sqlite3"}),
    "postgresql": ("postgres", {"psycopg": "psycopg", "psycopg2": "psycopg2"}),
    "mysql": ("mysql", {"pymysql": "pymysql", "mysqldb": "MySQLdb"}),
}
# SQLAlchemy's mysql dialect finds out which of the two it talks to; its mariadb one refuses MySQL.
_ALIASES = {"postgres": "postgresql", "mariadb": "mysql"}
_SECRET_KEY = re.compile(r"pass|pwd|secret|token", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    r"(?P<user>://[^\s:/]*:)\S*(?=@)"
    r"|(?P<key>[?&]\w*(?:pass|pwd|secret|token)\w*=)[^\s&]*",
    re.IGNORECASE,
)
_known_secrets: set[str] = set()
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
    query = {key: "***" if _SECRET_KEY.search(key) else value for key, value in url.query.items()}
    return url.set(query=query).render_as_string(hide_password=True).replace("%2A%2A%2A", "***")


def remember_secrets(url: URL) -> None:
    _known_secrets.update(_secrets(url))


def has_secret(url: URL) -> bool:
    return bool(_secrets(url))


def scrub(text: str, url: URL | None = None) -> str:
    """Hide the password of any URL in the text, and this URL's secrets wherever they stand."""
    for secret in _known_secrets:  # The pattern cannot tell where one with a space ends.
        text = text.replace(f":{secret}@", ":***@").replace(f"password={secret}", "password=***")
    text = _SECRET_IN_TEXT.sub(lambda match: f"{match['user'] or match['key']}***", text)
    for secret in _secrets(url) if url else ():
        for form in (secret, quote(secret, safe="")):
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])", "***", text)
    return text


def _secrets(url: URL) -> list[str]:
    found = [url.password] if url.password else []
    for key, values in url.normalized_query.items():
        if _SECRET_KEY.search(key):
            found += filter(None, values)
    return found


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
