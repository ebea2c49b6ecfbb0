import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime, timedelta

import numpy as np
import optuna
import pytest
import sqlalchemy
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

from trialyard.storage import Storage
from trialyard.storage.errors import StorageError


def objective(trial):
    x = trial.suggest_float("x", -1, 1)
    trial.suggest_categorical("kind", ["a", None, 3])
    trial.set_user_attr("note", {"é": [1, None]})
    for step, value in enumerate([x, float("nan"), float("inf")]):
        trial.report(value, step)
    if trial.number == 1:
        raise optuna.TrialPruned
    return x


def test_a_database_of_stock_optuna_opens_with_its_trials_intact(url):
    stock = optuna.create_study(storage=url, study_name="old", direction="maximize")
    stock._log_completed_trial = lambda *_: None  # In Optuna 4.3 its query fails on psycopg 3.
    stock.optimize(objective, n_trials=3)
    stock.enqueue_trial({"x": 0.5})
    before = repr(stock.trials)
    with closing(Storage(url)) as storage:
        ours = optuna.load_study(study_name="old", storage=storage)
        assert repr(ours.trials) == before
        ours.optimize(objective, n_trials=2)
        assert repr(optuna.load_study(study_name="old", storage=url).trials) == repr(ours.trials)
        assert ours.trials[3].params["x"] == 0.5


def test_each_change_by_a_stock_process_is_seen(url):
    with closing(Storage(url)) as storage:
        ours = optuna.create_study(storage=storage, study_name="s")
        stock = optuna.load_study(study_name="s", storage=optuna.storages.RDBStorage(url))
        first, second = stock.ask(), stock.ask()
        steps = [
            lambda: first.suggest_float("x", 0, 1),
            lambda: first.report(1.0, 0),
            lambda: second.report(2.0, 0),
            lambda: first.report(0.5, 1),
            lambda: first.set_user_attr("a", 1),
            lambda: first.set_user_attr("a", 2),
            lambda: stock.tell(second, 3.0),
            lambda: stock.enqueue_trial({"x": 0.1}),
            lambda: stock.tell(first, 1.0),
            lambda: stock.ask(),
        ]
        for step in steps:
            step()
            complete = (TrialState.COMPLETE,)
            assert ours.get_trials(states=complete) == stock.get_trials(states=complete)
            assert ours.trials == stock.trials


def test_a_study_that_took_a_deleted_ones_id_is_not_mistaken_for_it(tmp_path):
    url = f"sqlite:///{tmp_path}/s.db"
    storage = Storage(url)
    optuna.create_study(storage=storage, study_name="s").optimize(lambda t: 1.0, n_trials=2)
    assert optuna.load_study(study_name="s", storage=storage).best_value == 1.0
    optuna.delete_study(study_name="s", storage=url)
    optuna.create_study(storage=url, study_name="s").optimize(lambda t: 2.0, n_trials=2)
    assert [t.value for t in optuna.load_study(study_name="s", storage=storage).trials] == [2, 2]


JOINERS = """
import multiprocessing, sys, alembic.script, optuna, optuna.storages._rdb.models, psycopg, pymysql
from trialyard.storage import Storage

def join():
    together.wait()
    study = optuna.create_study(storage=Storage(sys.argv[1]), study_name="s", load_if_exists=True)
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=5)

forking = multiprocessing.get_context("fork")
together, joiners = forking.Barrier(6), [forking.Process(target=join) for _ in range(6)]
[joiner.start() for joiner in joiners]
sys.exit(any([joiner.join() or joiner.exitcode for joiner in joiners]))
"""


@pytest.mark.slow
def test_processes_that_open_an_empty_database_together_all_succeed(url):
    done = subprocess.run([sys.executable, "-c", JOINERS, url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    trials = optuna.load_study(study_name="s", storage=url).trials
    assert [trial.number for trial in trials] == list(range(30))


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (["UPDATE alembic_version SET version_num = 'v3.0.0.a'"], "optuna storage upgrade"),
        (["CREATE TABLE yard_version (version INT)", "INSERT INTO yard_version VALUES (9)"], "9"),
    ],
)
def test_an_unknown_schema_is_refused_untouched(url, statements, message):
    engine = optuna.storages.RDBStorage(url).engine
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
    before = sqlalchemy.inspect(engine).get_table_names()
    with pytest.raises(StorageError, match=message):
        Storage(url)
    assert sqlalchemy.inspect(engine).get_table_names() == before


@pytest.mark.parametrize("table", ["customers (name TEXT)", "trials (patient TEXT)", None])
def test_a_file_of_something_else_is_left_byte_for_byte(tmp_path, table):
    file = tmp_path / "other.db"
    if table:
        with closing(sqlite3.connect(file)) as connection:
            connection.execute(f"CREATE TABLE {table}")
    else:
        file.write_text("epoch,loss\n" * 100)
    before = file.read_bytes()
    with pytest.raises(StorageError, match="another"):
        Storage(f"sqlite:///{file}")
    assert file.read_bytes() == before
    assert list(tmp_path.iterdir()) == [file]


def test_names_stay_text_and_keep_their_case(url):
    name = "x'; DROP TABLE trials; -- %s %(a)s :b \\ 日本 🙂"
    with closing(Storage(url)) as storage:
        study = optuna.create_study(storage=storage, study_name=name)
        trial = study.ask({key: FloatDistribution(0, 1) for key in (name, "lr", "LR")})
        trial.set_user_attr(name, name)
        assert optuna.get_all_study_names(storage) == [name]
        assert list(study.trials[0].params) == [name, "lr", "LR"]
        assert study.trials[0].user_attrs == {name: name}


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_tuples_and_numpy_values_work_as_they_do_in_memory(tmp_path):
    def layered(trial):
        trial.set_user_attr("scores", np.arange(2, dtype=np.float32))
        return sum(trial.suggest_categorical("layers", [(8,), (8, 4)]))

    study = optuna.create_study(storage=Storage(f"sqlite:///{tmp_path}/s.db"))
    study.optimize(layered, n_trials=15)
    assert study.best_params == {"layers": (8,)}
    assert study.best_trial.user_attrs == {"scores": [0.0, 1.0]}
    with pytest.raises(TypeError, match="save other objects in files"):
        study.ask().set_user_attr("model", object())


def test_the_installed_optuna_reads_our_times_in_any_zone(tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/s.db"
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            study = optuna.create_study(storage=Storage(url), study_name="s")
            study.ask()
            started = optuna.load_study(study_name="s", storage=url).trials[0].datetime_start
            assert started == study.trials[0].datetime_start
            assert abs(datetime.now() - started) < timedelta(minutes=5)
    finally:
        time.tzset()
