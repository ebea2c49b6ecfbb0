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
from yard import require, wait_until

SCRIPTS = Path(__file__).parents[2] / "scripts"
PACKAGES = {
    "postgres": "postgresql",
    "mariadb": "mariadb-server",
    "pgbouncer": "pgbouncer",
    "mysql": "MySQL (see `make test-servers`)",
}
KINDS = os.environ.get("TEST_DATABASES", "sqlite postgres mariadb").split()
"""The databases of the tests that run on each kind."""
SERVER_KINDS = [kind for kind in KINDS if kind != "sqlite"]
_PATH = f"{os.environ['PATH']}:/usr/sbin"
_pooler_ports = set()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def installed(kind):
    if kind == "mysql":
        return bool(os.environ.get("MYSQL_BIN"))
    if kind == "mariadb":
        return bool(shutil.which("mariadbd", path=_PATH))
    if kind == "pgbouncer":
        return bool(shutil.which("pgbouncer", path=_PATH)) and installed("postgres")
    debian = any(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    return bool(debian or shutil.which("pg_ctl") or os.environ.get("PG_BIN"))


@contextmanager
def locked(file):
    """SQLite's kind of outage."""
    with closing(sqlite3.connect(file, 60)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


def execute(url, statement):
    engine = sqlalchemy.create_engine(
        url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool
    )
    with engine.connect() as connection:
        result = connection.execute(sqlalchemy.text(statement))
        return result.all() if result.returns_rows else None


class Server:
    """``kind`` names one of the scripts. As a context manager, it runs and is cleaned up."""

    def __init__(self, kind, parent=None):
        self.kind = kind
        self.port = free_port()
        self.dir = Path(tempfile.mkdtemp(prefix=f"yard-{kind}-", dir=parent))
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
        self._script(
            "stop", PG_STOP_MODE="immediate", MARIADB_STOP_SIGNAL="KILL", MYSQL_STOP_SIGNAL="KILL"
        )

    @contextmanager
    def crashed(self):
        self.crash()
        yield
        self.start()

    def execute(self, statement):
        return execute(self.url, statement)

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


class PooledServer(Server):
    """PostgreSQL behind PgBouncer in transaction mode. A crash leaves the pooler running."""

    def __init__(self, parent=None):
        super().__init__("postgres", parent)
        self.pooler_port = free_port()
        _pooler_ports.add(self.pooler_port)

    def __enter__(self):
        self.start()
        (self.dir / "users.txt").write_text('"postgres" ""\n')
        (self.dir / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.pooler_port}\n"
            f"unix_socket_dir =\nauth_type = trust\nauth_file = {self.dir}/users.txt\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
            "server_login_retry = 1\nserver_idle_timeout = 5\n"
        )
        as_owner = ["--user", "postgres"] if os.geteuid() == 0 else []
        words = [shutil.which("pgbouncer", path=_PATH), "-q", *as_owner, self.dir / "pgbouncer.ini"]
        self._pooler = subprocess.Popen(words)
        wait_until(lambda: _accepts(self.pooler_port), "PgBouncer")
        return self

    def __exit__(self, *error):
        self._pooler.kill()
        self._pooler.wait()
        super().__exit__(*error)

    def new_database(self, exact_floats=True):
        """Stock Optuna could not ask for exact floats through the pooler."""
        url = super().new_database()
        if exact_floats:
            self.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET extra_float_digits = 1")
        return url

    def start(self):
        self.url = self._script("start").replace(f":{self.port}/", f":{self.pooler_port}/")


def server_of(kind):
    require(installed(kind), PACKAGES[kind])
    # On a disk, making and removing the tests' databases takes longer than the tests.
    memory = Path("/dev/shm")
    parent = memory if memory.is_dir() and shutil.disk_usage(memory).free > 8 << 30 else None
    return PooledServer(parent) if kind == "pgbouncer" else Server(kind, parent)


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "do_connect")
def _adapt_stock_optuna(dialect, record, arguments, options):
    """To the test servers' settings. Our own connections are left alone."""
    if dialect.driver == "psycopg" and options.get("application_name") != "trialyard":
        if options.get("port") in _pooler_ports:
            options["prepare_threshold"] = None
        else:
            options["options"] = "-c extra_float_digits=1"
