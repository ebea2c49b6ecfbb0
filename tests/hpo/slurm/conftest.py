import re
from contextlib import closing

import cluster
import pytest
import sqlalchemy
from yard import Yard, require


@pytest.fixture(scope="session")
def running_slurm():
    require(cluster.installed(), "slurm-wlm")
    with cluster.Cluster() as started:
        yield started


@pytest.fixture
def slurm(running_slurm):
    yield running_slurm
    running_slurm.clear()


class Login(Yard):
    """The command, on a login node."""

    def submit(self, *arguments, file="train.py", **options):
        """Returns the array's id."""
        done = self("submit", file, "--direction=minimize", *arguments, **options)
        return re.search(r"array (\d+)", done.out)[1]

    def hold(self, *names):
        for path in set(self.dir.glob("hold-*")) - {self.write(f"hold-{n}", "") for n in names}:
            path.unlink()

    def began(self, trial, restarts=0):
        self.slurm.wait((self.dir / f"began-{trial}-{restarts}").exists)

    def states(self):
        return [trial.state.name for trial in self.trials()]

    def query(self, statement):
        engine = sqlalchemy.create_engine(self.url, poolclass=sqlalchemy.NullPool)
        with engine.connect() as connection:
            return connection.exec_driver_sql(statement).all()

    def until_query(self, statement, rows):
        cluster.wait_gently(lambda: self.query(statement) == rows, statement)

    def log(self, job):
        return (self.dir / "runs" / "slurm" / f"{job}.log").read_text()


@pytest.fixture
def login(tmp_path, slurm, server):
    with closing(Login(tmp_path, server("postgres").new_database())) as made:
        made.env |= slurm.env
        made.slurm = slurm
        made.write("train.py", cluster.PLAIN)
        yield made
        for log in sorted(made.dir.rglob("slurm/*.log")):  # pytest shows them on a failure.
            print(log.name, log.read_text(), sep="\n")
