"""Real database servers for tests and benchmarks, started by the project's scripts."""

import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy

SCRIPTS = Path(__file__).parents[2] / "scripts"
PACKAGES = {"postgres": "postgresql", "mariadb": "mariadb-server"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def installed(kind):
    if kind == "mariadb":
        return bool(shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin"))
    debian = any(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    return bool(debian or shutil.which("pg_ctl") or os.environ.get("PG_BIN"))


@contextmanager
def locked(file):
    """SQLite's kind of outage."""
    with closing(sqlite3.connect(file, 60)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


class Server:
    """``kind`` is ``postgres`` or ``mariadb``. As a context manager, it runs and is cleaned up."""

    def __init__(self, kind):
        self.kind = kind
        self.port = free_port()
        self.dir = Path(tempfile.mkdtemp(prefix=f"yard-{kind}-"))
        self.dir.chmod(0o755)  # Under root, PostgreSQL runs as its own user.
        self.url = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.crash()
        shutil.rmtree(self.dir, ignore_errors=True)

    def start(self):
        self.url = self._script("start")

    def crash(self):
        self._script("stop", PG_STOP_MODE="immediate", MARIADB_STOP_SIGNAL="KILL")

    @contextmanager
    def crashed(self):
        self.crash()
        yield
        self.start()

    def execute(self, statement):
        engine = sqlalchemy.create_engine(
            self.url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool
        )
        with engine.connect() as connection:
            result = connection.execute(sqlalchemy.text(statement))
            return result.all() if result.returns_rows else None

    def new_database(self):
        name = f"t{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def _script(self, action, **variables):
        command = [SCRIPTS / f"local-{self.kind}.sh", action, self.dir, str(self.port)]
        done = subprocess.run(
            command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True
        )
        return done.stdout.strip()
