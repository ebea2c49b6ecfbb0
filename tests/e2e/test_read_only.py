"""The commands that only read work where nothing may be written."""

import gc
import json
import shutil
import sqlite3
import sys
from contextlib import closing

import optuna
import pytest
import servers
from objectives import PLAIN
from roles import new_role
from yard import COMMAND, Yard, has_namespaces

from trialyard.storage.sql import tables

RUN = ("run", "tune.py", "--direction=minimize", "--pruner=none")
READERS = """
import sys
from click.testing import CliRunner
import trialyard
from trialyard.hpo.cli import main

for words in ("status", "best", "export", "list", "logs 1", "report -o ../report.html"):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
for words in ("enqueue x=0.5", "stop", "delete --yes"):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 2, result.output
    print(result.output, file=sys.stderr)
print(trialyard.load_best().number)
"""
ADDED_IN_2 = ("steps", "steps_at_crash", "paused")
AGES = {
    "today's": [],
    "version 1": [
        *(f"ALTER TABLE yard_leases DROP COLUMN {name}" for name in ADDED_IN_2),
        "UPDATE yard_version SET version = 1",
    ],
    "stock": [f"DROP TABLE {name}" for name in tables.metadata.tables],
}


def studied(yard, age):
    yard.write("tune.py", PLAIN)
    yard(*RUN, "--trials=3")
    best = optuna.load_study(study_name="tune", storage=yard.url).best_trial.number
    for statement in AGES[age]:
        servers.execute(yard.url, statement)
    return best


def on_read_only_mount(yard, *words, **options):
    if not has_namespaces():
        pytest.skip("a read-only mount needs the right to make namespaces")
    mount = 'mount --bind runs runs && mount -o remount,ro,bind runs && exec "$@"'
    return yard(*words, program=["unshare", "--mount", "sh", "-c", mount, "sh"], **options)


@pytest.mark.parametrize("age", AGES)
def test_on_a_read_only_folder(yard, age):
    best = studied(yard, age)
    gc.collect()  # Stock Optuna's connection would keep the write-ahead log.
    assert not (yard.dir / "runs/studies.db-wal").exists()
    done = on_read_only_mount(yard, sys.executable, "-c", READERS)
    assert (int(done.out), done.err.count("can be read but not changed")) == (best, 3)


@pytest.mark.parametrize("with_index", [True, False], ids=["live", "copied while open"])
def test_what_is_only_in_the_write_ahead_log_is_read_too(yard, with_index):
    yard.write("tune.py", PLAIN)
    yard(*RUN, "--trials=1")
    with closing(sqlite3.connect(yard.dir / "runs/studies.db")) as writer:
        writer.execute("UPDATE studies SET study_name = 'renamed'")
        writer.commit()
        if not with_index:
            (yard.dir / "runs").rename(yard.dir / "old")
            shutil.copytree(
                yard.dir / "old", yard.dir / "runs", ignore=shutil.ignore_patterns("*-shm")
            )
        listed = json.loads(on_read_only_mount(yard, *COMMAND, "list", "--json").out)
    assert [study["study"] for study in listed] == ["renamed"]


@pytest.mark.parametrize("age", AGES)
@pytest.mark.parametrize("kind", [kind for kind in servers.SERVER_KINDS if kind != "pgbouncer"])
def test_with_a_read_only_role(tmp_path, server, kind, age):
    with closing(Yard(tmp_path, server(kind).new_database())) as yard:
        best = studied(yard, age)
        env = {"TRIALYARD_STORAGE": new_role(yard.url, "SELECT")}
        assert int(yard.script(yard.write("../read.py", READERS), env=env).out) == best
        refused = yard(*RUN, "--trials=4", env=env, code=2).err
    assert "GRANT" in refused or "only their owner" in refused
