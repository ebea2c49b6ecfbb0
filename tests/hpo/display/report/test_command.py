import os
import sqlite3
import sys
from contextlib import closing

import optuna
import pytest
import sqlalchemy
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

from trialyard.storage import Storage
from trialyard.storage.sql.url import parse_url


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*")}


def test_which_study_is_meant(report):
    assert "There is no database" in report.run(code=2)
    assert not report.dir.exists()
    report.add("first", [])
    assert "first" in report().text
    report.add("second", [])
    assert "several studies" in report.run(code=2)
    assert "Did you mean 'second'?" in report.run("first", "secnd", code=2)
    assert "<h1>second<" in report("--study", "second").html


def test_the_default_file_is_report_html(report, yard):
    report.add("demo", [])
    assert "report.html" in yard("report", "--dir", report.dir).out
    assert [path.name for path in yard.dir.iterdir()] == ["report.html"]


def test_nothing_in_the_folder_is_touched(report):
    report.add("demo", report.varied(5))
    before = report.dir.stat().st_mtime_ns, files_in(report.dir)
    report.dir.chmod(0o555)  # It stops anyone but root, for whom the dates tell.
    try:
        assert "5 trials" in report().text
    finally:
        report.dir.chmod(0o755)
    assert (report.dir.stat().st_mtime_ns, files_in(report.dir)) == before


def test_a_database_in_use_is_read_with_its_latest_trials(report):
    with closing(Storage(report.url)) as storage:
        optuna.create_study(storage=storage).add_trials(report.varied(5))
        assert (report.dir / "studies.db-wal").stat().st_size
        assert "5 trials" in report().text


@pytest.mark.slow
def test_a_database_of_stock_optuna_is_read_and_gains_no_table(report, url):
    url = parse_url(url).render_as_string(hide_password=False)
    storage = optuna.storages.RDBStorage(url)
    try:
        study = optuna.create_study(storage=storage, study_name="stock")
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=3)
        tables = sqlalchemy.inspect(storage.engine).get_table_names()
        assert f"value, in trial {study.best_trial.number}" in report("--storage", url).text
        assert "no study 'other'" in report.run("other", "--storage", url, code=2)
        assert sqlalchemy.inspect(storage.engine).get_table_names() == tables
    finally:
        storage.remove_session()
        storage.engine.dispose()


def test_our_own_database_of_any_kind_is_read(report, any_desk):
    assert "value, in trial 0" in report("--storage", any_desk.url).text


def test_a_file_that_is_no_database_is_named(report):
    report.dir.mkdir()
    (report.dir / "studies.db").write_text("not a database, " * 100)
    assert str(report.dir / "studies.db") in report.run(code=2)


def test_no_password_reaches_the_file(report):
    secret = "postgresql://me:hunter2@db.invalid/x?token=hunter2"
    space = {secret: CategoricalDistribution([secret, "other"])}
    failed = {"state": TrialState.FAIL, "noted": {"error": f"cannot reach {secret}"}}
    trials = [
        report.trial(params={secret: secret}, space=space, **f) for f in ({"value": 1}, failed)
    ]
    report.add(secret, trials, [secret])
    page = report()
    assert "hunter2" not in page.html and "cannot reach postgresql://me:***@" in page.text
    assert str(report.dir) not in page.html


@pytest.mark.parametrize(
    ("output", "why"),
    [
        ("runs/studies.db", "the study's database"),
        ("runs/studies.db-wal", "the study's database"),
        ("link.html", "the study's database"),
        ("other.html", "is a database"),
        ("train.py", "not an HTML page"),
        ("runs", "is a folder"),
        ("new/", "is a folder"),
        ("pipe", "not a regular file"),
        ("missing/report.html", "no folder"),
        ("train.py/report.html", "no folder"),
        ("x" * 300, "too long"),
    ],
)
def test_a_bad_output_is_refused_and_nothing_is_lost(report, output, why):
    report.add("demo", [])
    (report.folder / "link.html").symlink_to(report.dir / "studies.db")
    (report.folder / "train.py").write_text("print(1)")
    os.mkfifo(report.folder / "pipe")
    with closing(sqlite3.connect(report.folder / "other.html")) as other:
        other.execute("CREATE TABLE kept (x)")
    before = files_in(report.dir), sorted(report.folder.iterdir())
    said = report.run("--output", f"{report.folder}/{output}", code=2)
    assert why in said and "--output" in said
    assert (files_in(report.dir), sorted(report.folder.iterdir())) == before


def test_a_write_that_fails_leaves_the_earlier_report(report, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    report.add("demo", [])
    earlier = report()
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in report.run(code=2)
    assert earlier.path.read_text(encoding="utf-8") == earlier.html
    assert {path.name for path in report.folder.iterdir()} == {"runs", "report.html"}


def test_a_missing_extra_is_named(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    said = report.run(code=2)
    assert "`report` extra" in said and "pip install plotly" in said
